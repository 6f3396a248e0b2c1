"""Why figures grew, where the figures or the operations show it.

A rule yields a `Cause` only if it has evidence. Without any, a failure lists the figures that grew
and the modules behind them, and blames nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from pytest_flops.baseline.figures import PROGRAM_OF, public_name
from pytest_flops.common.text import rounded_bytes
from pytest_flops.gate import suspects
from pytest_flops.gate.attribution import ancestors, named
from pytest_flops.gate.difference import Difference, changed_dtypes
from pytest_flops.gate.findings import Cause
from pytest_flops.gate.slowdowns import slowdowns
from pytest_flops.model.operation import Phase
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.spec import value_bits
from pytest_flops.model.tree import Tree, unnumbered

_Rule = Callable[[Difference, Tree], Iterator[Cause]]
_FEW_BYTES = 256  # A collective of this size carries a loss or a norm, and no activations.
_SAME_PRODUCTS = {
    "activation_bytes": "the same products keep more for the backward pass",
    "moved_bytes": "the same products come with more memory traffic",
}


def causes(difference: Difference, tree: Tree, grown: Collection[str]) -> list[Cause]:
    """Return what explains the figures that grew, the most telling first."""
    families = set(map(public_name, grown))

    def found(*rules: _Rule) -> list[Cause]:
        matches = (cause for rule in rules for cause in rule(difference, tree))
        return [cause for cause in matches if public_name(cause.quantity) in families]

    clear = found(*_CLEAR)
    # Most regressions also launch more kernels, so that is a cause only if there is no other.
    clear += [one for one in found(_slowdowns) if not clear or one.quantity != "seconds.launches"]
    # A slower form of attention often computes in float32. A wider dtype elsewhere is the reverse
    # case, in which the dtype has ruled the fast kernel out.
    if not _is_widened_outside_attention(difference, tree):
        clear.sort(key=lambda cause: cause.quantity.startswith("matmul_by_dtype"))
    return clear or found(_larger_weights, _more_memory)[:1]


def is_inexcusable(difference: Difference, tree: Tree) -> bool:
    """Tell whether the count shows a regression that no upgrade, routing or cast brings about."""
    rules = [_lost_checkpointing, _lost_offloading, _lost_donation, _lost_fusion]
    if difference.before.routing == difference.after.routing:  # Routing changes sizes by itself.
        rules.append(_slowdowns)
    found = (cause for rule in rules for cause in rule(difference, tree))
    return any(cause.quantity != "seconds.launches" for cause in found)


def _first_grown(difference: Difference, *names: str) -> str | None:
    return next(filter(difference.grew, names), None)


def _modules_behind(difference: Difference, name: str) -> list[str]:
    return [path for row in difference.modules_behind(name) for path in row.paths]


def _lost_compilation(difference: Difference, tree: Tree) -> Iterator[Cause]:
    was, now = difference.figures("compiled_graphs")
    if was and not now:
        text = "the model is no longer compiled: torch.compile was removed or disabled"
        yield Cause(text, "compiled_graphs")
    elif now < was and difference.grew("launches") and not difference.fell("graph_breaks"):
        paths = _modules_behind(difference, "compiled_graphs")
        yield Cause(f"less is compiled: {named(paths)} lost torch.compile", "launches")


def _more_graph_breaks(difference: Difference, tree: Tree) -> Iterator[Cause]:
    if difference.grew("graph_breaks"):
        paths = _modules_behind(difference, "graph_breaks")
        places = suspects.sources(suspects.records(tree, difference.after, paths), "graph_breaks")
        where = next(iter(places)) if len(places) == 1 else f"in {named(paths)}"
        yield Cause(f"there is a new graph break {where}", "graph_breaks")


def _slower_attention(difference: Difference, tree: Tree) -> Iterator[Cause]:
    if shift := difference.shift("attention_kernels", to_worse=True):
        paths = _modules_behind(difference, name := f"attention_kernels.{shift.target}")
        why = suspects.reasons(
            suspects.records(tree, difference.after, paths),
            lambda call: call.attention is not None and call.attention.name == shift.target,
        )
        kernels = f"from the {shift.source} kernel to the slower {shift.target} kernel"
        yield Cause(f"attention moved {kernels} in {named(paths)}{why}", name)
    elif paths := suspects.written_out_attention(difference, tree):
        kernels = " or ".join(difference.before.root.parts("attention_kernels"))
        yield Cause(
            f"unfused attention has replaced the {kernels} kernel in {named(paths)}: its scores "
            "are now computed as an array",
            _first_grown(difference, "seconds", "activation_bytes") or "attention_kernels",
        )


def _wider_products(difference: Difference, tree: Tree) -> Iterator[Cause]:
    if not (shift := difference.shift("matmul_by_dtype", to_worse=True)):
        return
    paths = _modules_behind(difference, name := f"matmul_by_dtype.{shift.target}")
    why = suspects.reasons(
        suspects.records(tree, difference.after, paths),
        lambda call: call.product_dtype == shift.target and call.attention is None,
    )
    if wider := _wider_inputs(difference):
        why = f", and the inputs went from {wider}"
    elif not why and (shift.source, shift.target) == ("tf32", "float32"):
        why = ": TF32 is no longer allowed, or the precision is now 'highest'"
    yield Cause(f"products moved from {shift.source} to {shift.target}{why}", name)


def _costly_casts(difference: Difference, tree: Tree) -> Iterator[Cause]:
    shift = difference.shift("matmul_by_dtype", to_worse=False)
    if shift and difference.grew("seconds") and _first_grown(difference, "moved_bytes", "launches"):
        text = f"products moved to {shift.target}, and their casts take more time than that saves"
        yield Cause(text, "seconds")


def _is_widened_outside_attention(difference: Difference, tree: Tree) -> bool:
    shift = difference.shift("matmul_by_dtype", to_worse=True)
    return shift is not None and shift.amount > suspects.attention_flops(tree, shift.target)


def _wider_inputs(difference: Difference) -> str:
    changed = changed_dtypes(difference.before, difference.after)
    return ", ".join(f"{was} to {now}" for was, now in changed if value_bits(now) > value_bits(was))


def _lost_checkpointing(difference: Difference, tree: Tree) -> Iterator[Cause]:
    # A policy that saves every product redoes few FLOPs, and yet saves much memory. Such work is
    # also redone by a compiler, so the activations must have grown where it is no longer redone.
    was, now = difference.figures("recompute")
    redid = set(_modules_behind(difference, "recompute")) if 2 * now < was else set()
    rows = difference.modules_behind("activation_bytes")
    kept = sum(row.growth for row in rows if not redid.isdisjoint(row.paths))
    is_compiled = any(difference.figures("compiled_graphs")) and tree.framework == "torch"
    is_lost = difference.fell("matmul_recompute") or (
        2 * kept >= difference.growth("activation_bytes") > 0 and not is_compiled
    )
    if is_lost and (name := _first_grown(difference, "activation_bytes", "peak_bytes")):
        yield Cause(
            f"recompute fell while activations grew: {_recomputing(difference)} lost "
            "checkpointing, or its policy saves more",
            name,
        )


def _recomputing(difference: Difference) -> str:
    """Name the outermost modules whose recomputation fell, below the containers that hold them."""
    before, after = difference.before.modules, difference.after.modules
    fell = {
        path
        for path, line in before.items()
        if path in after and after[path]["recompute"] < line["recompute"]
    }
    layers = {path for path in fell if path.endswith(tuple("0123456789"))} or fell - {""}
    return named([path for path in layers if layers.isdisjoint(ancestors(path))] or [""])


def _lost_offloading(difference: Difference, tree: Tree) -> Iterator[Cause]:
    name = _first_grown(difference, "activation_bytes", "weight_bytes", "peak_bytes")
    if name and difference.fell("host_bytes"):
        size = rounded_bytes(-difference.growth("host_bytes"))
        yield Cause(f"offloading was lost: {size} that the host held now stays on the device", name)


def _lost_donation(difference: Difference, tree: Tree) -> Iterator[Cause]:
    if tree.framework != "jax" or tree.peak is None or not difference.grew("peak_bytes"):
        return
    names = "forward", "weight_bytes", "activation_bytes", "moved_bytes"
    is_same_step = difference.has("moved_bytes") and all(map(difference.is_steady, names))
    outputs = tree.peak.by_kind[MemoryKind.OUTPUTS]
    if is_same_step and 2 * outputs >= difference.growth("peak_bytes"):
        donated = rounded_bytes(tree.donated_bytes) if tree.donated_bytes else "nothing"
        yield Cause(
            f"donation was lost: the same step holds {rounded_bytes(outputs)} of results beside "
            f"its arguments and donates {donated}, so look at donate_argnums",
            "peak_bytes",
        )


def _leak(difference: Difference, tree: Tree) -> Iterator[Cause]:
    if difference.grew("retained_bytes"):
        size = rounded_bytes(difference.growth("retained_bytes"))
        makers = [path for path, node in tree.nodes.items() if node.own.get("retained_bytes")]
        yield Cause(
            f"memory leaks: each step retains {size} more after it ends"
            + (f", made in {named(makers)}" if makers else "")
            + ", as when outputs pile up in a list",
            "retained_bytes",
        )


def _more_recomputation(difference: Difference, tree: Tree) -> Iterator[Cause]:
    if _outgrew(difference, "recompute", "forward"):
        yield Cause(
            "more of the forward pass is recomputed: checkpointing was added, or its policy "
            "saves less",
            "recompute",
        )


def _outgrew(difference: Difference, part: str, whole: str) -> bool:
    """Tell whether `part` is a larger share of `whole` than it was."""
    (part_was, part_now), (was, now) = difference.figures(part), difference.figures(whole)
    return part_now * was > part_was * now * (1 + difference.tolerance(part))


def _unfrozen_weights(difference: Difference, tree: Tree) -> Iterator[Cause]:
    if difference.growth("trainable_params") > max(difference.growth("params"), 0):
        yield Cause("more parameters are trainable: weights were unfrozen", "trainable_params")


def _replicated_work(difference: Difference, tree: Tree) -> Iterator[Cause]:
    for name in difference.names:
        if name in PROGRAM_OF and _outgrew(difference, name, PROGRAM_OF[name]):
            yield Cause(
                "each device does a larger share of the work: it is replicated, or less sharded",
                name,
            )
            return


def _other_sharding(difference: Difference, tree: Tree) -> Iterator[Cause]:
    parts = difference.after.root.parts("collectives")
    grown = [name for name in (f"collectives.{kind}" for kind in parts) if difference.grew(name)]
    # Tensor parallelism adds up partial results where the products are, in the forward pass.
    is_tensor_parallel = any(
        exchange.kind == "all_reduce" and exchange.operand_bytes > _FEW_BYTES
        for node in tree.nodes.values()
        for operation, phase in (node.records if node.own.get("matmul_forward") else ())
        if phase is Phase.FORWARD and (exchange := operation.collective)
    )
    was, now = difference.figures("weight_bytes")
    if difference.fell("collectives.all_gather"):
        name = _first_grown(difference, *grown, "collective_bytes", "activation_bytes")
        if is_tensor_parallel and name:
            yield Cause(
                "the sharding changed from FSDP to tensor parallelism: weights are gathered less "
                "often, and activations go through all_reduce",
                name,
            )
            return
        if difference.grew("weight_bytes") and difference.is_steady("params") and was:
            yield Cause(
                f"the weights are less sharded, as when FSDP is lost: each device holds "
                f"{now / was:.3g} times as much",
                "weight_bytes",
            )
    if grown:
        kinds = " and ".join(name.partition(".")[2] for name in grown)
        yield Cause(f"there are more {kinds} calls", grown[0])


def _more_host_syncs(difference: Difference, tree: Tree) -> Iterator[Cause]:
    if difference.grew("host_syncs"):
        yield Cause(
            "the host waits for the device more often, as it does for .item(), synchronize() or "
            "a callback",
            "host_syncs",
        )


def _more_uncounted(difference: Difference, tree: Tree) -> Iterator[Cause]:
    for op in difference.after.root.parts("uncounted_calls"):
        calls, operands = f"uncounted_calls.{op}", f"uncounted_bytes.{op}"
        if name := _first_grown(difference, calls, operands):
            how = "is called more often" if name == calls else "gets larger operands"
            yield Cause(f"{op}, whose FLOPs are not counted, {how}", name)


def _has_same_products(difference: Difference, tree: Tree) -> bool:
    names = "matmul_forward", "matmul_backward", "per_device.matmul_forward", "params"
    is_widened = _wider_inputs(difference) or _is_widened_outside_attention(difference, tree)
    return all(map(difference.is_steady, names)) and not is_widened


def _lost_fusion(difference: Difference, tree: Tree) -> Iterator[Cause]:
    is_told = any(_slower_attention(difference, tree)) or difference.fell("matmul_recompute")
    if is_told or not _has_same_products(difference, tree):
        return
    for name in filter(difference.grew, _SAME_PRODUCTS):
        if (found := suspects.unfused_attention(difference, tree, name)) and found.is_new:
            calls = suspects.records(tree, difference.after, found.paths)
            why = suspects.reasons(calls, lambda call: call.attention is not None)
            where = f"look for unfused attention in {named(found.paths)}{why}"
            yield Cause(f"{_SAME_PRODUCTS[name]}: {where}", name, is_guess=True)
            return


def _slowdowns(difference: Difference, tree: Tree) -> Iterator[Cause]:
    if difference.grew("seconds"):
        yield from slowdowns(difference, tree)


def _larger_weights(difference: Difference, tree: Tree) -> Iterator[Cause]:
    if difference.is_steady("params"):
        yield Cause(
            "the same parameters take more memory: look for a wider dtype, less sharding or "
            "larger buffers",
            "weight_bytes",
        )


def _more_memory(difference: Difference, tree: Tree) -> Iterator[Cause]:
    if wider := _wider_inputs(difference):
        for name in (*_SAME_PRODUCTS, "peak_bytes"):
            yield Cause(f"the inputs went from {wider}", name)
    if not _has_same_products(difference, tree):
        return
    for name in filter(difference.grew, _SAME_PRODUCTS):
        rows = difference.modules_behind(name)
        alike = {unnumbered(row.paths[0]) for row in rows[:1]}
        paths = [path for row in rows for path in row.paths if unnumbered(path) in alike]
        blamed = suspects.copies(difference, tree, rows[0]) if rows else []
        attention = suspects.unfused_attention(difference, tree, name)
        if attention and not set(attention.paths).isdisjoint(paths):
            blamed = [kind for kind in blamed if kind != "a copy"] or ["unfused attention"]
        what = f": look for {' or '.join(blamed)}" if blamed else ""
        where = f" in {named(paths)}" if paths else ""
        yield Cause(f"{_SAME_PRODUCTS[name]}{what}{where}", name, is_guess=True)


_CLEAR: tuple[_Rule, ...] = (
    _lost_compilation,
    _more_graph_breaks,
    _wider_products,
    _slower_attention,
    _lost_checkpointing,
    _lost_offloading,
    _leak,
    _unfrozen_weights,
    _more_recomputation,
    _replicated_work,
    _other_sharding,
    _more_host_syncs,
    _more_uncounted,
    _lost_fusion,
    _lost_donation,
    _costly_casts,
)

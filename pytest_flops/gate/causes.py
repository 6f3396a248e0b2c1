"""Why figures grew, where the way in which they moved together shows it.

This is the one place in the gate that knows what particular quantities mean.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from pytest_flops.baseline.figures import MATMUL_OF, PROGRAM_OF, public_name
from pytest_flops.gate.attribution import ancestors, named
from pytest_flops.gate.difference import Difference, changed_dtypes, upgrades
from pytest_flops.gate.findings import Level
from pytest_flops.model.quantities import Combination, Unit, flops_name, quantity_of
from pytest_flops.model.spec import value_bits


class Cause(NamedTuple):
    """A sentence that says what happened, with the quantity that shows where."""

    text: str
    quantity: str
    is_guess: bool = False  # then the operations in those modules help to settle it


class Excuse(NamedTuple):
    """Why a figure may have grown although the model is no worse."""

    text: str
    level: Level


def causes(difference: Difference, grown: Collection[str]) -> list[Cause]:
    """What explains the figures that grew, the most telling first."""
    families = set(map(public_name, grown))

    def found(rules: tuple[_Rule, ...]) -> list[Cause]:
        matches = (cause for rule in rules for cause in rule(difference))
        return [cause for cause in matches if public_name(cause.quantity) in families]

    return found(_CLEAR) or found(_LIKELY)[:1]


def _wider_products(difference: Difference) -> Iterator[Cause]:
    if shift := difference.shift("matmul_by_dtype", to_wider=True):
        wider = _wider_inputs(difference)
        yield Cause(
            f"products moved from {shift.source} to {shift.target}"
            + (f", and the inputs went from {wider}" if wider else ""),
            f"matmul_by_dtype.{shift.target}",
        )


def _wider_inputs(difference: Difference) -> str:
    changed = changed_dtypes(difference.before, difference.after)
    return ", ".join(f"{was} to {now}" for was, now in changed if value_bits(now) > value_bits(was))


def _lost_checkpointing(difference: Difference) -> Iterator[Cause]:
    if difference.fell("recompute") and difference.grew("activation_bytes"):
        yield Cause(
            f"recompute fell while activations grew: {_recomputing(difference)} lost "
            "checkpointing, or its policy saves more",
            "activation_bytes",
        )


def _recomputing(difference: Difference) -> str:
    """The outermost modules whose recomputation fell, below the containers that hold them."""
    before, after = difference.before.modules, difference.after.modules
    fell = {
        path
        for path, line in before.items()
        if path in after and after[path]["recompute"] < line["recompute"]
    }
    layers = {path for path in fell if path.endswith(tuple("0123456789"))} or fell - {""}
    return named([path for path in layers if layers.isdisjoint(ancestors(path))] or [""])


def _more_recomputation(difference: Difference) -> Iterator[Cause]:
    if _outgrew(difference, "recompute", "forward"):
        yield Cause(
            "more of the forward pass is recomputed: checkpointing was added, or its policy "
            "saves less",
            "recompute",
        )


def _outgrew(difference: Difference, part: str, whole: str) -> bool:
    """Whether `part` is a larger share of `whole` than it was."""
    (part_was, part_now), (was, now) = difference.figures(part), difference.figures(whole)
    return part_now * was > part_was * now * (1 + difference.tolerance)


def _unfrozen_weights(difference: Difference) -> Iterator[Cause]:
    if difference.growth("trainable_params") > max(difference.growth("params"), 0):
        yield Cause("more parameters are trainable: weights were unfrozen", "trainable_params")


def _replicated_work(difference: Difference) -> Iterator[Cause]:
    for name in difference.names:
        if name in PROGRAM_OF and _outgrew(difference, name, PROGRAM_OF[name]):
            yield Cause(
                "each device does a larger share of the work: it is replicated, or less sharded",
                name,
            )
            return


def _more_collectives(difference: Difference) -> Iterator[Cause]:
    parts = difference.after.root.parts("collectives")
    if kinds := [kind for kind in parts if difference.grew(f"collectives.{kind}")]:
        yield Cause(f"there are more {' and '.join(kinds)} calls", f"collectives.{kinds[0]}")


def _more_host_syncs(difference: Difference) -> Iterator[Cause]:
    if difference.grew("host_syncs"):
        yield Cause(
            "the host waits for the device more often, as it does for .item() or a callback",
            "host_syncs",
        )


def _larger_weights(difference: Difference) -> Iterator[Cause]:
    if difference.is_steady("params"):
        yield Cause(
            "the same parameters take more memory: look for a wider dtype, less sharding or "
            "larger buffers",
            "weight_bytes",
        )


def _more_memory(difference: Difference) -> Iterator[Cause]:
    if not all(difference.is_steady(name) for name in ("params", flops_name("forward", True))):
        return
    if wider := _wider_inputs(difference):
        for name in ("activation_bytes", "moved_bytes", "peak_bytes"):
            yield Cause(f"the inputs went from {wider}", name)
    if difference.is_steady(flops_name("backward", True)):
        yield Cause(
            "the same products keep more for the backward pass",
            "activation_bytes",
            is_guess=True,
        )
        yield Cause(
            "the same products come with more memory traffic",
            "moved_bytes",
            is_guess=True,
        )


_Rule = Callable[[Difference], Iterator[Cause]]
_CLEAR: tuple[_Rule, ...] = (
    _wider_products,
    _lost_checkpointing,
    _unfrozen_weights,
    _more_recomputation,
    _replicated_work,
    _more_collectives,
    _more_host_syncs,
)
_LIKELY: tuple[_Rule, ...] = (_larger_weights, _more_memory)


def excuse(difference: Difference, name: str) -> Excuse | None:
    """Why this figure's change is no failure, if there is a reason."""
    quantity = quantity_of(name)
    is_incidental = quantity.unit in (Unit.BYTES, Unit.CALLS)
    is_of_operations = is_incidental and quantity.combination is not Combination.DISTINCT
    is_outside_matmul = name in MATMUL_OF and (
        abs(difference.growth(MATMUL_OF[name])) <= difference.allowed(name)
    )
    if (is_of_operations or is_outside_matmul) and _is_rerouted(difference):
        return Excuse("because the routing of tokens, or another computed value, differs", "remark")
    if is_of_operations and difference.growth(name) <= _cost_of_casts(difference, name):
        return Excuse("from the casts that lower precision needs", "remark")
    if changed := ", ".join(upgrades(difference.before, difference.after)):
        if is_incidental:
            return Excuse(f"with other library versions: {changed}", "note")
        if is_outside_matmul:
            return Excuse(f"outside matmul, with other library versions: {changed}", "note")
    return None


def _is_rerouted(difference: Difference) -> bool:
    before, after = difference.before.routing, difference.after.routing
    if before is None or after is None or difference.growth("params"):
        return False
    is_same_code = before.operations == after.operations and not difference.fell("recompute")
    has_same_work = difference.is_steady(flops_name("forward", matmul=True))
    return is_same_code and has_same_work and before.sizes != after.sizes


def _cost_of_casts(difference: Difference, name: str) -> int:
    """The most that autocast can add: it keeps the wide arrays, and makes narrow copies too."""
    if not difference.shift("matmul_by_dtype", to_wider=False) or difference.fell("recompute"):
        return 0
    if difference.fell("weight_bytes"):
        return 0  # the weights themselves are narrow now, so they need no copies
    weights = difference.after.figure("weight_bytes") or 4 * difference.after.root["params"]
    was = difference.before.root[name]
    # Each weight and its gradient are read in one dtype and written in the other.
    bounds = {"moved_bytes": 3 * weights + was}
    bounds |= dict.fromkeys(("activation_bytes", "peak_bytes"), (weights + was) // 2)
    return bounds.get(name, 0)

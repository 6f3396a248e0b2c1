"""Why the estimated time grew, where the parts of the estimate show it."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from pytest_flops.common.text import first_few
from pytest_flops.gate.attribution import named
from pytest_flops.gate.difference import Difference
from pytest_flops.gate.findings import Cause
from pytest_flops.model.operation import Operation
from pytest_flops.model.quantities import flops_name
from pytest_flops.model.tree import Tree

# A part is a cause only if it explains this share of the growth, and a module is named only if it
# has this share of what the worst one has.
_TELLING = 0.25
_NAMED = 0.1


def slowdowns(difference: Difference, tree: Tree) -> Iterator[Cause]:
    """Yield the causes of a longer step, starting with the one that explains the most."""
    figures = sorted(_WORDINGS, key=lambda figure: -_excess(difference, figure))
    for figure in figures:
        if _excess(difference, figure) >= _TELLING * difference.growth("seconds"):
            rows = difference.modules_behind(figure)
            worst = max((row.growth for row in rows), default=0)
            paths = [path for row in rows if row.growth >= _NAMED * worst for path in row.paths]
            if text := _WORDINGS[figure](difference, tree, paths or [""]):
                yield Cause(text, figure)


def _excess(difference: Difference, figure: str) -> float:
    """Return the growth of a part beyond that of the products, which a larger model explains."""
    if figure == "seconds.communication":
        return difference.growth(figure) - difference.growth("slowdowns.offloading")
    was, now = difference.figures(figure)
    flops_was, flops_now = difference.figures(flops_name("total", matmul=True, per_device=True))
    return now - was * max(flops_now / flops_was if flops_was else 1, 1)


def _alignment(difference: Difference, tree: Tree, paths: Collection[str]) -> str:
    step = tree.device.tile if tree.device else 64
    inside = tuple(f"{path}." for path in paths)
    sizes = {
        size
        for path, node in tree.nodes.items()
        if path in paths or path.startswith(inside)
        for operation, _ in node.records
        for size in _widths(operation)
    }
    odd = sorted(size for size in sizes if size % 8) or sorted(s for s in sizes if s % step)
    listed = f" ({first_few([str(size) for size in odd], 3)})" if odd else ""
    return (
        f"products in {named(paths)} have a size that is no longer aligned{listed}, so they take "
        f"slower kernels or leave tiles partly empty: pad it to a multiple of {step}"
    )


def _widths(operation: Operation) -> tuple[int, ...]:
    """Return the sizes of a product that a user can pad."""
    if isinstance(channels := operation.details.get("channels"), tuple):
        return tuple(size for size in channels if size > 4)
    if not operation.work.matmul:
        return ()
    return tuple(spec.shape[-1] for spec in operation.results if spec.ndim and spec.shape[-1] > 1)


def _layout(difference: Difference, tree: Tree, paths: Collection[str]) -> str:
    records = (
        record for path in paths if path in tree.nodes for record in tree.nodes[path].records
    )
    if any(operation.details.get("is_channels_last") is False for operation, _ in records):
        return (
            f"convolutions in {named(paths)} now run outside the channels-last layout, so cuDNN "
            "transposes their arrays: keep the model and its input in torch.channels_last, and "
            "look for a .contiguous() or a reshape that loses it"
        )
    return (
        f"{named(paths)} now read and write arrays in different layouts: look for a new "
        "transpose or permute, or a lost channels-last"
    )


def _attention(difference: Difference, tree: Tree, paths: Collection[str]) -> str:
    kernels = difference.after.root.parts("attention_kernels")
    if kernels != difference.before.root.parts("attention_kernels"):
        return ""  # Another kernel or more calls are the cause then, and are reported as such.
    if not difference.is_steady(flops_name("forward", matmul=True)):
        return f"attention in {named(paths)} computes more query-key pairs, or wider heads"
    return (
        f"attention in {named(paths)} skips fewer query-key pairs: a sliding window or a causal "
        "mask was lost or widened, or the kernel is no longer told of it"
    )


def _launches(difference: Difference, tree: Tree, paths: Collection[str]) -> str:
    was, now = difference.figures("launches")
    if now <= was:
        graphs_were, graphs = difference.figures("compiled_graphs")
        if not 0 < graphs <= graphs_were or difference.grew("host_syncs"):
            return ""
        return (
            f"the same compiled kernels in {named(paths)} now wait for the host to launch them: "
            "look for lost CUDA graphs, which torch.compile uses with mode='reduce-overhead'"
        )
    rows = difference.modules_behind("launches")
    where = named([path for row in rows for path in row.paths] or paths)
    return (
        f"the work of {where} is split into more and smaller kernels ({was:,} -> {now:,} "
        "launches): look for a Python loop, such as one over attention heads, and batch it"
    )


def _communication(difference: Difference, tree: Tree, paths: Collection[str]) -> str:
    kinds = " and ".join(difference.after.root.parts("collectives")) or "a collective"
    if difference.grew("collective_bytes"):
        return f"the device waits for more bytes of {kinds} in {named(paths)}"
    if difference.grew("collectives"):
        return (
            f"the same bytes of {kinds} in {named(paths)} go in more calls, which overlap less "
            "with computation: put them in buckets, and start each as soon as it is ready"
        )
    return (
        f"the {kinds} in {named(paths)} no longer overlaps with computation, or now crosses nodes: "
        "start it earlier without blocking (async_op=True), and wait only where its result is used"
    )


def _offloading(difference: Difference, tree: Tree, paths: Collection[str]) -> str:
    return (
        f"the device waits longer for what is offloaded to the host in {named(paths)}: offload "
        "less, or copy on a side stream ahead of time"
    )


_WORDINGS = {
    "slowdowns.alignment": _alignment,
    "slowdowns.layout": _layout,
    "slowdowns.attention": _attention,
    "slowdowns.offloading": _offloading,
    "seconds.launches": _launches,
    "seconds.communication": _communication,
}

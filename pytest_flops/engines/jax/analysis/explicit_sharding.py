"""What explicit sharding implies for one equation: who does its work, and what they exchange.

An equation is read as nested loops, as in `einsum`: each dimension of its arrays runs along one
loop. Each mesh axis splits one of those loops. Operands that lie differently are moved first, and
the result is moved afterwards. Splitting a loop that the result lacks leaves partial sums.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from pytest_flops.engines.jax.analysis.layouts import Layout, rank_distance
from pytest_flops.model.operation import Collective

_Loops = Sequence[Hashable]  # This names the loop of each dimension of one array.
_Nest = tuple[Sequence[_Loops], _Loops]  # These are the operands' loops, and the result's.


class Placement(NamedTuple):
    """How a mesh runs one equation."""

    devices: int | Fraction = 1  # This many devices share the work, and the others repeat it.
    collectives: tuple[Collective, ...] = ()


def placement_of(eqn: JaxprEqn, operands: Sequence[Layout], results: Sequence[Layout]) -> Placement:
    if not results or not any(array.dims or array.unreduced for array in (*operands, *results)):
        return Placement()
    result = results[0]
    nest = _loops_of(eqn, [array.spec.ndim for array in operands], result.spec.ndim)
    if nest is None:
        return _by_results(operands, results)
    arrays = list(zip(operands, nest[0], strict=False))
    sizes = {axis: size for array in (*operands, result) for axis, size in array.sizes.items()}
    split: dict[Hashable, Hashable] = {}
    for axis in sizes:
        held = [loops[array.dims[axis]] for array, loops in arrays if axis in array.dims]
        wanted = nest[1][result.dims[axis]] if axis in result.dims else None
        if (loop := _loop_to_split(held, wanted, nest[1], len(arrays))) is not None:
            split[axis] = loop

    def dims_for(loops: _Loops) -> dict[Hashable, int]:
        return {axis: loops.index(loop) for axis, loop in split.items() if loop in loops}

    moves = [_moves(a._replace(sizes=sizes), a.dims, dims_for(loops)) for a, loops in arrays]
    made = dims_for(nest[1])
    partial = {*(split.keys() - made.keys()), *(axis for a in operands for axis in a.unreduced)}
    result = result._replace(sizes=sizes)
    for array in results:
        array = array._replace(sizes=sizes)
        moves.append(_moves(array, made, array.dims, partial - array.unreduced))
    return Placement(result.devices(split), tuple(move for part in moves for move in part))


def _loop_to_split(
    held: Sequence[Hashable], wanted: Hashable, result: _Loops, operands: int
) -> Hashable:
    """Choose the loop that a mesh axis splits, given those that it splits in the operands (`held`)
    and in the result (`wanted`).
    """
    if not held or wanted in held:
        return wanted
    if len(set(held)) == 1 and (len(held) > 1 or operands == 1):
        return held[0]
    kept = [loop for loop in held if loop in result]
    return kept[0] if kept else held[0] if wanted is None else wanted


def _moves(
    array: Layout,
    before: Mapping[Hashable, int],
    after: Mapping[Hashable, int],
    partial: frozenset[Hashable] | set[Hashable] = frozenset(),
) -> Iterator[Collective]:
    """Yield the collectives that change an array's layout.

    Slicing needs no communication and makes the array smaller, so a device slices first.
    """
    sliced = after.keys() - before.keys() - partial
    nbytes = array.spec.nbytes // array.devices([*before, *sliced])
    changes = {
        "reduce_scatter": partial & after.keys(),
        "all_reduce": partial - after.keys(),
        "all_to_all": {axis for axis in before if after.get(axis, before[axis]) != before[axis]},
        "all_gather": before.keys() - after.keys(),
    }
    for kind, axes in changes.items():
        if axes:
            devices, sent = array.devices(axes), nbytes
            if kind == "reduce_scatter":
                nbytes //= devices
            elif kind == "all_gather":
                nbytes *= devices
            yield Collective(kind, sent, nbytes, devices, rank_distance(array.sizes, axes))


def _by_results(operands: Sequence[Layout], results: Sequence[Layout]) -> Placement:
    """Place an equation that rearranges dimensions. An axis that its results lack is gathered."""
    kept = {axis: size for array in results for axis, size in array.sizes.items()}
    axes = {axis for array in results for axis in array.dims}
    moves = (
        _moves(array, array.dims, {axis: dim for axis, dim in array.dims.items() if axis in axes})
        for array in operands
    )
    devices = results[0]._replace(sizes=kept).devices(axes)
    return Placement(devices, tuple(move for part in moves for move in part))


def _loops_of(eqn: JaxprEqn, ranks: Sequence[int], rank: int) -> _Nest | None:
    name = eqn.primitive.name
    if name in _NESTS or name.startswith("scatter"):
        return _NESTS.get(name, _scatter)(eqn, ranks, rank)
    if name.startswith(("reduce_", "argm")) and "axes" in eqn.params:
        return [range(ranks[0])], [dim for dim in range(ranks[0]) if dim not in eqn.params["axes"]]
    keeps_dimensions = name not in ("transpose", "reshape", "broadcast_in_dim")
    if keeps_dimensions and len(eqn.outvars) == 1 and set(ranks) <= {0, rank}:
        return [range(own) for own in ranks], range(rank)
    return None


def _product(eqn: JaxprEqn, ranks: Sequence[int], rank: int) -> _Nest:
    contracted, batch = eqn.params["dimension_numbers"]
    operands: list[_Loops] = []
    result: list[Hashable] = [("batch", index) for index in range(len(batch[0]))]
    for side in (0, 1):
        shared: dict[int, Hashable] = {dim: ("sum", at) for at, dim in enumerate(contracted[side])}
        shared |= {dim: ("batch", at) for at, dim in enumerate(batch[side])}
        operands.append([shared.get(dim, (side, dim)) for dim in range(ranks[side])])
        result += [(side, dim) for dim in range(ranks[side]) if dim not in shared]
    return operands, result


def _convolution(eqn: JaxprEqn, ranks: Sequence[int], rank: int) -> _Nest:
    def loops(order: Sequence[int], *names: Hashable) -> _Loops:
        return [names[order.index(dim)] for dim in range(rank)]

    source, kernel, result = eqn.params["dimension_numbers"]
    places, taps = range(rank - 2), range(rank, 2 * rank - 2)
    features = "out" if eqn.params["feature_group_count"] > 1 else "in"
    operands = [loops(source, "batch", features, *places), loops(kernel, "out", "in", *taps)]
    return operands, loops(result, "batch", "out", *places)


def _look_up(
    ranks: Sequence[int],
    rank: int,
    window: Sequence[int],
    dropped: Sequence[int],
    batching: Mapping[int, int],
) -> tuple[_Loops, _Loops, _Loops]:
    """Return the loops of a table, of its indices, and of the rows that those pick out."""
    indices = [("index", dim) for dim in range(ranks[1])]
    table = [indices[batching[dim]] if dim in batching else dim for dim in range(ranks[0])]
    sliced = (dim for dim in range(ranks[0]) if dim not in dropped and dim not in batching)
    picked = iter(indices)
    return table, indices, [next(sliced if dim in window else picked) for dim in range(rank)]


def _gather(eqn: JaxprEqn, ranks: Sequence[int], rank: int) -> _Nest:
    dims = eqn.params["dimension_numbers"]
    batching = dict(zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True))
    *operands, rows = _look_up(ranks, rank, dims.offset_dims, dims.collapsed_slice_dims, batching)
    return operands, rows


def _scatter(eqn: JaxprEqn, ranks: Sequence[int], rank: int) -> _Nest:
    dims = eqn.params["dimension_numbers"]
    pairs = zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True)
    window, dropped = dims.update_window_dims, dims.inserted_window_dims
    operands = _look_up(ranks, ranks[2], window, dropped, dict(pairs))
    return operands, operands[0]


_NESTS: dict[str, Callable[[JaxprEqn, Sequence[int], int], _Nest]] = {
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "scatter": _scatter,
}

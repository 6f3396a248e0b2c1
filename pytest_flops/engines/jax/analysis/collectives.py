"""The collectives that code names, as under `shard_map` and `pmap`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping

from jax.extend.core import JaxprEqn

from pytest_flops.engines.jax.analysis.layouts import axes_in, layout_of, rank_distance
from pytest_flops.model.operation import Collective

_PRIMITIVES = {
    "all_reduce": "psum psum_invariant unreduced_psum pmax pmin pxor unreduced_pmax unreduced_pmin",
    "all_gather": "all_gather all_gather_invariant all_gather_reduced pgather",
    "reduce_scatter": "reduce_scatter unreduced_reduce_scatter pmax_scatter pmin_scatter",
    "all_to_all": "all_to_all ragged_all_to_all",
    "broadcast": "pbroadcast pbroadcast_dynamic",
    "permute": "ppermute psend precv",
}
# An asynchronous collective is counted where it starts.
KINDS = {
    name + suffix: kind
    for kind, names in _PRIMITIVES.items()
    for name in names.split()
    for suffix in ("", "_start")
}
_WITH_INDICES = ("ragged_all_to_all", "pgather", "pbroadcast_dynamic")


def named_axes(eqn: JaxprEqn) -> tuple[Hashable, ...]:
    return axes_in(eqn.params.get("axis_name", eqn.params.get("axes")))


def named_collectives(eqn: JaxprEqn, sizes: Mapping[Hashable, int]) -> Iterator[Collective]:
    """Yield one for each array, since only some versions of JAX put several in one equation."""
    if (kind := KINDS.get(eqn.primitive.name)) is None:
        return
    axes = named_axes(eqn)
    groups = eqn.params.get("axis_index_groups")
    # A name without a size is a dimension that `vmap` has mapped, on one device.
    devices = len(groups[0]) if groups else math.prod(sizes.get(axis, 1) for axis in axes)
    step = abs(groups[0][1] - groups[0][0]) if groups and devices > 1 else 1
    operands = eqn.invars[:1] if eqn.primitive.name in _WITH_INDICES else eqn.invars
    for operand, result in zip(operands, eqn.outvars, strict=False):
        sent, received = layout_of(operand.aval), layout_of(result.aval)
        distance = step * rank_distance(received.sizes or sizes, axes)
        yield Collective(kind, sent.nbytes, received.nbytes, devices, distance)

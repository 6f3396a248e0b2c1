"""The collectives that code names, as under `shard_map` and `pmap`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from jax.extend.core import JaxprEqn

from pytest_flops.engines.jax.analysis.layouts import layout_of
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


def named_collectives(eqn: JaxprEqn, sizes: Mapping[object, int]) -> Iterator[Collective]:
    """One for each array, since only some versions of JAX put several in one equation."""
    kind = KINDS[eqn.primitive.name]
    names = eqn.params.get("axis_name", eqn.params.get("axes"))
    groups = eqn.params.get("axis_index_groups")
    # A name without a size is a dimension that `vmap` has mapped, on one device.
    named = (sizes.get(name, 1) for name in (names if isinstance(names, tuple) else (names,)))
    devices = len(groups[0]) if groups else math.prod(named)
    operands = eqn.invars[:1] if eqn.primitive.name in _WITH_INDICES else eqn.invars
    for operand, result in zip(operands, eqn.outvars, strict=False):
        sent, received = layout_of(operand.aval).nbytes, layout_of(result.aval).nbytes
        yield Collective(kind, sent, received, devices)

"""Primitives that hold other jaxprs, and how often each of those runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.rules import calls, grids, labels
from pytest_flops.engines.jax.rules.compat import is_library_primitive


class Bodies(NamedTuple):
    """The jaxprs that an equation runs."""

    runs: list[grids.Run]
    are_alternatives: bool = False
    is_parallel: bool = False  # The runs are parts of one call, as under `vmap`.
    is_guess: bool = False  # The number of runs is unknown, and was taken to be 1.
    is_kernel: bool = False  # The runs are pieces of a kernel, and tell only its FLOPs.
    # The runs are spread over this many devices, and their numbers include all of them.
    shards: int = 1


def bodies_of(eqn: JaxprEqn, while_trips: int | None = None) -> Bodies | None:
    """Return the jaxprs that an equation runs, or None if it has none that can be followed."""
    name = eqn.primitive.name
    if not is_library_primitive(eqn.primitive):
        return None
    if (body := calls.body_of(eqn)) is not None:
        bodies: Bodies | None = Bodies([(body, 1)])
    elif name == "while":
        bodies = _while(eqn, while_trips)
    else:
        bodies = FOLLOWED[name](eqn) if name in FOLLOWED else None
    if bodies is None or not labels.labels_of(eqn):
        return bodies
    found = {key: n for key in labels.INHERITED if (n := labels.label_of(eqn, key)) is not None}
    if not found:
        return bodies
    return bodies._replace(runs=[(_labelled(body, found), times) for body, times in bodies.runs])


def _labelled(jaxpr: Jaxpr, inherited: dict[str, int]) -> Jaxpr:
    """Put an equation's labels on those of its body, whose name stacks start anew."""
    return compat.with_equations(jaxpr, [labels.relabelled(eqn, inherited) for eqn in jaxpr.eqns])


def _body(eqn: JaxprEqn, key: str) -> Jaxpr:
    body: Jaxpr = compat.opened(eqn.params[key])
    return body


def _while(eqn: JaxprEqn, trips: int | None) -> Bodies:
    times = 1 if trips is None else trips
    runs = [(_body(eqn, "cond_jaxpr"), times + 1), (_body(eqn, "body_jaxpr"), times)]
    return Bodies(runs, is_guess=trips is None)


def _scan(eqn: JaxprEqn) -> Bodies:
    return Bodies([(_body(eqn, "jaxpr"), int(eqn.params["length"]))])


def _cond(eqn: JaxprEqn) -> Bodies:
    branches = list(compat.jaxprs_of(eqn))
    platforms = list(eqn.params.get("branches_platforms") or ())
    if None in platforms:  # Without a named device, the default branch stands for all platforms.
        branches = [branches[platforms.index(None)]]
    elif compat.source_file(branches[-1]).endswith("/equinox/_errors.py"):
        branches = branches[:1]  # `eqx.error_if` runs its callback only to end the program.
    return Bodies([(branch, 1) for branch in branches], are_alternatives=True)


def _shard_map(eqn: JaxprEqn) -> Bodies:
    shards = math.prod(compat.manual_shards(eqn))
    return Bodies([(_body(eqn, "jaxpr"), shards)], is_parallel=True, shards=shards)


def _pmap(eqn: JaxprEqn) -> Bodies:
    shards = eqn.params["axis_size"]
    return Bodies([(_body(eqn, "call_jaxpr"), shards)], is_parallel=True, shards=shards)


def _pallas_call(eqn: JaxprEqn) -> Bodies:
    mapping = eqn.params["grid_mapping"]
    own = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]
    keys = {axis: [number] for number, axis in enumerate(own)}
    for axis, name in zip(own, (mapping.grid_names or ())[-len(own) :], strict=False):
        keys[axis].append(name)
    # JAX passes each length that is no Python integer, even a NumPy integer, as an operand.
    operands = (int(atom.val) if isinstance(atom, Literal) else None for atom in eqn.invars)
    grid = [length if isinstance(length, int) else next(operands) for length in mapping.grid]
    # An axis of computed length is left out, so no branch is decided by it.
    axes = [(keys.get(at, ()), length) for at, length in enumerate(grid) if length is not None]
    runs = grids.kernel_runs(_body(eqn, "jaxpr"), axes)
    return Bodies(runs, is_parallel=True, is_guess=len(axes) < len(mapping.grid), is_kernel=True)


def _core_map(eqn: JaxprEqn) -> Bodies:
    runs = [
        run for body, axes in grids.bodies_on_meshes(eqn) for run in grids.kernel_runs(body, axes)
    ]
    return Bodies(runs, is_parallel=True, is_kernel=True)


def _loop_of_computed_length(eqn: JaxprEqn) -> Bodies:
    """Count one step of a kernel's loop. `grids` has already unrolled those of known length."""
    return Bodies([(body, 1) for body in compat.jaxprs_of(eqn)], is_guess=True)


def _linear_solve(eqn: JaxprEqn) -> Bodies:
    return Bodies([(compat.opened(eqn.params["jaxprs"].solve), 1)])


def _high_level(eqn: JaxprEqn) -> Bodies | None:
    try:
        return Bodies([(compat.opened(compat.expanded(eqn)), 1)])
    except NotImplementedError:  # The primitive has no expansion, so it is listed as uncounted.
        return None


FOLLOWED: dict[str, Callable[[JaxprEqn], Bodies | None]] = {
    "scan": _scan,
    "cond": _cond,
    "shard_map": _shard_map,
    "xla_pmap": _pmap,
    "pallas_call": _pallas_call,
    "core_map": _core_map,
    "mpmd_map": _core_map,
    "emit_pipeline": _loop_of_computed_length,
    "parallel_loop": _loop_of_computed_length,
    "custom_linear_solve": _linear_solve,
    "call_hi_primitive": _high_level,
}

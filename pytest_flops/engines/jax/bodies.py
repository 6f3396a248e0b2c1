"""Primitives that hold other jaxprs, and how often each of those runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pytest_flops.engines.jax import compat
from pytest_flops.model.tree import parent_path

Trips = int | Mapping[str, int] | None

# An explicit list, since some primitives hold jaxprs that never run.
_CALLS = frozenset(
    """
    jit remat2 remat_opt composite run_state run_scoped xla_metadata_call compute_on cudnn_fusion
    call closed_call eval_jaxpr jaxpr_call custom_jvp_call custom_vjp_call custom_vmap_call
    custom_partitioning linear_call
    """.split()  # noqa: SIM905
)
# Where a call keeps its body, which differs between primitives and between versions.
_BODY_PARAMETERS = ("jaxpr", "call_jaxpr", "call", "callee", "fwd_jaxpr")


class Bodies(NamedTuple):
    runs: list[tuple[Any, int]]  # each jaxpr, and the number of times
    are_alternatives: bool = False
    is_parallel: bool = False  # the runs are parts of one call, as under vmap
    is_guess: bool = False  # the number of times is unknown, and was taken as 1


def bodies_of(eqn: Any, path: str, trips: Trips) -> Bodies | None:
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLS:
        body = next((params[key] for key in _BODY_PARAMETERS if key in params), None)
        return None if body is None else Bodies([] if _draws_random(body) else [(body, 1)])
    if name == "while":
        known = _trips_at(path, trips)
        times = 1 if known is None else known
        runs = [(params["cond_jaxpr"], times + 1), (params["body_jaxpr"], times)]
        return Bodies(runs, is_guess=known is None)
    return _OTHERS[name](eqn) if name in _OTHERS else None


def _draws_random(body: Any) -> bool:
    """Random numbers are free, as in PyTorch, although JAX shapes them with arithmetic."""
    return "/jax/_src/random" in compat.source_file(body)


def _trips_at(path: str, trips: Trips) -> int | None:
    if not isinstance(trips, Mapping):
        return None if trips is None else int(trips)
    while path and path not in trips:
        path = parent_path(path)
    return int(trips[path]) if path in trips else None


def _cond(eqn: Any) -> Bodies:
    branches = list(eqn.params["branches"])
    platforms = list(eqn.params.get("branches_platforms") or ())
    if None in platforms:  # a choice by device: the default stands for all
        branches = [branches[platforms.index(None)]]
    return Bodies([(branch, 1) for branch in branches], are_alternatives=True)


def _pallas_call(eqn: Any) -> Bodies:
    grid = eqn.params["grid_mapping"].grid
    known = [size for size in grid if isinstance(size, int)]
    runs = [(eqn.params["jaxpr"], math.prod(known))]
    return Bodies(runs, is_parallel=True, is_guess=len(known) < len(grid))


def _high_level(eqn: Any) -> Bodies | None:
    try:
        return Bodies([(compat.expanded(eqn), 1)])
    except Exception:  # it has no expansion, so the walk lists it as uncounted
        return None


_OTHERS: dict[str, Callable[[Any], Bodies | None]] = {
    "scan": lambda eqn: Bodies([(eqn.params["jaxpr"], int(eqn.params["length"]))]),
    "cond": _cond,
    "shard_map": lambda eqn: Bodies(
        [(eqn.params["jaxpr"], math.prod(compat.manual_shards(eqn)))], is_parallel=True
    ),
    "pallas_call": _pallas_call,
    "custom_linear_solve": lambda eqn: Bodies([(eqn.params["jaxprs"].solve, 1)]),
    "call_hi_primitive": _high_level,
}

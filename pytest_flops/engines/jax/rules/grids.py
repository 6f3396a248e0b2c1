"""How often each part of a kernel runs, where that depends on the position in its grid.

All positions are followed side by side: each axis of the grid, and each loop, is one axis of the
NumPy arrays that hold the kernel's integer scalars.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.rules.conditions import Conditions
from pytest_flops.engines.jax.rules.registry import work_of
from pytest_flops.engines.jax.rules.values import MAX_ELEMENTS, Evaluation, Frame, Source, Value
from pytest_flops.model.operation import FREE

Run = tuple[Jaxpr, int]  # This is a jaxpr, with the number of times that it runs.
# Each axis of a grid has the numbers or names that the kernel calls it by, and its length.
Axes = Sequence[tuple[Sequence[object], int]]

_MAX_STEPS = 2**15  # A loop's counters are followed step by step up to this length.


class _Positions(NamedTuple):
    """The places at which a part of a kernel runs."""

    axes: tuple[int, ...] = ()  # The innermost axis comes first, since NumPy adds axes in front.
    is_live: Value = np.True_  # type: ignore[assignment]
    # Each core runs this part of a grid that the cores split between them.
    share: Fraction = Fraction(1)

    def runs(self) -> int:
        repeats = math.prod(self.axes) // max(self.is_live.size, 1)
        return math.ceil(int(np.count_nonzero(self.is_live)) * repeats * self.share)

    def where(self, condition: object) -> _Positions:
        return self._replace(is_live=np.logical_and(self.is_live, np.asarray(condition)))

    def with_axis(self, length: int) -> tuple[_Positions, Value]:
        index = np.arange(length, dtype=np.int32).reshape(length, *[1] * len(self.axes))
        return self._replace(axes=(length, *self.axes)), index

    def stacked(self, steps: Sequence[Value]) -> Value:
        """Stack the values of each step of a loop along one more axis."""
        rows = np.stack(np.broadcast_arrays(*steps))
        return np.expand_dims(rows, tuple(range(1, len(self.axes) + 2 - rows.ndim)))


_Part = tuple[Frame, _Positions]


def kernel_runs(kernel: Jaxpr, axes: Axes) -> list[Run]:
    """Split a kernel into parts, and return each with its number of runs over the whole grid."""
    frame, positions = _over_grid(Frame(kernel, [], Evaluation()), _Positions(), axes)
    return list(_runs(frame, positions, ()))


def bodies_on_meshes(eqn: JaxprEqn) -> Iterator[tuple[Jaxpr, Axes]]:
    """Yield the kernels that `pl.kernel` or `pl.core_map` launches, each with its mesh
    as a grid.
    """
    meshes = eqn.params.get("meshes") or [eqn.params["mesh"]]
    for body, mesh in zip(compat.jaxprs_of(eqn), meshes, strict=True):
        yield body, [((at, name), length) for at, (name, length) in enumerate(mesh.shape.items())]


def _over_grid(frame: Frame, positions: _Positions, axes: Axes) -> _Part:
    frame.indices = dict(frame.indices)
    for keys, length in axes:
        positions, index = positions.with_axis(length)
        frame.indices.update(dict.fromkeys(keys, index))
        frame.indices.update({("length", key): np.asarray(length) for key in keys})
    return frame, positions


def _runs(
    frame: Frame, positions: _Positions, scopes: Sequence[compat.StackEntry]
) -> Iterator[Run]:
    """Yield the parts of a frame's jaxpr with their runs.

    A branch or loop that the position does not decide stays in the jaxpr, for the ordinary rules of
    control flow.
    """
    kept = []
    skipped = _excluded_branches(frame)
    for eqn in frame.jaxpr.eqns:
        if id(eqn) in skipped:
            continue
        stack = *scopes, *compat.stack_of(eqn)
        parts = _parts(frame, positions, eqn) if _holds_work(eqn) else None
        for inner, where in parts or ():
            yield from _runs(inner, where, stack) if where.runs() else ()
        if parts is not None:
            continue
        eqn = compat.with_stack(eqn, stack) if scopes else eqn
        pair = frame.indices.get(eqn.params.get("collective_axis"))
        if eqn.primitive.name == "tcgen05_mma" and pair is not None:
            # Only the first block of a pair issues this instruction, and it multiplies for both.
            first = positions.where(np.remainder(pair, 2) == 0)
            yield compat.with_equations(frame.jaxpr, [eqn]), 2 * first.runs()
        else:
            kept.append(eqn)
    yield compat.with_equations(frame.jaxpr, kept), positions.runs()


def _excluded_branches(frame: Frame) -> set[int]:
    """Return the ids of the `pl.when` equations that are not charged.

    Where data chooses among branches that exclude each other, only the dearest one is.
    """
    branches = [
        eqn
        for eqn in frame.jaxpr.eqns
        if eqn.primitive.name == "cond"
        and [_is_idle(body) for body in compat.jaxprs_of(eqn)] == [True, False]
        and frame.value(eqn.invars[0]) is None
    ]
    if len(branches) < 2:
        return set()
    conditions = Conditions(frame.jaxpr)
    choices: list[list[JaxprEqn]] = []
    for branch in sorted(branches, key=_flops_in, reverse=True):
        rivals = (one for one in choices if all(conditions.exclude(branch, eqn) for eqn in one))
        if (choice := next(rivals, None)) is None:
            choices.append([branch])
        else:
            choice.append(branch)
    return {id(eqn) for choice in choices for eqn in choice[1:]}


def _flops_in(eqn: JaxprEqn) -> int:
    if (work := work_of(eqn)) is not None:
        return sum(work)
    inside = sum(_flops_in(inner) for body in compat.jaxprs_of(eqn) for inner in body.eqns)
    return int(inside * eqn.params.get("length", 1))


def _holds_work(eqn: JaxprEqn) -> bool:
    """Return whether an equation's bodies do arithmetic. Most branches only start or
    await copies.
    """
    return work_of(eqn) is None and not all(map(_is_idle, compat.jaxprs_of(eqn)))


def _is_idle(jaxpr: Jaxpr) -> bool:
    return not any(
        _holds_work(eqn) if any(compat.jaxprs_of(eqn)) else work_of(eqn) != FREE
        for eqn in jaxpr.eqns
    )


def _parts(frame: Frame, positions: _Positions, eqn: JaxprEqn) -> list[_Part] | None:
    """Return the bodies of an equation with where each runs, or None if the position
    does not tell.
    """
    if called := frame.called(eqn):
        return [(called, positions)]
    follow = _FOLLOWERS.get(eqn.primitive.name)
    return None if follow is None else follow(frame, positions, eqn)


def _cond(frame: Frame, at: _Positions, eqn: JaxprEqn) -> list[_Part] | None:
    operands = frame.sources(eqn.invars[1:])
    branches = [frame.inner(branch, operands) for branch in eqn.params["branches"]]
    which = frame.value(eqn.invars[0])
    if which is not None and np.broadcast(which, at.is_live).size <= MAX_ELEMENTS:
        return [(branch, at.where(which == number)) for number, branch in enumerate(branches)]
    busy = [branch for branch in branches if not _is_idle(branch.jaxpr)]
    # Data decides the branch, so the only one with work is charged everywhere.
    return [(busy[0], at)] if len(busy) == 1 else None


def _history(steps: Sequence[Frame], at: _Positions, var: Var | Literal) -> Value | None:
    values = []
    for step in steps:
        if (value := step.value(var)) is None or value.size * len(steps) > MAX_ELEMENTS:
            return None
        values.append(value)
    return at.stacked(values)


def _scan(frame: Frame, at: _Positions, eqn: JaxprEqn) -> list[_Part] | None:
    length, (consts, carried) = eqn.params["length"], compat.scan_layout(eqn)
    steps = functools.cache(lambda: list(frame.steps(eqn)))

    def history(var: Var) -> Value | None:
        return _history(steps(), at, var) if length <= _MAX_STEPS else None

    body = compat.opened(eqn.params["jaxpr"])
    carry = [functools.partial(history, var) for var in body.invars[consts : consts + carried]]
    inputs = [*frame.sources(eqn.invars[:consts]), *carry]
    return [(frame.inner(eqn.params["jaxpr"], inputs), at.with_axis(length)[0])]


def _while(frame: Frame, at: _Positions, eqn: JaxprEqn) -> list[_Part] | None:
    tested, consts = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    carried = compat.opened(eqn.params["body_jaxpr"]).invars[consts:]
    steps: list[Frame] = []
    running, is_live = [], at.is_live
    for step in itertools.islice(frame.steps(eqn), _MAX_STEPS):
        inputs = [*frame.sources(eqn.invars[:tested]), *step.sources(carried)]
        test = frame.inner(eqn.params["cond_jaxpr"], inputs)
        if (goes_on := test.value(test.jaxpr.outvars[0])) is None:
            return None
        is_live = np.asarray(np.logical_and(is_live, goes_on))
        if not is_live.any():
            break
        if is_live.size * len(steps) > MAX_ELEMENTS:
            return None
        steps.append(step)
        running.append(is_live)
    else:
        return None
    if not steps:
        return []
    carry: list[Source] = [functools.partial(_history, steps, at, var) for var in carried]
    inputs = [*frame.sources(eqn.invars[tested : tested + consts]), *carry]
    where = at.with_axis(len(steps))[0].where(at.stacked(running))
    return [(frame.inner(eqn.params["body_jaxpr"], inputs), where)]


def _core_map(frame: Frame, at: _Positions, eqn: JaxprEqn) -> list[_Part]:
    """A kernel can split its own threads further, as into warps."""
    return [
        _over_grid(frame.closure(body, eqn.invars), at, axes)
        for body, axes in bodies_on_meshes(eqn)
    ]


def _pipeline(frame: Frame, at: _Positions, eqn: JaxprEqn) -> list[_Part] | None:
    grid = eqn.params["grid_mapping"].grid
    if not all(isinstance(length, int) for length in grid):
        return None
    axes = [((number,), length) for number, length in enumerate(grid)]
    body = eqn.params["body_jaxpr"]
    inner, where = _over_grid(frame.inner(body, []), at, axes)
    # The grid is that of all cores, and the body is given its index as arguments.
    if "num_cores" in eqn.params:
        where = where._replace(share=where.share / (eqn.params["num_cores"] or 1))
        inner = inner.inner(body, [inner.indices[number] for number in range(len(grid))])
    return [(inner, where)]


def _parallel_loop(frame: Frame, at: _Positions, eqn: JaxprEqn) -> list[_Part] | None:
    bounds = [frame.value(atom) for atom in eqn.invars[:3]]
    numbers = [int(bound.item()) for bound in bounds if bound is not None and bound.size == 1]
    if len(numbers) < len(bounds):
        return None
    where, index = at.with_axis(len(range(*numbers)))
    counter = np.add(np.multiply(index, numbers[2]), numbers[0])
    return [(frame.inner(eqn.params["jaxpr"], [counter]), where)]


_FOLLOWERS = {
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "core_map": _core_map,
    "mpmd_map": _core_map,
    "emit_pipeline": _pipeline,
    "parallel_loop": _parallel_loop,
}

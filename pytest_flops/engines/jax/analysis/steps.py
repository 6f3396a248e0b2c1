"""Reading a function that takes its own gradient: what it trains, and what its optimizer does."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from pytest_flops.engines.jax.analysis.program import Instruction, Program, Value
from pytest_flops.engines.jax.analysis.scopes import Purpose
from pytest_flops.engines.jax.arrays import is_inexact
from pytest_flops.model.operation import FREE, Phase
from pytest_flops.model.tree import join_path

OPTIMIZER = "optimizer"  # This is the name of the optimizer's row.


def differentiated(program: Program) -> set[Value]:
    """Return the values that a gradient is taken for, and those that they are casts or
    copies of.
    """
    return sources_of(
        value
        for instruction in program.walk()
        if instruction.position.purpose is Purpose.DIFFERENTIATED
        for value in instruction.operands
    )


def sources_of(values: Iterable[Value]) -> set[Value]:
    """Return these values, and those that they are casts or copies of."""
    pending = list(values)
    found: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += _sources(value)
    return found


def _sources(value: Value) -> Iterable[Value]:
    if value.origin is not None:
        return [value.origin]
    producer = value.producer
    if producer is None:
        return []
    if producer.programs:
        index = producer.results.index(value)
        return [output for body in producer.programs for output in body.outputs[index : index + 1]]
    return [v for v in producer.operands if is_inexact(v.aval)] if producer.work == FREE else []


def has_gradient_flow(program: Program) -> bool:
    """Return whether the backward pass makes any use of the outputs' gradients."""
    seeds: set[Value] = set()
    for instruction in program.instructions:
        if instruction.position.purpose is Purpose.SEED:
            seeds.update(instruction.results)
        elif not seeds.isdisjoint(instruction.operands):
            return True
    # A seed that is returned twice is itself the gradient of an input.
    return any(program.outputs.count(seed) > 1 for seed in seeds)


def assign_optimizer(
    program: Program, weights: Collection[Value], state: Collection[Value]
) -> None:
    """Move to the optimizer's row all work on gradients or on `state` outside the model's passes.

    Work on the `weights` alone, such as their decay, moves there too once there are gradients.
    """
    _Updates(weights, state).assign(program)


class _Updates:
    """Follows gradients and optimizer state through a step."""

    def __init__(self, weights: Collection[Value], state: Collection[Value]) -> None:
        self._weights = set(weights)
        self._reached = set(state)
        self._has_gradients = False

    def assign(self, program: Program) -> None:
        for instruction in program.instructions:
            here = instruction.position
            for body in instruction.programs:
                self._reached.update(v for v in body.inputs if v.origin in self._reached)
                self._weights.update(v for v in body.inputs if v.origin in self._weights)
                self.assign(body)
                pairs = zip(instruction.results, body.outputs, strict=False)
                self._reached.update(result for result, output in pairs if output in self._reached)
            if here.phase is Phase.BACKWARD:
                self._has_gradients = True
                self._reached.update(() if instruction.is_identity else instruction.results)
            elif not (here.is_differentiated or here.is_in_module) and self._is_update(instruction):
                self._reached.update(() if instruction.programs else instruction.results)
                path = here.paths[0]
                if OPTIMIZER not in path.split("."):
                    instruction.position = here._replace(paths=(join_path(path, OPTIMIZER),))

    def _is_update(self, instruction: Instruction) -> bool:
        if instruction.has_control_flow:
            return False
        reads_weights = self._has_gradients and not self._weights.isdisjoint(instruction.operands)
        return reads_weights or not self._reached.isdisjoint(instruction.operands)

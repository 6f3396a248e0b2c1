"""Matching what XLA's partitioner made of a jaxpr with the equations that it came from.

Each equation gets a number in its name stack, which XLA keeps with the instructions that it makes.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from fractions import Fraction

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from pytest_flops.engines.jax import compat, rules
from pytest_flops.engines.jax.analysis import collectives
from pytest_flops.engines.jax.analysis.charges import Charge, repeated
from pytest_flops.engines.jax.analysis.explicit_sharding import Placement
from pytest_flops.engines.jax.analysis.hlo import HloStep
from pytest_flops.engines.jax.analysis.layouts import Layout
from pytest_flops.engines.jax.analysis.operations import exchange
from pytest_flops.engines.jax.analysis.program import Instruction, Program, Value
from pytest_flops.engines.jax.analysis.scopes import Purpose
from pytest_flops.engines.jax.rules import labels
from pytest_flops.model.operation import Collective, Phase

_PLACE = "place"
_NUMBER = re.compile(rf"{labels.PREFIX}{_PLACE}=([0-9]+)")
_CONTROL_FLOW = ("scan", "while", "cond", "shard_map")
_PRODUCTS = ("dot", "convolution")
# The partitioner adds these around an operation, only to move its operands and results.
_MOVES = ("copy", "dynamic-slice", "slice", "reshape", "pad", "constant", "parameter", "tuple")


_IGNORED = 0  # No equation has this number.


def ignored() -> AbstractContextManager[object]:
    """Leave what XLA makes of the equations in this block out of all figures."""
    return labels.labelled(_PLACE, _IGNORED)


def with_bodies(eqn: JaxprEqn, change: Callable[[Jaxpr], Jaxpr]) -> JaxprEqn:
    """Return a copy of an equation, with each jaxpr among its parameters changed."""

    def inner(value: object) -> object:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return change(value)  # type: ignore[arg-type]
        return tuple(map(inner, value)) if type(value) is tuple else value

    changed: JaxprEqn = eqn.replace(params={key: inner(one) for key, one in eqn.params.items()})
    return changed


class Partitioned:
    """One device's share of the equations and arrays of the jaxprs that it has numbered."""

    def __init__(self) -> None:
        self._numbers = itertools.count(_IGNORED + 1)
        self._steps: dict[int | None, list[HloStep]] = {}
        self._devices = 1
        # XLA computes equal equations once, under the number of one of them.
        self._by_signature: dict[tuple[object, ...], list[HloStep]] = {}

    def numbered(self, jaxpr: Jaxpr) -> Jaxpr:
        return compat.with_equations(jaxpr, list(map(self._numbered, compat.opened(jaxpr).eqns)))

    def _numbered(self, eqn: JaxprEqn) -> JaxprEqn:
        if rules.work_of(eqn) is None and (bodies := rules.bodies_of(eqn, None)):
            if not bodies.is_kernel:
                eqn = with_bodies(eqn, self.numbered)
            if eqn.primitive.name not in _CONTROL_FLOW and not bodies.is_kernel:
                return eqn  # This is a call, which a program inlines.
        return labels.relabelled(eqn, {_PLACE: next(self._numbers)})

    def read(self, steps: Iterable[HloStep], program: Program, devices: int) -> None:
        """Take in what XLA made of the numbered jaxpr behind `program`."""
        self._devices, found = devices, defaultdict(list)
        for step in steps:
            found[_number_of(step, is_inherited=step.collective(devices) is not None)].append(step)
        self._steps.update({None: [], **found})
        for instruction in program.walk():
            if own := self._own(instruction.eqn):
                self._by_signature.setdefault(_signature(instruction.eqn), own)

    def divide(self, program: Program, given: Mapping[Value, int]) -> None:
        """Give each array the size of one device's shard. `given` has those of the inputs."""

        @functools.cache
        def share_of(value: Value) -> Fraction:
            if value in given:
                return Fraction(given[value], max(value.layout.spec.nbytes, 1))
            return self._share(value, share_of)

        def shrink(values: Iterable[Value]) -> None:
            for value in values:
                layout = value.layout
                nbytes = min(math.ceil(layout.spec.nbytes * share_of(value)), layout.nbytes)
                value.layout = layout._replace(nbytes=nbytes)

        shrink(given)
        for instruction in program.walk():
            shrink(instruction.results)
            shrink(value for body in instruction.programs for value in body.inputs)
            # A declared call is taken to be split over as many devices as any of its arrays.
            if call := instruction.position.declaration:
                shares = filter(None, map(share_of, instruction.operands))
                call.devices = max([call.devices, *(int(1 / share) for share in shares)])

    def _own(self, eqn: JaxprEqn) -> list[HloStep]:
        number = labels.label_of(eqn, _PLACE)
        return [] if number is None else self._steps.get(number, [])

    def _steps_of(self, eqn: JaxprEqn) -> list[HloStep]:
        return self._own(eqn) or self._by_signature.get(_signature(eqn), [])

    def placement_of(
        self, eqn: JaxprEqn, operands: Sequence[Layout], results: Sequence[Layout]
    ) -> Placement:
        """Return how many devices share an equation's work. `exchanges` gives its collectives."""
        steps = [step for step in self._steps_of(eqn) if not step.collective(self._devices)]
        whole = local = 0
        if products := [step for step in steps if step.opcode in _PRODUCTS]:
            whole = _multiplications(eqn, operands, results)
            local = sum(step.multiplications() for step in products)
        elif reductions := [step for step in steps if step.opcode == "reduce"]:
            whole = max((array.spec.size for array in operands), default=0)
            local = max(step.operands[0].results[0].size for step in reductions)
        if not whole and results:
            computed = [step for step in steps if step.opcode not in _MOVES]
            whole, local = results[0].spec.size, _local_size(computed or steps, results[0])
        return Placement(Fraction(whole, local) if 0 < local < whole else 1)

    def _share(self, value: Value, share_of: Callable[[Value], Fraction]) -> Fraction:
        layout, producer = value.layout, value.producer
        if not layout.spec.size:
            return Fraction(1)
        if producer is None:
            is_part = value.origin is not None and not compat.has_manual_axes(value.aval)
            return share_of(value.origin) if value.origin and is_part else Fraction(1)
        if producer.has_control_flow and producer.bodies:
            index = producer.results.index(value)
            for output in producer.programs[-1].outputs[index : index + 1]:
                inside = (
                    output.layout.spec.size if producer.bodies.is_parallel else layout.spec.size
                )
                return share_of(output) * Fraction(inside, layout.spec.size)
            return Fraction(1)
        if local := _local_size(self._steps_of(producer.eqn), layout):
            return Fraction(local, layout.spec.size)
        # XLA has dropped the equation, as it does a cast to the same type.
        alike = (v for v in producer.operands if v.layout.spec.size == layout.spec.size)
        return next(map(share_of, alike), Fraction(1))

    def exchanges(self, program: Program) -> list[Charge]:
        """Return the collectives that XLA added to the program that was read last."""
        unowned = (exchange(item, None) for item in self._collectives(self._steps[None]))
        return [
            *self._exchanges(program),
            *(Charge(None, one, ("",), Phase.FORWARD) for one in unowned),
        ]

    def _exchanges(self, program: Program) -> list[Charge]:
        found: list[Charge] = []
        for instruction in program.instructions:
            here, name = instruction.position, instruction.eqn.primitive.name
            if here.purpose is Purpose.LOSS or here.declaration or name in collectives.KINDS:
                continue
            trips = _trips(instruction)
            for step in self._own(instruction.eqn):
                is_repeated = "/body/" in _NUMBER.split(step.source)[-1]
                for collective in self._collectives([step]):
                    times = trips[-1] if trips and is_repeated else 1
                    found.append(
                        Charge.at(instruction, exchange(collective, instruction.eqn), times)
                    )
            runs = list(map(repeated, map(self._exchanges, instruction.programs), trips))
            if name == "cond" and runs:
                runs = [max(runs, key=lambda run: sum(charge.repeats for charge in run))]
            found += itertools.chain.from_iterable(runs)
        return found

    def _collectives(self, steps: Iterable[HloStep]) -> Iterator[Collective]:
        return filter(None, (step.collective(self._devices) for step in steps))


def _trips(instruction: Instruction) -> list[int]:
    bodies = instruction.bodies
    return [times // bodies.shards for _, times in bodies.runs] if bodies else []


def _number_of(step: HloStep, is_inherited: bool) -> int | None:
    """A collective without a number of its own belongs to what made its operand."""
    while not (numbers := _NUMBER.findall(step.source)) and is_inherited and step.operands:
        step = step.operands[0]
    return int(numbers[-1]) if numbers else None


def _signature(eqn: JaxprEqn) -> tuple[object, ...]:
    return eqn.primitive, *(var.aval for var in (*eqn.invars, *eqn.outvars))


def _local_size(steps: Sequence[HloStep], array: Layout) -> int:
    """Return the size of the last result among the steps that can be a shard of an array, or 0."""
    whole = array.spec.shape
    for step in reversed(steps):
        for shape in step.results:
            if len(shape.dims) == len(whole) and all(map(int.__le__, shape.dims, whole)):
                return shape.size
    return 0


def _multiplications(eqn: JaxprEqn, operands: Sequence[Layout], results: Sequence[Layout]) -> int:
    """Count a whole product's multiplications as XLA's are counted. Other equations have 0."""
    if eqn.primitive.name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        return results[0].spec.size * int(math.prod(operands[0].spec.shape[d] for d in summed))
    if eqn.primitive.name == "conv_general_dilated":
        kernel = operands[1].spec
        features: int = kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return results[0].spec.size * kernel.size // max(features, 1)
    return 0

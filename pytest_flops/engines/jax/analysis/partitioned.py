"""Matching what XLA's partitioner made of a jaxpr with the equations that it came from.

Each equation gets a number in its name stack, which XLA keeps with the instructions that it makes.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from pytest_flops.engines.jax import compat, rules
from pytest_flops.engines.jax.analysis import collectives
from pytest_flops.engines.jax.analysis.charges import Charge, Charges
from pytest_flops.engines.jax.analysis.explicit_sharding import Placement
from pytest_flops.engines.jax.analysis.hlo import Step
from pytest_flops.engines.jax.analysis.layouts import Layout, layout_of
from pytest_flops.engines.jax.analysis.program import Instruction, Program, Value
from pytest_flops.engines.jax.analysis.scopes import Purpose
from pytest_flops.engines.jax.rules import labels
from pytest_flops.engines.jax.rules.compat import with_equations
from pytest_flops.model.operation import Collective, Operation, Phase

_PLACE = "place"
_NUMBER = re.compile(rf"{labels.PREFIX}{_PLACE}=([0-9]+)")
_CONTROL_FLOW = ("scan", "while", "cond", "shard_map")
_PRODUCTS = ("dot", "convolution")
# What the partitioner adds around an operation, to move its operands and results.
_MOVES = ("copy", "dynamic-slice", "slice", "reshape", "pad", "constant", "parameter", "tuple")


class Partitioned:
    """One device's share of the equations and arrays of the jaxprs that it has numbered."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._steps: dict[int | None, list[Step]] = {}
        self._devices = 1
        # XLA computes equal equations once, under the number of one of them.
        self._by_signature: dict[tuple[object, ...], list[Step]] = {}
        self.input_bytes: dict[Value, int] = {}

    def numbered(self, jaxpr: Jaxpr) -> Jaxpr:
        return with_equations(jaxpr, list(map(self._numbered, compat.opened(jaxpr).eqns)))

    def _numbered(self, eqn: JaxprEqn) -> JaxprEqn:
        def inner(value: object) -> object:
            if isinstance(value, Jaxpr | ClosedJaxpr):
                return self.numbered(value)  # type: ignore[arg-type]
            return tuple(map(inner, value)) if type(value) is tuple else value

        if rules.work_of(eqn) is None and (bodies := rules.bodies_of(eqn, None)):
            if not bodies.is_kernel:
                eqn = eqn.replace(params={key: inner(value) for key, value in eqn.params.items()})
            if eqn.primitive.name not in _CONTROL_FLOW:  # a call, which a program inlines
                return eqn
        return labels.relabelled(eqn, {_PLACE: next(self._numbers)})

    def read(self, steps: Iterable[Step], program: Program, devices: int) -> None:
        """Take in what XLA made of the numbered jaxpr behind `program`."""
        self._devices, found = devices, defaultdict(list)
        for step in steps:
            found[_number_of(step, is_inherited=step.collective(devices) is not None)].append(step)
        self._steps.update({None: [], **found})
        for instruction in program.walk():
            if own := self._own(instruction.eqn):
                self._by_signature.setdefault(_signature(instruction.eqn), own)

    def _own(self, eqn: JaxprEqn) -> list[Step]:
        number = labels.label_of(eqn, _PLACE)
        return [] if number is None else self._steps.get(number, [])

    def _steps_of(self, eqn: JaxprEqn) -> list[Step]:
        return self._own(eqn) or self._by_signature.get(_signature(eqn), [])

    def placement_of(
        self, eqn: JaxprEqn, operands: Sequence[Layout], results: Sequence[Layout]
    ) -> Placement:
        """Without collectives, which `exchanges` gives."""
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

    def nbytes(self, value: Value) -> int:
        layout = layout_of(value.aval)
        return min(math.ceil(layout.spec.nbytes * self._share(value)), layout.nbytes)

    def _share(self, value: Value) -> Fraction:
        layout, producer = layout_of(value.aval), value.producer
        if not layout.spec.size:
            return Fraction(1)
        if value in self.input_bytes:
            return Fraction(self.input_bytes[value], layout.spec.nbytes)
        if producer is None:
            is_part = value.origin is not None and not compat.has_manual_axes(value.aval)
            return self._share(value.origin) if value.origin and is_part else Fraction(1)
        if producer.programs and producer.bodies and not producer.bodies.is_parallel:
            index = producer.results.index(value)
            outputs = producer.programs[-1].outputs[index : index + 1]
            return self._share(outputs[0]) if outputs else Fraction(1)
        if local := _local_size(self._steps_of(producer.eqn), layout):
            return Fraction(local, layout.spec.size)
        # XLA has dropped the equation, as it does a cast to the same type.
        alike = (v for v in producer.operands if layout_of(v.aval).spec.size == layout.spec.size)
        return next(map(self._share, alike), Fraction(1))

    def exchanges(self, program: Program) -> Charges:
        """The collectives that XLA added to the program that was read last."""
        found = self._exchanges(program)
        for collective in self._collectives(self._steps[None]):
            found[_charge(collective, ("",), Phase.FORWARD)] += 1
        return found

    def _exchanges(self, program: Program) -> Charges:
        found: Charges = Counter()
        for instruction in program.instructions:
            here, name = instruction.position, instruction.eqn.primitive.name
            if here.purpose is Purpose.LOSS or here.declaration or name in collectives.KINDS:
                continue
            trips = _trips(instruction)
            for step in self._own(instruction.eqn):
                is_repeated = "/body/" in _NUMBER.split(step.source)[-1]
                for collective in self._collectives([step]):
                    times = trips[-1] if trips and is_repeated else 1
                    found[_charge(collective, here.paths, here.phase)] += times
            runs = [
                Counter({key: n * times for key, n in self._exchanges(body).items()})
                for body, times in zip(instruction.programs, trips, strict=True)
            ]
            for run in [max(runs, key=Counter.total)] if name == "cond" and runs else runs:
                found.update(run)
        return found

    def _collectives(self, steps: Iterable[Step]) -> Iterator[Collective]:
        return filter(None, (step.collective(self._devices) for step in steps))


def _charge(collective: Collective, paths: tuple[str, ...], phase: Phase) -> Charge:
    return Charge(Operation(collective.kind, collective=collective), paths, phase)


def _trips(instruction: Instruction) -> list[int]:
    bodies = instruction.bodies
    return [times // bodies.shards for _, times in bodies.runs] if bodies else []


def _number_of(step: Step, is_inherited: bool) -> int | None:
    """A collective without a number of its own belongs to what made its operand."""
    while not (numbers := _NUMBER.findall(step.source)) and is_inherited and step.operands:
        step = step.operands[0]
    return int(numbers[-1]) if numbers else None


def _signature(eqn: JaxprEqn) -> tuple[object, ...]:
    return eqn.primitive, *(var.aval for var in (*eqn.invars, *eqn.outvars))


def _local_size(steps: Sequence[Step], array: Layout) -> int:
    """The elements of the last result that can be a part of this array, or 0."""
    whole = array.spec.shape
    for step in reversed(steps):
        for shape in step.results:
            if len(shape.dims) == len(whole) and all(map(int.__le__, shape.dims, whole)):
                return shape.size
    return 0


def _multiplications(eqn: JaxprEqn, operands: Sequence[Layout], results: Sequence[Layout]) -> int:
    """As `Step.multiplications` counts them, or 0 for another kind of equation."""
    if eqn.primitive.name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        return results[0].spec.size * int(math.prod(operands[0].spec.shape[d] for d in summed))
    if eqn.primitive.name == "conv_general_dilated":
        kernel = operands[1].spec
        features: int = kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return results[0].spec.size * kernel.size // max(features, 1)
    return 0

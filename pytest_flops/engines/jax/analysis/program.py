"""A jaxpr as a program: a list of instructions over values, with `jit` and other calls inlined.

Every figure but `calls` is read off a program, so adding `jit` changes none of them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax.core import AbstractValue
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import Sharding

from pytest_flops.engines.jax import compat, rules
from pytest_flops.engines.jax.analysis.layouts import Layout, is_host_sharding, layout_of
from pytest_flops.engines.jax.analysis.nesting import Nesting
from pytest_flops.engines.jax.analysis.scopes import ALIAS, Position, Purpose, Scopes
from pytest_flops.engines.jax.rules.labels import label_of
from pytest_flops.model.operation import Phase, Work

# These primitives return their operands under another name or type.
IDENTITIES = frozenset(
    """
    name stop_gradient reduce_precision optimization_barrier sharding_constraint layout_constraint
    pvary preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p
    xla_metadata_value stage freeze nonbatchable nontraceable
    """.split()  # noqa: SIM905
)
_LOOPS = ("scan", "while")


@dataclass(eq=False, slots=True)
class Value:
    """One array of a program."""

    aval: AbstractValue
    producer: Instruction | None = None
    origin: Value | None = None  # An input of a body is this operand, or a part of it.
    is_literal: bool = False  # A literal is part of the code, and takes no memory.
    # The layout starts as the type tells it. Shardings and XLA's partitioner may tell more.
    layout: Layout = field(init=False)

    def __post_init__(self) -> None:
        self.layout = layout_of(self.aval)

    def move_to_host(self) -> None:
        self.layout = self.layout._replace(is_on_host=True)


class Program(NamedTuple):
    """Instructions in the order in which they run."""

    inputs: list[Value]
    instructions: list[Instruction]
    outputs: list[Value]

    def walk(self) -> Iterator[Instruction]:
        """Yield each instruction, followed by those in its bodies."""
        for instruction in self.instructions:
            yield instruction
            for body in instruction.programs:
                yield from body.walk()


@dataclass(eq=False, slots=True)
class Instruction:
    """One run of an equation. Only loops, branches, maps and kernels still have bodies."""

    eqn: JaxprEqn
    position: Position
    operands: list[Value]
    results: list[Value]
    work: Work | None  # The work is None if no rule covers the equation.
    bodies: rules.Bodies | None = None
    programs: Sequence[Program] = ()  # Each of `bodies.runs` has a program.
    is_identity: bool = False  # The results lie in the operands' memory, and nothing runs.

    @property
    def has_control_flow(self) -> bool:
        """A loop, a branch or a map has bodies that run as instructions. A kernel's do not."""
        return self.bodies is not None and not self.bodies.is_kernel


class Inliner:
    """Turns the jaxprs of one count into programs."""

    def __init__(self, scopes: Scopes, nesting: Nesting) -> None:
        self._scopes = scopes
        self._nesting = nesting
        self._constants: dict[int, tuple[object, Value]] = {}
        self._equations: dict[Jaxpr, list[tuple[JaxprEqn, Work | None]]] = {}
        self.donated: set[Value] = set()  # A caller gave these up, through `donate_argnums`.
        self.shardings: list[object] = []  # These are all the shardings that any `jit` was given.
        self.placed: dict[Value, Sharding] = {}  # The first `jit` that read these placed them.
        self.step_results: set[Value] = set()  # A `jit` that takes a gradient returned these.

    def program(self, jaxpr: Jaxpr, consts: Sequence[object]) -> Program:
        inputs = [Value(var.aval) for var in jaxpr.invars]
        instructions: list[Instruction] = []
        outputs = self._inline(jaxpr, consts, inputs, self._nesting.start, instructions)
        return Program(inputs, instructions, outputs)

    def constants(self) -> list[tuple[Any, Value]]:
        """Return the arrays that the jaxprs close over, each with its value."""
        return list(self._constants.values())

    def constant(self, const: object) -> Value | None:
        """Return the value of an array that a jaxpr closes over, or None if no jaxpr does."""
        return self._constants[id(const)][1] if id(const) in self._constants else None

    def _inline(
        self,
        jaxpr: Jaxpr,
        consts: Sequence[object],
        inputs: Sequence[Value],
        outer: Position,
        instructions: list[Instruction],
    ) -> list[Value]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, [*consts, *jaxpr.constvars], strict=False):
            values[var] = self._constants.setdefault(id(const), (const, Value(var.aval)))[1]
        # Equal layers share a jaxpr, so its rules are asked only once.
        if jaxpr not in self._equations:
            self._equations[jaxpr] = [(eqn, rules.work_of(eqn)) for eqn in rules.equations(jaxpr)]
        for eqn, work in self._equations[jaxpr]:
            here, _ = self._scopes.follow(outer, eqn)
            instruction = Instruction(eqn, here, _read(values, eqn.invars), [], work)
            results = self._add(instruction, instructions)
            values.update(zip(eqn.outvars, results, strict=True))
        return _read(values, jaxpr.outvars)

    def _add(self, instruction: Instruction, instructions: list[Instruction]) -> list[Value]:
        eqn, here, operands = instruction.eqn, instruction.position, instruction.operands
        if instruction.work is None and here.declaration is None:
            instruction.bodies, inner = self._nesting.bodies_of(eqn, here)
            if instruction.bodies and _is_call(eqn, instruction.bodies):
                return self._call(instruction, instruction.bodies.runs[0][0], inner, instructions)
            runs = instruction.bodies.runs if instruction.bodies else ()
            instruction.programs = [self._body(instruction, body, inner) for body, _ in runs]
        instruction.is_identity = _is_identity(eqn, here)
        if instruction.is_identity:
            instruction.results = operands[: len(eqn.outvars)]
        else:
            instruction.results = [Value(var.aval, instruction) for var in eqn.outvars]
        if eqn.primitive.name == "scan" and instruction.programs:
            # The type of a stack does not say that its parts were offloaded.
            for result, output in zip(
                instruction.results, instruction.programs[0].outputs, strict=True
            ):
                if output.layout.is_on_host:
                    result.move_to_host()
        if here.purpose is not Purpose.MARKER:
            instructions.append(instruction)
        return instruction.results

    def _call(
        self, call: Instruction, body: Jaxpr, inner: Position, instructions: list[Instruction]
    ) -> list[Value]:
        """Inline a call, and keep what a `jit` says about its arguments and its results."""
        params, start = call.eqn.params, len(instructions)
        self.donated.update(itertools.compress(call.operands, params.get("donated_invars", ())))
        for value, asked in zip(call.operands, params.get("in_shardings", ()), strict=False):
            if isinstance(asked, Sharding):
                self.shardings.append(asked)
                self.placed.setdefault(value, asked)
            if is_host_sharding(asked):
                value.move_to_host()
        consts = compat.consts_of(params.get("jaxpr"))
        results = self._inline(body, consts, call.operands, inner, instructions)
        for value, asked in zip(results, params.get("out_shardings", ()), strict=False):
            self.shardings.append(asked)
            if is_host_sharding(asked):
                value.move_to_host()
        if call.eqn.primitive.name == "jit" and not inner.is_differentiated:
            inlined = Program([], instructions[start:], []).walk()
            if any(
                one.position.is_transposed and one.position.is_differentiated for one in inlined
            ):
                self.step_results.update(results)
        return results

    def _body(self, instruction: Instruction, jaxpr: Jaxpr, inner: Position) -> Program:
        inputs = [Value(var.aval) for var in jaxpr.invars]
        for value, origin in zip(inputs, _origins(instruction, jaxpr), strict=False):
            value.origin, value.is_literal = origin, origin.is_literal
            if origin.layout.is_on_host:
                value.move_to_host()
        instructions: list[Instruction] = []
        return Program(inputs, instructions, self._inline(jaxpr, (), inputs, inner, instructions))


def _read(values: Mapping[Var, Value], atoms: Sequence[Var | Literal]) -> list[Value]:
    """A piece of a kernel may read what another piece made, which is as free as a literal."""
    return [
        (isinstance(atom, Var) and values.get(atom)) or Value(atom.aval, is_literal=True)
        for atom in atoms
    ]


def _is_call(eqn: JaxprEqn, bodies: rules.Bodies) -> bool:
    if bodies.is_parallel or bodies.are_alternatives or eqn.primitive.name in _LOOPS:
        return False
    if len(bodies.runs) != 1 or bodies.is_guess:
        return False
    body, times = bodies.runs[0]
    return (times, len(body.invars), len(body.outvars)) == (1, len(eqn.invars), len(eqn.outvars))


def _is_identity(eqn: JaxprEqn, here: Position) -> bool:
    if eqn.primitive.name in IDENTITIES:
        return len(eqn.outvars) <= len(eqn.invars)
    is_in_stand_in = here.declaration is not None and here.phase is not Phase.BACKWARD
    return is_in_stand_in and label_of(eqn, ALIAS) is not None


def _origins(instruction: Instruction, body: Jaxpr) -> Sequence[Value]:
    """Return the operands that a body's inputs stand for, or none if that is unknown."""
    eqn, operands = instruction.eqn, instruction.operands
    if eqn.primitive.name == "while":
        tests, steps = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        is_test = body is compat.opened(eqn.params["cond_jaxpr"])
        return [*operands[:tests], *operands[tests + steps :]] if is_test else operands[tests:]
    if eqn.primitive.name == "cond":
        return operands[1:]
    return operands if len(operands) == len(body.invars) else ()

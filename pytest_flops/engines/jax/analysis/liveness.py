"""Which arrays of a program are alive at each moment, and which wait for the backward pass.

Each result of an equation is an array of its own, as in the jaxpr before XLA fuses it, and lives
until it is last read. A loop's body is followed once, with what it stacks already allocated.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.analysis.program import Instruction, Program, Value
from pytest_flops.engines.jax.analysis.scopes import SAVED, Declaration, Position, Purpose
from pytest_flops.engines.jax.rules.labels import label_of
from pytest_flops.meters.memory import NEVER, Block
from pytest_flops.meters.stream import Stream
from pytest_flops.model.operation import Phase
from pytest_flops.model.peak import MemoryKind

_NO_ACTIVATIONS = (MemoryKind.WEIGHTS, MemoryKind.OPTIMIZER_STATE)


@dataclass(eq=False, slots=True)
class Storage:
    """The memory behind one or more values."""

    block: Block
    phase: Phase = Phase.FORWARD  # in which it was made
    # A declared call's stand-in makes arrays that the real call would not. They take no memory
    # unless they turn out to be its results, or to be saved.
    stand_in: tuple[Declaration, int] | None = None
    saved_by: tuple[str, ...] | None = None

    def make_real(self) -> None:
        if self.stand_in is not None:
            self.block.nbytes, self.stand_in = self.stand_in[1], None


class Liveness:
    """Plays one program to the stream's meter of memory."""

    def __init__(self, stream: Stream, size_of: Callable[[Value], int]) -> None:
        self._stream = stream
        self._memory = stream.memory
        self._size_of = size_of
        self._storages: dict[Value, Storage] = {}
        self._saved: list[Storage] = []
        self._residuals: Sequence[Value] = ()
        self._backward_start: int | None = None

    def given(self, value: Value, block: Block) -> None:
        """An array that exists before the program starts."""
        self._storages[value] = Storage(block)

    def expect_saved(self, residuals: Sequence[Value]) -> None:
        """JAX keeps these for the backward pass, even those that it then does not read."""
        self._residuals = residuals

    def hold(self, values: Iterable[Value], kind: MemoryKind) -> None:
        """Arrays that the program returns."""
        for storage in self._find(values):
            storage.make_real()
            storage.block.end = NEVER
            if storage.block.kind is MemoryKind.TEMPORARIES:
                storage.block.kind = kind

    def play(self, program: Program, results_of_forward: Sequence[Value] = ()) -> None:
        """The results that the program itself leaves out appear when its forward pass ends."""
        for instruction in program.instructions:
            here, bodies = instruction.position, instruction.bodies
            if results_of_forward and here.phase is not Phase.FORWARD:
                self._allocate(results_of_forward, Position())
                results_of_forward = ()
            if self._backward_start is None and here.phase is not Phase.FORWARD:
                self._backward_start = self._memory.now
            if instruction.is_identity or here.purpose is Purpose.DIFFERENTIATED:
                continue
            if bodies is None or bodies.is_kernel:
                self._compute(instruction)
            elif instruction.eqn.primitive.name == "scan":
                self._scan(instruction)
            elif instruction.eqn.primitive.name == "while":
                self._while(instruction)
            elif bodies.is_parallel:
                self._map(instruction)
            else:
                self._branches(instruction)

    def finish(self) -> None:
        """Of several backward passes, as with microbatches, the one that needs the most counts."""
        self._save_unread_residuals()
        blocks = [storage.block for storage in self._saved]
        changes = sorted(
            [*((b.start, b.nbytes) for b in blocks), *((b.end, -b.nbytes) for b in blocks)]
        )
        totals = itertools.accumulate(change for _, change in changes)
        _, fullest = max(zip(totals, (at for at, _ in changes), strict=True), default=(0, 0))
        for storage in self._saved:
            block, paths = storage.block, storage.saved_by or ()
            counted = block.nbytes if block.start <= fullest < block.end else 0
            for index, path in enumerate(paths):
                share = counted // len(paths) + (index < counted % len(paths))
                self._stream.keep_for_backward(self._stream.tree.node(path), share, block)

    def _save_unread_residuals(self) -> None:
        for value in self._residuals:
            storage, maker = self._storages.get(value), _maker_of(value)
            if storage and maker and storage.saved_by is None and storage.stand_in is None:
                storage.block.end = max(storage.block.end, self._backward_start or 0)
                self._save(storage, maker.position)

    def _find(self, values: Iterable[Value]) -> list[Storage]:
        found = []
        for value in values:
            if value in self._storages:
                found.append(self._storages[value])
            elif not value.is_literal:  # an array that the model closes over
                self.given(value, self._memory.existing(self._size_of(value), MemoryKind.INPUTS))
                found.append(self._storages[value])
        return found

    def _allocate(self, values: Iterable[Value], here: Position) -> None:
        for value in values:
            nbytes, owner = self._size_of(value), self._stream.tree.node(here.paths[0])
            storage = Storage(self._memory.allocate(nbytes, owner, here.phase), here.phase)
            if here.declaration is not None:
                storage.block.nbytes, storage.stand_in = 0, (here.declaration, nbytes)
            self._memory.release(storage.block)
            self._storages[value] = storage

    def _keep_alive(self, values: Iterable[Value]) -> None:
        for storage in self._find(values):
            storage.block.end = max(storage.block.end, self._memory.now)

    def _alias(self, values: Iterable[Value], others: Iterable[Value | None]) -> None:
        for value, other in zip(values, others, strict=False):
            if other is not None and not other.is_literal:
                (self._storages[value],) = self._find([other])

    def _compute(self, instruction: Instruction) -> None:
        here = instruction.position
        is_write = instruction.eqn.primitive.name == "swap" and compat.is_unused(instruction.eqn)
        self._allocate(() if is_write else instruction.results, here)
        self._keep_alive((*instruction.operands, *(() if is_write else instruction.results)))
        operands = self._find(instruction.operands)
        if here.purpose is Purpose.SEED:  # an output's gradient lies on the mesh as it does
            for operand, seed in zip(operands, self._find(instruction.results), strict=False):
                operand.make_real()
                seed.block.nbytes = operand.block.nbytes
            return
        is_saving = here.declaration is None or label_of(instruction.eqn, SAVED) is not None
        for storage in operands:
            if storage.stand_in is not None and storage.stand_in[0] is not here.declaration:
                storage.make_real()
            if here.phase is Phase.FORWARD:
                if storage.phase is Phase.BACKWARD:  # an optimizer reads it
                    storage.block.kind = MemoryKind.GRADIENTS
            elif storage.phase is Phase.FORWARD and (is_saving or storage.stand_in is None):
                self._save(storage, here)
            elif storage.phase is Phase.RECOMPUTE and here.phase is Phase.BACKWARD and is_saving:
                storage.make_real()

    def _save(self, storage: Storage, here: Position) -> None:
        storage.make_real()
        if storage.block.kind not in _NO_ACTIVATIONS:
            if storage.saved_by is None:
                self._saved.append(storage)
            # The backward pass runs in reverse, so its last reader was the first to save it.
            storage.saved_by = here.paths

    def _scan(self, instruction: Instruction) -> None:
        (body,), here = instruction.programs, instruction.position
        consts, carried = compat.scan_layout(instruction.eqn)
        self._alias(body.inputs, instruction.operands)
        self._carry(body.inputs[consts : consts + carried], here)
        sliced = {value: value.origin for value in body.inputs[consts + carried :]}
        stacked: dict[Value, Value | None] = dict(sliced)
        for result, output in zip(
            instruction.results[carried:], body.outputs[carried:], strict=True
        ):
            if output in stacked and (whole := stacked[output]) is not None:
                self._alias([result], [whole])
            else:
                self._allocate([stacked.setdefault(output, result) or result], here)
        self.play(body)
        self._keep_alive([*body.outputs, *body.inputs[:consts], *sliced])
        self._keep_alive(instruction.results[carried:])
        self._return(instruction, body, carried)

    def _carry(self, carry: Sequence[Value], here: Position) -> None:
        """After the first trip, what is carried is no longer the loop's operand."""
        for value in carry:
            starts = self._find([value])
            for start in starts:
                start.make_real()
                start.block.end = max(start.block.end, self._memory.now)
            value.is_literal = False
            self._allocate([value], here)

    def _while(self, instruction: Instruction) -> None:
        test, body = instruction.programs
        carried = len(instruction.results)
        for program in (test, body):
            self._alias(program.inputs, (value.origin for value in program.inputs))
        carry = body.inputs[len(body.inputs) - carried :]
        self._carry(carry, instruction.position)
        self._alias(test.inputs[len(test.inputs) - carried :], carry)
        self.play(test)
        self.play(body)
        self._keep_alive([*body.outputs, *instruction.operands[: -carried or None]])
        self._return(instruction, body, carried)

    def _return(self, instruction: Instruction, body: Program, count: int) -> None:
        """The first results are the body's own outputs."""
        self._alias(instruction.results[:count], body.outputs)
        made = [value for value in instruction.results if value not in self._storages]
        self._allocate(made, instruction.position)

    def _map(self, instruction: Instruction) -> None:
        """Under `shard_map` and `pmap`, one device holds its shard of each operand."""
        (body,) = instruction.programs
        self._alias(body.inputs, instruction.operands)
        for value in body.inputs:
            for storage in self._find([value]):
                storage.block.nbytes = min(storage.block.nbytes, self._size_of(value))
        self.play(body)
        self._return(instruction, body, len(body.outputs))

    def _branches(self, instruction: Instruction) -> None:
        for body in instruction.programs:
            self._alias(body.inputs, (value.origin for value in body.inputs))
            unknown = [value for value in body.inputs if value.origin is None]
            self._allocate(unknown, instruction.position)
            self.play(body)
            self._keep_alive(body.outputs)
        self._keep_alive(instruction.operands)
        for index, result in enumerate(instruction.results):
            outputs = [body.outputs[index : index + 1] for body in instruction.programs]
            origins = {output[0].origin if output else None for output in outputs}
            if len(origins) == 1:  # every branch passes the same operand on
                self._alias([result], origins)
        made = [value for value in instruction.results if value not in self._storages]
        self._allocate(made, instruction.position)


def _maker_of(value: Value) -> Instruction | None:
    """The innermost instruction that computes it."""
    maker = value.producer
    if maker is None or not maker.programs or (maker.bodies and maker.bodies.is_kernel):
        return maker
    index = maker.results.index(value)
    outputs = maker.programs[-1].outputs[index : index + 1]
    return next(filter(None, map(_maker_of, outputs)), maker)

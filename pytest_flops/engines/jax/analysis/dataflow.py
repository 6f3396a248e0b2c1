"""Writing a program to a trace: its calls in order, with the blocks that they read and write.

A loop's body is written once, with the repeats of its charges and with what it stacks already
allocated. Without a named device, each result is an array of its own, as in the jaxpr. With one,
a view shares its base's block, and the calls of each body form a graph that can be fused.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.analysis import kernels
from pytest_flops.engines.jax.analysis.charges import Charge
from pytest_flops.engines.jax.analysis.operations import Operations
from pytest_flops.engines.jax.analysis.program import Instruction, Program, Value
from pytest_flops.engines.jax.analysis.scopes import SAVED, Position, Purpose
from pytest_flops.engines.jax.analysis.storage import ValueBlocks
from pytest_flops.engines.jax.rules.labels import label_of
from pytest_flops.meters.fusion import CompiledGraph
from pytest_flops.model.operation import Kernel, Operation, Phase
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.trace import BackwardEnd, BackwardStart, Block, Event, OpCall, Trace

# This stands for what is not charged and cannot be fused, such as a loop's taking of its operands.
_HANDOVER = Operation("handover", launches=0)


class Writer:
    """Writes one program, with its charges, to a trace."""

    def __init__(
        self, trace: Trace, storage: ValueBlocks, records: Operations, charges: Iterable[Charge]
    ) -> None:
        self._trace, self._storage, self._records = trace, storage, records
        self._is_compiled = trace.tree.device is not None
        self._charges: dict[Instruction | None, list[Charge]] = defaultdict(list)
        for charge in charges:
            self._charges[charge.instruction].append(charge)
        # Each of these results can take the place of the array that it updates.
        self.updates: dict[Block, Block] = {}
        self._graph: object = None
        self._residuals: Sequence[Value] = ()
        self._other_results: Sequence[Value] = ()
        self._is_in_forward = True  # The program's first forward pass has not ended yet.
        self._backward_end: int | None = None  # A backward pass is open, and has come this far.
        self._markers: list[tuple[int, Event]] = []

    def write(
        self,
        program: Program,
        gradients: int = 0,
        residuals: Sequence[Value] = (),
        other_results: Sequence[Value] = (),
    ) -> None:
        """Write a program whose last outputs are `gradients`.

        JAX keeps the `residuals` for the backward pass, even those that it then does not read.
        The plain call has the `other_results`, which a differentiated program leaves out.
        """
        self._residuals, self._other_results = residuals, other_results
        self._play(program)
        self._end_forward()
        self._end_backward()
        outputs = len(program.outputs) - gradients
        self._hold([*program.outputs[:outputs], *other_results], MemoryKind.OUTPUTS)
        self._hold(program.outputs[outputs:], MemoryKind.GRADIENTS)
        self._storage.finish(self._markers)

    def _hold(self, values: Iterable[Value], kind: MemoryKind) -> None:
        blocks = self._storage.find(values)
        self._storage.make_real(blocks)
        self._trace.returned.update(blocks)
        for block in blocks:
            self._storage.keep(block)
            if block.kind is MemoryKind.TEMPORARIES:
                block.kind = kind

    def _play(self, program: Program, is_own_graph: bool = True) -> None:
        outer, previous = self._graph, Phase.FORWARD
        if is_own_graph:
            self._start_graph()
        for instruction in program.instructions:
            here, name = instruction.position, instruction.eqn.primitive.name
            # Nothing fuses across a barrier, and JAX puts one before each recomputation.
            is_recomputing = here.phase is Phase.RECOMPUTE and previous is not Phase.RECOMPUTE
            if is_recomputing or name == "optimization_barrier":
                self._start_graph()
            previous = here.phase
            if here.phase is not Phase.FORWARD:
                self._start_backward()
            elif here.is_differentiated:  # The forward pass of another gradient has begun.
                self._end_backward()
            if here.purpose is Purpose.DIFFERENTIATED:
                continue
            if not instruction.has_control_flow:
                self._compute(instruction)
            else:
                for charge in self._charges.get(instruction, ()):
                    self._call(charge)
                if name == "scan":
                    self._scan(instruction)
                elif name == "while":
                    self._while(instruction)
                elif instruction.bodies and instruction.bodies.is_parallel:
                    self._map(instruction)
                else:
                    self._branches(instruction)
            if here.phase is not Phase.FORWARD:
                self._backward_end = len(self._trace.events)
        self._graph = outer

    def _start_graph(self) -> None:
        if self._is_compiled:
            self._graph = CompiledGraph(_is_redone, merges_columns=True, redoes_stored=True)

    # Passes

    def _end_forward(self) -> None:
        if self._is_in_forward:
            self._is_in_forward = False
            for charge in self._charges[None]:
                self._call(charge)
            self._storage.allocate(self._other_results, Position())

    def _start_backward(self) -> None:
        if self._backward_end is None:
            self._end_forward()
            self._trace.events.append(BackwardStart())
            # A module that reads a residual later becomes its owner. XLA drops one that none reads.
            for value in () if self._is_compiled else self._residuals:
                if value in self._storage.blocks and (maker := _maker_of(value)):
                    self._hand_over(maker.position, [self._storage.blocks[value]])
            self._backward_end = len(self._trace.events)

    def _end_backward(self) -> None:
        if self._backward_end is not None:
            self._markers.append((self._backward_end, BackwardEnd()))
            self._backward_end = None

    # Calls

    def _call(
        self, charge: Charge, reads: Sequence[Block] = (), writes: Sequence[Block] = ()
    ) -> None:
        _, operation, paths, phase, repeats = charge
        owner, *sharers = map(self._trace.tree.node, paths)
        # XLA runs collectives and transfers beside the calls that do not wait for them.
        lane = int(operation.collective is not None or operation.transfer_bytes > 0)
        flow = tuple(reads), tuple(writes)
        call = OpCall(operation, owner, phase, repeats, *flow, lane, self._graph, tuple(sharers))
        self._trace.events.append(call)
        self._storage.use((*reads, *writes))

    def _hand_over(
        self, here: Position, reads: Sequence[Block], writes: Sequence[Block] = ()
    ) -> None:
        self._call(Charge(None, _HANDOVER, here.paths, here.phase, 0), reads, writes)

    def _compute(self, instruction: Instruction) -> None:
        here, storage = instruction.position, self._storage
        own, *others = self._charges_of(instruction)
        reads = storage.find(instruction.operands)
        gathered: list[Block] = []
        for charge in others:
            if charge.operation.collective and charge.operation.collective.kind == "all_gather":
                self._call(charge, reads, buffer := self._buffer_for(charge, here))
                gathered += buffer
        if self._is_view(instruction, own.operation, reads):
            storage.alias(instruction.results, instruction.operands)
            writes = [] if instruction.is_identity else storage.find(instruction.results)
            if own.repeats:
                self._call(own)
        elif here.purpose is Purpose.SEED:
            # An output's gradient lies on the mesh as the output does.
            storage.make_real(reads)
            writes = storage.allocate(instruction.results, here)
            for output, seed in zip(reads, writes, strict=False):
                seed.nbytes = output.nbytes
            self._hand_over(here, (), writes)
        else:
            name = instruction.eqn.primitive.name
            is_store = name == "swap" and compat.is_unused(instruction.eqn)
            writes = storage.allocate(() if is_store else instruction.results, here)
            self._call(own, [*reads, *gathered], writes)
            self._note_reads(instruction, reads)
            if name in kernels.UPDATES and name != "swap" and reads and writes:
                self.updates[writes[0]] = reads[0]
        for charge in others:
            if charge.operation.collective is None:
                self._call(charge)
            elif charge.operation.collective.kind != "all_gather":
                self._call(charge, writes or reads, [*writes, *self._buffer_for(charge, here)])

    def _charges_of(self, instruction: Instruction) -> list[Charge]:
        """Return an instruction's charges. The first is its own call, which may be uncharged."""
        charges, here = self._charges.get(instruction, []), instruction.position
        name = instruction.eqn.primitive.name
        if charges and (here.declaration or charges[0].operation.name == name):
            return charges
        is_fusible = self._is_compiled and not here.declaration and here.purpose is not Purpose.SEED
        operation = self._records.of(instruction)[0] if is_fusible else _HANDOVER
        return [Charge.at(instruction, operation, repeats=0), *charges]

    def _is_view(
        self, instruction: Instruction, operation: Operation, reads: Sequence[Block]
    ) -> bool:
        if instruction.is_identity:
            return True
        if self._is_compiled:
            is_view = operation.kernel is Kernel.NONE
        else:  # A cache that is updated in place must not be held a second time for its transpose.
            is_view = operation.name in kernels.VIEWS and not self.updates.keys().isdisjoint(reads)
        if not is_view or len(reads) != len(instruction.results):
            return False
        arrays = *instruction.operands, *instruction.results
        return len({value.layout.nbytes for value in arrays}) == 1

    def _buffer_for(self, charge: Charge, here: Position) -> list[Block]:
        """Allocate the large side of a collective that no array of the jaxpr stands for.

        That is a weight after it was gathered, or a gradient before it is scattered.
        """
        collective, instruction = charge.operation.collective, charge.instruction
        if not self._is_compiled or collective is None or instruction is None:
            return []
        nbytes = max(collective.operand_bytes, collective.result_bytes)
        if any(value.layout.nbytes == nbytes for value in instruction.results):
            return []
        return [self._storage.scratch(nbytes, here)]

    def _note_reads(self, instruction: Instruction, reads: Sequence[Block]) -> None:
        here = instruction.position
        self._storage.make_real(reads, unless_in=here.declaration)
        if here.phase is Phase.FORWARD:
            for block in reads:
                if block.phase is Phase.BACKWARD:  # Only an optimizer reads such a block here.
                    block.kind = MemoryKind.GRADIENTS
        elif here.declaration is not None and label_of(instruction.eqn, SAVED) is not None:
            self._storage.make_real(b for b in reads if b.phase not in (here.phase, Phase.BACKWARD))

    # Control flow

    def _scan(self, instruction: Instruction) -> None:
        (body,), here, storage = instruction.programs, instruction.position, self._storage
        consts, carried = compat.scan_layout(instruction.eqn)
        storage.alias(body.inputs, instruction.operands)
        self._carry(body.inputs[consts : consts + carried], here)
        sliced = body.inputs[consts + carried :]
        stacks: dict[Value, Value | None] = {value: value.origin for value in sliced}
        filled: list[Block] = []
        for result, output in zip(
            instruction.results[carried:], body.outputs[carried:], strict=True
        ):
            if (stack := stacks.get(output)) is not None:
                storage.alias([result], [stack])
            else:
                stacks[output] = result
                filled += storage.allocate([result], here)
        self._play(body)
        self._end_trip(instruction, body, [*body.inputs[:consts], *sliced], filled)
        storage.use(storage.find(instruction.results[carried:]))
        self._return(instruction, body, carried)

    def _while(self, instruction: Instruction) -> None:
        test, body = instruction.programs
        carried = len(instruction.results)
        for program in (test, body):
            self._storage.alias(program.inputs, (value.origin for value in program.inputs))
        carry = body.inputs[len(body.inputs) - carried :]
        self._carry(carry, instruction.position)
        self._storage.alias(test.inputs[len(test.inputs) - carried :], carry)
        self._play(test)
        self._play(body)
        self._end_trip(instruction, body, instruction.operands[: -carried or None])
        self._return(instruction, body, carried)

    def _carry(self, carry: Sequence[Value], here: Position) -> None:
        """A loop overwrites what it carries, so it copies a first value that is needed later."""
        for value in carry:
            starts = self._storage.find([value])
            self._storage.make_real(starts)
            self._hand_over(here, starts)
            value.is_literal = False
            self._storage.allocate([value], here)

    def _end_trip(
        self,
        loop: Instruction,
        body: Program,
        inputs: Iterable[Value],
        stacks: Sequence[Block] = (),
    ) -> None:
        """Hand over what a body has made. Its `inputs` stay alive for the trips that follow."""
        storage = self._storage
        made = storage.find(value for value in body.outputs if value.producer is not None)
        for block in made:
            if block.is_on_host and block not in stacks and any(s.is_on_host for s in stacks):
                block.nbytes = 0  # An offloaded array goes straight to its place in a stack.
        self._hand_over(loop.position, made, stacks)
        storage.use(storage.find([*body.outputs, *inputs]))

    def _return(self, instruction: Instruction, body: Program, count: int) -> None:
        """Let the first `count` results be the body's own outputs, and allocate what is missing."""
        self._storage.alias(instruction.results[:count], body.outputs)
        made = [value for value in instruction.results if value not in self._storage.blocks]
        self._storage.allocate(made, instruction.position)

    def _map(self, instruction: Instruction) -> None:
        """Under `shard_map` and `pmap`, one device holds its shard of each operand."""
        (body,) = instruction.programs
        self._storage.alias(body.inputs, instruction.operands)
        for value in body.inputs:
            for block in self._storage.find([value]):
                block.nbytes = min(block.nbytes, value.layout.nbytes)
        self._play(body, is_own_graph=False)
        self._return(instruction, body, len(body.outputs))

    def _branches(self, instruction: Instruction) -> None:
        here, storage = instruction.position, self._storage
        for body in instruction.programs:
            storage.alias(body.inputs, (value.origin for value in body.inputs))
            storage.allocate([value for value in body.inputs if value.origin is None], here)
            self._play(body)
            self._end_trip(instruction, body, ())
        storage.use(storage.find(instruction.operands))
        for index, result in enumerate(instruction.results):
            outputs = [body.outputs[index : index + 1] for body in instruction.programs]
            origins = {output[0].origin if output else None for output in outputs}
            if len(origins) == 1:  # Every branch passes the same operand on.
                storage.alias([result], origins)
        self._return(instruction, instruction.programs[-1], 0)


def _is_redone(operation: Operation, blocks: int, calls: int) -> bool:
    """XLA repeats cheap work in each reader, unless the reader then needs many more arrays."""
    return blocks <= 3 and bool(operation.details.get("is_cheap"))


def _maker_of(value: Value) -> Instruction | None:
    """Return the innermost instruction that computes a value."""
    maker = value.producer
    if maker is None or not maker.has_control_flow:
        return maker
    index = maker.results.index(value)
    outputs = maker.programs[-1].outputs[index : index + 1]
    return next(filter(None, map(_maker_of, outputs)), maker)

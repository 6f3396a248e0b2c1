"""Deciding what each instruction of a program is charged: which operations, how often, to whom."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_flops.engines.jax import rules
from pytest_flops.engines.jax.analysis import operations
from pytest_flops.engines.jax.analysis.program import Instruction, Program
from pytest_flops.engines.jax.analysis.scopes import CARRIER, Declaration, Purpose
from pytest_flops.engines.jax.arrays import is_inexact
from pytest_flops.engines.jax.rules.labels import label_of
from pytest_flops.model.operation import FREE, Operation, Phase, Work
from pytest_flops.model.spec import Spec
from pytest_flops.model.tree import Tree, Uncounted


class Charge(NamedTuple):
    """The calls of one operation at one place in a program."""

    instruction: Instruction | None  # This is None for a call outside the program that is played.
    operation: Operation
    paths: tuple[str, ...]  # These modules share the operation.
    phase: Phase
    repeats: int = 1  # One device makes this many calls.

    @classmethod
    def at(cls, instruction: Instruction, operation: Operation, repeats: int = 1) -> Charge:
        here = instruction.position
        return cls(instruction, operation, here.paths, here.phase, repeats)


def repeated(charges: Iterable[Charge], times: int) -> list[Charge]:
    return [charge._replace(repeats=charge.repeats * times) for charge in charges if times]


class Walker:
    """Finds a program's charges, and tells the tree what it cannot count."""

    def __init__(self, tree: Tree, records: operations.Operations) -> None:
        self._tree = tree
        self._records = records

    def charges(self, program: Program) -> list[Charge]:
        found: list[Charge] = []
        self._tree.steps += len(program.instructions)
        for index, instruction in enumerate(program.instructions):
            here, bodies = instruction.position, instruction.bodies
            if here.purpose is not Purpose.MODEL:
                continue
            if here.declaration is not None:
                found += self._of_declared(program.instructions, index, here.declaration)
                continue
            if not instruction.has_control_flow:
                for operation in self._records.of(instruction):
                    found.append(Charge(instruction, operation, here.paths, here.phase))
            if bodies is not None:
                found += self._of_bodies(instruction, bodies)
            elif instruction.work is None and (gap := rules.gap_of(instruction.eqn, here.paths[0])):
                self._tree.cannot_count(gap)
        return found

    def _of_declared(
        self, instructions: Sequence[Instruction], index: int, call: Declaration
    ) -> Iterator[Charge]:
        """Of all the equations that stand in for a declared call, the carrier is charged for it."""
        instruction = instructions[index]
        eqn, here = instruction.eqn, instruction.position
        if eqn.primitive.name != "cumsum" or not label_of(eqn, CARRIER):
            return
        is_backward, mapped = eqn.params["reverse"], instruction.results[0].layout.spec.size
        cost = call.cost.backward if is_backward else call.cost
        if cost is None:
            gap = call.rule.missing_backward(here.paths[0])
            yield Charge.at(instruction, self._uncounted(gap, call.operands), mapped)
            return
        if is_backward and call.cost.saves is None:
            self._tree.remark(call.rule.assumed_saves())
        gradients = _gradient_bytes(call, instructions[index:], mapped) if is_backward else None
        yield Charge.at(
            instruction, self._records.declared(call, cost.work, here.shards, gradients), mapped
        )

    def _uncounted(self, gap: Uncounted, operands: Iterable[Spec]) -> Operation:
        self._tree.cannot_count(gap)
        return operations.uncounted(gap.op, tuple(operands))

    def _of_bodies(self, instruction: Instruction, bodies: rules.Bodies) -> list[Charge]:
        runs = list(map(self.charges, instruction.programs))
        if bodies.are_alternatives:
            found = _dearest(runs)
        else:
            pairs = zip(runs, bodies.runs, strict=True)
            found = [
                one for run, (_, times) in pairs for one in repeated(run, times // bodies.shards)
            ]
        if bodies.is_kernel:  # A kernel's pieces have no place of their own in the trace.
            found = [charge._replace(instruction=instruction) for charge in found]
        # A loop of integer work alone costs nothing, however long it is.
        if bodies.is_guess and any(_matters(charge.operation) for charge in found):
            gap = rules.unknown_length(instruction.eqn, instruction.position.paths[0])
            operands = (value.layout.spec for value in instruction.operands)
            found.append(Charge.at(instruction, self._uncounted(gap, operands)))
        return found


def _gradient_bytes(call: Declaration, following: Iterable[Instruction], mapped: int) -> int:
    """After its carrier, a stand-in broadcasts one gradient for each operand that needs one."""
    own = itertools.takewhile(lambda one: one.position.declaration is call, following)
    broadcasts = (one for one in own if one.eqn.primitive.name == "broadcast_in_dim")
    sizes = Counter(one.results[0].layout.spec.size // mapped for one in broadcasts)
    total = 0
    for spec in filter(is_inexact, call.operands):
        total += spec.nbytes * (sizes[spec.size] > 0)
        sizes[spec.size] -= 1
    return total


def _matters(operation: Operation) -> bool:
    is_event = operation.is_host_sync or operation.collective is not None
    return is_event or operation.is_uncounted or operation.work != FREE


def _dearest(branches: Sequence[list[Charge]]) -> list[Charge]:
    """Return the charges of the branch with the most work.

    Callbacks and uncounted calls do no work that can be compared, so each of the two kinds is
    taken from the branch that has the most of it.
    """

    def cost(charges: list[Charge]) -> tuple[int, ...]:
        figures = (
            (sum(op.work) * n, (op.collective is not None) * n, op.moved_bytes * n)
            for _, op, _, _, n in charges
        )
        return tuple(map(sum, zip(*figures, strict=True)))

    def kind(charge: Charge) -> str:
        operation = charge.operation
        return "sync" if operation.is_host_sync else "gap" if operation.is_uncounted else "work"

    found = [charge for charge in max(branches, key=cost) if kind(charge) == "work"]
    for wanted in ("sync", "gap"):
        calls = ([charge for charge in branch if kind(charge) == wanted] for branch in branches)
        found += max(calls, key=lambda charges: sum(charge.repeats for charge in charges))
    return found


# A call of the differentiated program is first paired with an equal call of the plain one. Looser
# keys follow, since a custom derivative may spell its forward pass differently, or elsewhere.
_PAIRING_KEYS: tuple[Callable[[Charge], Hashable], ...] = (
    lambda charge: (charge.operation, charge.paths),
    lambda charge: (_kind_of(charge.operation), charge.operation.work, charge.paths),
    lambda charge: (_kind_of(charge.operation), charge.paths),
    lambda charge: _kind_of(charge.operation),
)


def _kind_of(operation: Operation) -> Hashable:
    return operation.name, operation.product_dtype, operation.collective


def of_both_passes(
    both: Sequence[Charge], differentiated: Sequence[Charge], forward: Sequence[Charge]
) -> list[Charge]:
    """Charge a differentiated program so that its forward pass costs what the plain call does.

    `forward` is the plain call, and `differentiated` is the part of it that a gradient flows
    through. The first half of `both` does that part again. It also does some work only for the
    gradient, such as a cosine beside a sine, and that work is charged to the backward pass.
    """
    found = [charge for charge in both if charge.phase is not Phase.FORWARD]
    unpaired = [charge for charge in both if charge.phase is Phase.FORWARD]
    owed: Counter[tuple[Operation, tuple[str, ...]]] = Counter()
    for charge in forward:
        owed[charge.operation, charge.paths] += charge.repeats
    plain = list(differentiated)
    for key_of in _PAIRING_KEYS:
        pairs, unpaired, plain = _paired(unpaired, plain, key_of)
        for charge, twin, repeats in pairs:
            if paid := min(repeats, owed[twin.operation, twin.paths]):
                owed[twin.operation, twin.paths] -= paid
                found.append(
                    Charge(charge.instruction, twin.operation, twin.paths, twin.phase, paid)
                )
            if twin.operation is not charge.operation and (more := _surplus(charge, twin)):
                found.append(charge._replace(operation=more, phase=Phase.BACKWARD, repeats=repeats))
    found += (charge._replace(phase=Phase.BACKWARD) for charge in unpaired)
    return found + [Charge(None, *key, Phase.FORWARD, n) for key, n in owed.items() if n]


def _paired(
    charges: Sequence[Charge], others: Sequence[Charge], key_of: Callable[[Charge], Hashable]
) -> tuple[list[tuple[Charge, Charge, int]], list[Charge], list[Charge]]:
    """Return the pairs with their numbers of calls, and then what is left on either side."""
    waiting: dict[Hashable, list[Charge]] = defaultdict(list)
    for other in reversed(others):
        waiting[key_of(other)].append(other)
    pairs, unpaired = [], []
    for charge in charges:
        left, twins = charge.repeats, waiting[key_of(charge)]
        while left and twins:
            twin = twins.pop()
            pairs.append((charge, twin, repeats := min(left, twin.repeats)))
            left -= repeats
            if twin.repeats > repeats:
                twins.append(twin._replace(repeats=twin.repeats - repeats))
        if left:
            unpaired.append(charge._replace(repeats=left))
    return pairs, unpaired, [twin for twins in waiting.values() for twin in reversed(twins)]


def _surplus(charge: Charge, twin: Charge) -> Operation | None:
    """Return what a call does beyond its plain twin, as when a kernel also writes residuals."""

    def beyond(work: Work, other: Work) -> Work:
        return Work(max(work.matmul - other.matmul, 0), max(work.other - other.other, 0))

    new, old = charge.operation, twin.operation
    work, moved = beyond(new.work, old.work), max(new.moved_bytes - old.moved_bytes, 0)
    share = beyond(new.device_work or new.work, old.device_work or old.work)
    if not (any(work) or any(share) or moved):
        return None
    return Operation(
        new.name, new.operands, new.results, work, share, new.product_dtype, moved, launches=0
    )

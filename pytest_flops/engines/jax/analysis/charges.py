"""Adding up the operations of a program, by owner and pass."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from pytest_flops.engines.jax import rules
from pytest_flops.engines.jax.analysis.layouts import layout_of
from pytest_flops.engines.jax.analysis.operations import Operations
from pytest_flops.engines.jax.analysis.program import Instruction, Program
from pytest_flops.engines.jax.analysis.scopes import CARRIER, Declaration, Purpose
from pytest_flops.engines.jax.rules.labels import label_of
from pytest_flops.meters.stream import Stream
from pytest_flops.model.operation import FREE, Collective, Operation, Phase, Work
from pytest_flops.model.tree import Tree


class Charge(NamedTuple):
    """An operation, with the modules that share it and its pass."""

    operation: Operation
    paths: tuple[str, ...]
    phase: Phase


Charges = Counter[Charge]  # with the repeats on one device


class Walker:
    """Finds a program's charges, and tells the tree what it cannot count."""

    def __init__(self, tree: Tree, operations: Operations) -> None:
        self._tree = tree
        self._operations = operations

    def charges(self, program: Program) -> Charges:
        found: Charges = Counter()
        self._tree.steps += len(program.instructions)
        for instruction in program.instructions:
            here, bodies = instruction.position, instruction.bodies
            if here.purpose is not Purpose.MODEL:
                continue
            if here.declaration is not None:
                self._add_declared(found, instruction, here.declaration)
                continue
            if bodies is None or bodies.is_kernel:
                for operation in self._operations.of(instruction):
                    found[Charge(operation, here.paths, here.phase)] += 1
            if bodies is not None:
                found.update(self._of_bodies(instruction, bodies))
            elif instruction.work is None and (gap := rules.gap_of(instruction.eqn, here.paths[0])):
                self._tree.cannot_count(gap)
        return found

    def _add_declared(self, found: Charges, instruction: Instruction, call: Declaration) -> None:
        eqn, here = instruction.eqn, instruction.position
        if eqn.primitive.name != "cumsum" or not label_of(eqn, CARRIER):
            return
        is_backward = eqn.params["reverse"]
        cost = call.cost.backward if is_backward else call.cost
        if cost is None:
            self._tree.cannot_count(call.rule.missing_backward(here.paths[0]))
            return
        if is_backward and call.cost.saves is None:
            self._tree.remark(call.rule.assumed_saves())
        operation = self._operations.declared(call, cost.work, is_backward, here.shards)
        mapped = layout_of(eqn.outvars[0].aval).spec.size
        found[Charge(operation, here.paths, here.phase)] += mapped

    def _of_bodies(self, instruction: Instruction, bodies: rules.Bodies) -> Charges:
        gaps = len(self._tree.uncounted)
        runs = list(map(self.charges, instruction.programs))
        found: Charges = Counter()
        if bodies.are_alternatives:
            return _dearest(runs)
        for charges, (_, times) in zip(runs, bodies.runs, strict=True):
            for charge, repeats in charges.items() if times else ():
                found[charge] += repeats * times // bodies.shards
        # A loop of integer work alone costs nothing, however long it is.
        if bodies.is_guess and (
            any(_matters(charge.operation) for charge in found) or len(self._tree.uncounted) > gaps
        ):
            path = instruction.position.paths[0]
            self._tree.cannot_count(rules.unknown_length(instruction.eqn, path))
        return found


def _matters(operation: Operation) -> bool:
    return operation.work != FREE or operation.is_host_sync or operation.collective is not None


def _dearest(branches: list[Charges]) -> Charges:
    """The branch with the most work. Callbacks are those of the branch that has the most."""

    def cost(charges: Charges) -> tuple[int, ...]:
        figures = (
            (sum(op.work) * n, (op.collective is not None) * n, op.moved_bytes * n)
            for (op, _, _), n in charges.items()
        )
        return tuple(map(sum, zip(*figures, strict=True)))

    def callbacks(charges: Charges) -> Charges:
        return Counter({key: n for key, n in charges.items() if key.operation.is_host_sync})

    dearest = max(branches, key=cost)
    return dearest - callbacks(dearest) + max(map(callbacks, branches), key=Counter.total)


def backward_of(both: Charges, plain: Charges) -> Charges:
    """The backward pass's charges, given those of both passes and of the forward pass alone.

    They include what the forward pass does only for its gradient, such as a cosine beside a sine.
    """
    backward = Counter({key: n for key, n in both.items() if key.phase is not Phase.FORWARD})
    linearised, before = _amounts(both - backward), _amounts(plain)
    # Capped for each primitive, since a custom rule may spell the same work in another module.
    room: dict[str, list[int]] = defaultdict(lambda: [0] * _AMOUNTS)
    for sign, amounts in ((1, linearised), (-1, before)):
        for key, parts in amounts.items():
            room[key.name] = [a + sign * b for a, b in zip(room[key.name], parts, strict=True)]
    for key, parts in linearised.items():
        limits = zip(parts, before.get(key, [0] * _AMOUNTS), room[key.name], strict=True)
        extra = [max(min(now - earlier, left), 0) for now, earlier, left in limits]
        room[key.name] = [left - part for left, part in zip(room[key.name], extra, strict=True)]
        *sums, moved, events = extra
        if any(sums) or moved:
            work, share = Work(*sums[:2]), Work(*sums[2:])
            operation = Operation(key.name, (), (), work, share, key.dtype, moved)
            backward[Charge(operation, key.paths, Phase.BACKWARD)] += 1
        if events:
            event = Operation(key.name, is_host_sync=key.is_host_sync, collective=key.collective)
            backward[Charge(event, key.paths, Phase.BACKWARD)] += events
    return backward


class _Kind(NamedTuple):
    """What the operations have in common whose amounts can be added up and subtracted."""

    paths: tuple[str, ...]
    name: str
    dtype: str
    is_host_sync: bool
    collective: Collective | None


_AMOUNTS = 6


def _amounts(charges: Charges) -> dict[_Kind, list[int]]:
    totals: dict[_Kind, list[int]] = defaultdict(lambda: [0] * _AMOUNTS)
    for (op, paths, _), repeats in charges.items():
        is_event = op.is_host_sync or op.collective is not None
        parts = *op.work, *(op.device_work or op.work), op.moved_bytes, is_event
        key = _Kind(paths, op.name, op.product_dtype, op.is_host_sync, op.collective)
        totals[key] = [a + b * repeats for a, b in zip(totals[key], parts, strict=True)]
    return totals


def emit(charges: Charges, stream: Stream) -> None:
    for (operation, paths, phase), repeats in charges.items():
        stream.emit_shared(operation, list(map(stream.tree.node, paths)), phase, repeats)

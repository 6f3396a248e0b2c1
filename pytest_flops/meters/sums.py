"""The pass for the figures that add up over a module's operations."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from weakref import WeakKeyDictionary

from pytest_flops.model.operation import Operation, Phase, Work
from pytest_flops.model.quantities import flops_name
from pytest_flops.model.trace import OpCall, Trace
from pytest_flops.model.tree import Node

_Readings = Iterator[tuple[str, int]]

_FIGURES_OF_PHASE = {
    Phase.FORWARD: ("forward", "total"),
    Phase.BACKWARD: ("backward", "total"),
    Phase.RECOMPUTE: ("backward", "recompute", "total"),
}
# PyTorch's counts share their operations, so each is read only once for as long as it lives.
_known_readings: WeakKeyDictionary[Operation, dict[tuple[Phase, bool], list[tuple[str, int]]]]
_known_readings = WeakKeyDictionary()


def add_sums(trace: Trace) -> None:
    """Give each module the records of its own operations, and their figures."""
    for event in trace.events:
        if type(event) is OpCall and event.repeats:
            if event.sharers:
                _record_shared(event, (event.owner, *event.sharers))
            else:
                key, records = (event.operation, event.phase), event.owner.records
                records[key] = records.get(key, 0) + event.repeats
    has_device = trace.tree.device is not None

    def read(operation: Operation, phase: Phase) -> list[tuple[str, int]]:
        known = _known_readings.setdefault(operation, {})
        if (phase, has_device) not in known:
            known[phase, has_device] = readings(operation, phase, has_device)
        return known[phase, has_device]

    @functools.cache  # Equal layers have equal records, which are then read only once.
    def figures_of(*records: tuple[tuple[Operation, Phase], int]) -> dict[str, int]:
        figures: dict[str, int] = {}
        for (operation, phase), repeats in records:
            add_figures(figures, read(operation, phase), repeats)
        return figures

    for node in trace.tree.nodes.values():
        node.own = figures_of(*node.records.items()) | node.own


def add_figures(
    figures: dict[str, int], amounts: Iterable[tuple[str, int]], repeats: int = 1
) -> None:
    for name, amount in amounts:
        figures[name] = figures.get(name, 0) + amount * repeats


def _record(owner: Node, operation: Operation, phase: Phase, repeats: int) -> None:
    key = operation, phase
    owner.records[key] = owner.records.get(key, 0) + repeats


def _record_shared(call: OpCall, owners: Sequence[Node]) -> None:
    """Divide a call evenly among the modules that were stacked into it."""
    operation, phase, repeats = call.operation, call.phase, call.repeats
    if repeats % len(owners) == 0:
        for owner in owners:
            _record(owner, operation, phase, repeats // len(owners))
        return
    # What cannot be divided, such as a collective or a launch, goes to the first module.
    rest = dataclasses.replace(operation, work=Work(), device_work=None, moved_bytes=0)
    _record(owners[0], rest, phase, repeats)
    for index, owner in enumerate(owners):
        _record(owner, _share(operation, repeats, index, len(owners)), phase, 1)


def _share(operation: Operation, repeats: int, index: int, owners: int) -> Operation:
    def part(amount: int) -> int:
        each, left = divmod(amount * repeats, owners)
        return each + (index < left)

    return Operation(
        operation.name,
        operation.operands,
        operation.results,
        work=Work(*map(part, operation.work)),
        device_work=operation.device_work and Work(*map(part, operation.device_work)),
        product_dtype=operation.product_dtype,
        moved_bytes=part(operation.moved_bytes),
        kernel=operation.kernel,
        launches=0,
    )


def _flops(operation: Operation, phase: Phase) -> _Readings:
    share = operation.work if operation.device_work is None else operation.device_work
    for per_device, work in ((False, operation.work), (True, share)):
        for which in _FIGURES_OF_PHASE[phase] if any(work) else ():
            yield flops_name(which, False, per_device), sum(work)
            yield flops_name(which, True, per_device), work.matmul
    yield "matmul_by_dtype", operation.work.matmul
    yield f"matmul_by_dtype.{operation.product_dtype}", operation.work.matmul


def _traffic(operation: Operation, phase: Phase) -> _Readings:
    yield "moved_bytes", operation.moved_bytes
    yield "host_syncs", int(operation.is_host_sync)


def _communication(operation: Operation, phase: Phase) -> _Readings:
    collective = operation.collective
    if collective is not None and collective.group_size > 1:
        # An all-reduce is a reduce-scatter followed by an all-gather.
        rounds = 2 if collective.kind == "all_reduce" else 1
        yield "collective_bytes", rounds * max(collective.operand_bytes, collective.result_bytes)
        yield from _with_part("collectives", collective.kind, 1)


def _uncounted(operation: Operation, phase: Phase) -> _Readings:
    if operation.is_uncounted:
        nbytes = sum(spec.nbytes for spec in operation.operands)
        yield from _with_part("uncounted_calls", operation.name, 1)
        yield from _with_part("uncounted_bytes", operation.name, nbytes)


def _kernels(operation: Operation, phase: Phase) -> _Readings:
    yield "launches", operation.launches
    # A gradient or a recomputation takes the kernel of its forward call, and is no further call.
    if phase is Phase.FORWARD:
        yield "graph_breaks", int(operation.is_graph_break)
        yield "compiled_graphs", int(operation.is_graph_entry)
        if operation.attention is not None:
            yield from _with_part("attention_kernels", operation.attention.name, 1)


def _with_part(quantity: str, part: str, amount: int) -> _Readings:
    yield quantity, amount
    yield f"{quantity}.{part}", amount


def readings(operation: Operation, phase: Phase, has_device: bool = True) -> list[tuple[str, int]]:
    """Return what one call of an operation adds to its owner's figures."""
    meters: list[Callable[[Operation, Phase], _Readings]]
    meters = [_flops, _traffic, _communication, _uncounted, *([_kernels] if has_device else [])]
    return [reading for meter in meters for reading in meter(operation, phase) if reading[1]]

"""The meters whose figures add up. Each reads one operation and gives figures by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from pytest_flops.model.operation import Operation, Phase, Work
from pytest_flops.model.quantities import flops_name

Readings = Iterator[tuple[str, int]]

_FIGURES_OF_PHASE = {
    Phase.FORWARD: ("forward", "total"),
    Phase.BACKWARD: ("backward", "total"),
    Phase.RECOMPUTE: ("backward", "recompute", "total"),
}


def _by_pass(work: Work, phase: Phase, per_device: bool) -> Readings:
    for which in _FIGURES_OF_PHASE[phase] if any(work) else ():
        yield flops_name(which, False, per_device), sum(work)
        yield flops_name(which, True, per_device), work.matmul


def flops(operation: Operation, phase: Phase) -> Readings:
    return _by_pass(operation.work, phase, per_device=False)


def flops_per_device(operation: Operation, phase: Phase) -> Readings:
    share = operation.work if operation.device_work is None else operation.device_work
    return _by_pass(share, phase, per_device=True)


def precision(operation: Operation, phase: Phase) -> Readings:
    yield "matmul_by_dtype", operation.work.matmul
    yield f"matmul_by_dtype.{operation.product_dtype}", operation.work.matmul


def traffic(operation: Operation, phase: Phase) -> Readings:
    yield "moved_bytes", operation.moved_bytes


def host_syncs(operation: Operation, phase: Phase) -> Readings:
    yield "host_syncs", int(operation.is_host_sync)


def communication(operation: Operation, phase: Phase) -> Readings:
    collective = operation.collective
    if collective is not None and collective.group_size > 1:
        # An all-reduce is a reduce-scatter followed by an all-gather.
        rounds = 2 if collective.kind == "all_reduce" else 1
        yield "collective_bytes", rounds * max(collective.operand_bytes, collective.result_bytes)
        yield "collectives", 1
        yield f"collectives.{collective.kind}", 1


METERS: tuple[Callable[[Operation, Phase], Readings], ...] = (
    flops,
    flops_per_device,
    precision,
    traffic,
    host_syncs,
    communication,
)


def readings(operation: Operation, phase: Phase) -> list[tuple[str, int]]:
    """What one call of an operation adds to its owner's figures."""
    return [reading for meter in METERS for reading in meter(operation, phase) if reading[1]]

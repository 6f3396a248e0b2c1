"""Writing operations to the stream, under their owner."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.meters.stream import Stream
from pytest_flops.model.operation import Operation, Phase
from pytest_flops.model.tree import Node

_HOST_SYNC = Operation("host_sync", is_host_sync=True)


class Record(NamedTuple):
    """One call of an operation."""

    operation: Operation
    owner: Node
    phase: Phase


class Recorder:
    """Leaves out what is muted, and can hold records back until it is known that they count."""

    def __init__(self, stream: Stream) -> None:
        self.tree = stream.tree
        self._stream = stream
        self.write = stream.emit

    def record(self, operation: Operation, frame: Frame) -> None:
        self.tree.steps += 1
        if not frame.muted:
            self.write(operation, frame.node, frame.phase)
        elif frame.region is not None and frame.region.has_run is False and operation.work.matmul:
            frame.region.has_run = True

    def record_host_sync(self, frame: Frame) -> None:
        self.record(_HOST_SYNC, frame)

    @contextlib.contextmanager
    def holding(self) -> Iterator[list[Record]]:
        """Collect the block's records, which count only if they are given to `release`."""
        held: list[Record] = []

        def hold(operation: Operation, owner: Node, phase: Phase, repeats: int = 1) -> None:
            held.extend([Record(operation, owner, phase)] * repeats)

        before, self.write = self.write, hold
        try:
            yield held
        finally:
            self.write = before

    def release(self, records: Iterable[Record]) -> None:
        for record in records:
            self.write(*record)


def total_flops(records: Iterable[Record]) -> int:
    return sum(sum(record.operation.work) for record in records)

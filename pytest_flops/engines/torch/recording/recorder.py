"""Writing calls to the trace, with their owner and the blocks that they read and write."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from pytest_flops.engines.torch import callers, compat
from pytest_flops.engines.torch.memory.allocations import Storage
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.model.operation import Kernel, Operation, Phase
from pytest_flops.model.trace import BackwardEnd, BackwardStart, Block, Event, OpCall, Trace
from pytest_flops.model.tree import Node

# A call of this operation shows only dataflow. It stands for work that is charged in another way.
DATAFLOW = Operation("dataflow", launches=0)
# An adjustment is given a call with what it reads and writes, and returns the operation to record.
Adjustment = Callable[[Operation, Frame, Sequence[Storage], Sequence[Storage]], Operation]


class Recorder:
    """Writes the calls of one count. A muted call is written too, but with no repeats."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.tree = trace, trace.tree
        self.lane = 0  # The calls from now on run in this lane.
        self.graph: object = None  # The calls from now on belong to this compiled graph.
        self.met_compiled_code = False  # An eager pass has run code under `torch.compile`.
        self.is_in_backward = False
        self.left_out: list[Block] = []  # These are no activations, such as a loss's memory.
        self.adjustments: list[Adjustment] = []
        self._events = trace.events

    def record(
        self,
        operation: Operation,
        frame: Frame,
        reads: Sequence[Storage] = (),
        writes: Sequence[Storage] = (),
    ) -> None:
        self.tree.steps += 1
        for adjust in self.adjustments:
            operation = adjust(operation, frame, reads, writes)
        if not frame.muted:
            self.write(operation, frame.node, frame.phase, reads, writes)
            return
        if frame.region is not None and frame.region.has_run is False and operation.work.matmul:
            frame.region.has_run = True
        # Adding a gradient to `.grad` reads it, and that does not make it an activation.
        if (reads or writes) and not (frame.hidden or frame.aside or compat.is_accumulating()):
            self.write(operation, frame.node, frame.phase, reads, writes, repeats=0)

    def write(
        self,
        operation: Operation,
        owner: Node,
        phase: Phase,
        reads: Iterable[Storage] = (),
        writes: Iterable[Storage] = (),
        repeats: int = 1,
    ) -> None:
        """Write a call whether or not the running frame is muted."""
        blocks = _blocks(reads), _blocks(writes)
        fields = operation, owner, phase, repeats, *blocks, self.lane, self.graph, ()
        self._events.append(tuple.__new__(OpCall, fields))  # `OpCall(...)` takes twice as long.

    def record_host_sync(self, frame: Frame, reads: Sequence[Storage] = ()) -> None:
        self.record(_host_sync(callers.model_line()), frame, reads)

    def start_backward(self, seeds: Iterable[Storage]) -> None:
        self.is_in_backward = True
        self._events.append(BackwardStart((*_blocks(seeds), *self.left_out)))

    def end_backward(self) -> None:
        self.is_in_backward = False
        self._events.append(BackwardEnd())

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[Span]:
        """Yield the stretch of the trace that the block writes, whose charges can be taken back."""
        span = Span(self._events)
        try:
            yield span
        finally:
            span.stop = len(self._events)


class Span:
    """A stretch of the trace."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self.start = self.stop = len(events)

    def flops(self) -> int:
        calls = (one for one in self._events[self.start : self.stop] if isinstance(one, OpCall))
        return sum(sum(call.operation.work) * call.repeats for call in calls)

    def discard(self) -> None:
        """Take back the charges of its calls. Their memory and their dataflow stay."""
        for position in range(self.start, self.stop):
            if isinstance(call := self._events[position], OpCall):
                self._events[position] = call._replace(repeats=0)


def _blocks(storages: Iterable[Storage]) -> tuple[Block, ...]:
    return tuple([storage.block for storage in storages if storage.block is not None])


@functools.lru_cache(maxsize=1024)
def _host_sync(source: str) -> Operation:
    return Operation("host_sync", is_host_sync=True, kernel=Kernel.NONE, launches=0, source=source)

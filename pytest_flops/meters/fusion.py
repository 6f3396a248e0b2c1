"""The pass that joins the operations which a compiler would run as one kernel.

Inductor and XLA fuse in two steps, and so does this pass. First, a pointwise call is inlined into
the calls that read its result, so that the result is never stored. Then kernels that loop over the
same elements and share a block are merged. A fused kernel reads each outside block once and writes
only what something else needs, and a block that it does not write takes no memory.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from pytest_flops.model.operation import Kernel, Operation
from pytest_flops.model.spec import Spec
from pytest_flops.model.trace import Block, Event, Free, OpCall, Trace

# A call of one of these classes computes each element of its result apart from the others.
_ELEMENTWISE = frozenset({Kernel.POINTWISE, Kernel.COPY, Kernel.LOOK_UP})
_REDUCING = frozenset({Kernel.REDUCTION, Kernel.NORM})
_FUSABLE = _ELEMENTWISE | _REDUCING | {Kernel.SCATTER}


@dataclass(eq=False)
class CompiledGraph:
    """One run of a compiled program. It is the `graph` of its calls, and says what may be fused."""

    # This tells whether an elementwise call is redone in each of several readers. It is given the
    # call's operation, and the numbers of blocks and of calls that computing the result takes.
    is_redone: Callable[[Operation, int, int], bool]
    # A reduction of columns goes through its operand in another order than a pointwise kernel
    # does. XLA merges the two all the same, and Inductor does not.
    merges_columns: bool = False
    redoes_stored: bool = False  # A result that must be stored is still redone in fusable readers.
    is_cuda_graph: bool = False  # The host launches all the kernels with one call.


@dataclass(slots=True, eq=False)
class _Kernel:
    """Calls that run together. Positions are indices into the trace's events."""

    position: int
    root: OpCall  # The kernel takes its name and its owner from this call.
    calls: set[int]
    reads: dict[Block, dict[int, int]]  # Each block has the bytes that each call takes from it.
    writes: dict[Block, int]
    sizes: set[int]  # A pointwise call over any of these numbers of elements can join the loop.
    # A kernel that reduces has the number of elements that it reads, and the shape that is left.
    reduction: tuple[int, tuple[int, ...]] | None = None
    is_closed: bool = False  # Another kernel has read its result, so it cannot run any later.


def fuse(trace: Trace) -> Trace:
    """Return a trace in which the calls of each compiled graph are replaced by its kernels."""
    events = trace.events
    if not any(type(event) is OpCall and _is_fusable(event) for event in events):
        return trace
    fusion = _Fusion(trace)
    for position, event in enumerate(events):
        if type(event) is OpCall:
            fusion.add(position, event)
    return dataclasses.replace(trace, events=fusion.events())


class _Fusion:
    """Builds the kernels of one trace, call by call."""

    def __init__(self, trace: Trace) -> None:
        self._events = trace.events
        self._readers: dict[Block, list[int]] = defaultdict(list)
        self._writers: dict[Block, list[int]] = defaultdict(list)
        self._freed: set[Block] = set()
        for position, event in enumerate(trace.events):
            if type(event) is Free:
                self._freed.add(event.block)
            elif type(event) is OpCall and not _is_view(event):
                for block in dict.fromkeys(event.reads):
                    self._readers[block].append(position)
                for block in event.writes:
                    self._writers[block].append(position)
        self._freed -= trace.returned
        self._inlined: dict[Block, _Kernel] = {}
        self._kernels: dict[_Kernel, None] = {}
        self._writer: dict[Block, _Kernel] = {}
        self._last_reader: dict[Block, _Kernel] = {}
        self._ready: dict[Block, int] = {}  # A call outside the kernels wrote the block here.
        self._unstored: set[Block] = set()
        self._operation = functools.cache(_fused_operation)

    def add(self, position: int, call: OpCall) -> None:
        if not _is_fusable(call):
            if not _is_view(call):
                self._close_writers(call.reads)
                self._ready.update(dict.fromkeys(call.writes, position))
            return
        kernel = self._with_inlined_operands(position, call)
        if call.operation.kernel in _ELEMENTWISE and self._inline(kernel, call):
            return
        if call.operation.kernel is not Kernel.SCATTER:
            self._merge_neighbours(kernel)
        self._close_writers([block for block in kernel.reads if block not in kernel.writes])
        self._kernels[kernel] = None
        self._writer.update(dict.fromkeys(call.writes, kernel))
        self._last_reader.update(dict.fromkeys(kernel.reads, kernel))

    def _close_writers(self, blocks: tuple[Block, ...] | list[Block]) -> None:
        for block in blocks:
            if (writer := self._writer.get(block)) is not None:
                writer.is_closed = True

    def _with_inlined_operands(self, position: int, call: OpCall) -> _Kernel:
        read_bytes, write_bytes, sizes, reduction = _loop_of(call)
        writes = dict(zip(call.writes, write_bytes, strict=True))
        kernel = _Kernel(position, call, {position}, {}, writes, sizes, reduction)
        for block, nbytes in zip(call.reads, read_bytes, strict=True):
            producer = self._inlined.get(block)
            if producer is not None and _can_take_in(call, producer.root):
                _absorb(kernel, producer)
            else:
                kernel.reads.setdefault(block, {})[position] = nbytes
        return kernel

    def _inline(self, kernel: _Kernel, call: OpCall) -> bool:
        """Let the readers of a call's result compute it. Return whether nothing need store it."""
        if len(call.writes) != 1 or len(self._writers[block := call.writes[0]]) != 1:
            return False
        if block.is_given or block in call.reads:
            return False
        graph, readers = _graph_of(call), self._readers[block]
        is_inside = block in self._freed and bool(readers)
        for position in readers:
            is_inside = is_inside and _can_take_in(self._events[position], call)
        is_needed_once = is_inside and len(readers) == 1
        if is_needed_once or (
            (is_inside or graph.redoes_stored)
            and graph.is_redone(call.operation, len(kernel.reads), len(kernel.calls))
        ):
            if is_inside:
                self._inlined[block] = kernel
                self._unstored.add(block)
            else:
                self._inlined[block] = _absorb(dataclasses.replace(kernel, reads={}), kernel)
            return is_inside
        return False

    def _merge_neighbours(self, kernel: _Kernel) -> None:
        """Take in the kernels that wrote this one's operands, and then those that read them."""
        for table in (self._writer, self._last_reader):
            for block in list(kernel.reads):
                other = table.get(block)
                if other is None or other not in self._kernels or not _share_loop(other, kernel):
                    continue
                if not other.is_closed:
                    position = max(kernel.position, other.position)
                elif not kernel.is_closed and self._could_run_with(kernel, other):
                    position = other.position
                else:
                    continue
                if kernel.is_closed and position != kernel.position:
                    continue
                del self._kernels[other]
                _absorb(kernel, other)
                kernel.position, kernel.is_closed = position, kernel.is_closed or other.is_closed
                kernel.writes |= other.writes
                self._writer.update(dict.fromkeys(other.writes, kernel))
                # A reduction decides the kernel's loops, so it also decides what else may join.
                if kernel.reduction is None and other.reduction is not None:
                    kernel.reduction, kernel.root = other.reduction, other.root
                    kernel.sizes = other.sizes
                elif kernel.reduction is None:
                    kernel.sizes = kernel.sizes | other.sizes

    def _could_run_with(self, kernel: _Kernel, earlier: _Kernel) -> bool:
        """Return whether all that a kernel reads exists by the time that an earlier one runs."""
        for block in kernel.reads:
            writer = self._writer.get(block)
            if writer is not None and writer is not earlier and block not in kernel.writes:
                if writer.position > earlier.position:
                    return False
            elif self._ready.get(block, -1) > earlier.position:
                return False
        return True

    def events(self) -> list[Event]:
        """Return the fused events, with each block alive from its writer to its last reader."""
        calls = {kernel.position: self._call_of(kernel) for kernel in self._kernels}
        read_until: dict[Block, int] = {}
        made_at: dict[Block, int] = {}
        for position in sorted(calls):
            read_until.update(dict.fromkeys(calls[position].reads, position))
            for block in calls[position].writes:
                if len(self._writers[block]) == 1 and block not in calls[position].reads:
                    made_at[block] = position
        result: list[Event] = []
        postponed: dict[int, list[Event]] = defaultdict(list)
        for position, event in enumerate(self._events):
            if type(event) is Block:
                if event in self._unstored or (event in made_at and not event.is_given):
                    continue
            elif type(event) is Free:
                last = max(read_until.get(event.block, -1), made_at.get(event.block, -1))
                if event.block in self._unstored:
                    continue
                if last > position:
                    postponed[last].append(event)
                    continue
            elif type(event) is OpCall and _is_fusable(event):
                call = calls.get(position)
                if call is not event and any(event.operation.work):
                    work = self._operation(event.operation, Kernel.NONE, 0)
                    result.append(event._replace(operation=work, reads=(), writes=()))
                if call is not None:
                    result += [b for b in call.writes if b in made_at and not b.is_given]
                    result += [call, *postponed.pop(position, ())]
                continue
            result.append(event)
        return result

    def _call_of(self, kernel: _Kernel) -> OpCall:
        root = kernel.root
        if len(kernel.calls) == 1:
            return root
        moved, reads, writes = 0, [], []
        for block, takers in kernel.reads.items():
            if block not in kernel.writes or min(takers) <= self._writers[block][0]:
                moved += min(block.nbytes, sum(takers.values()))
                reads.append(block)
        for block, nbytes in kernel.writes.items():
            readers = self._readers[block]
            is_local = bool(readers) and block in self._freed and not block.is_given
            is_local = is_local and len(self._writers[block]) == 1 and block not in reads
            if is_local and all(self._is_only_in(kernel, position) for position in readers):
                self._unstored.add(block)
            else:
                moved += nbytes
                writes.append(block)
        kind = root.operation.kernel
        operation = self._operation(
            root.operation, Kernel.POINTWISE if kind in _ELEMENTWISE else kind, moved
        )
        return root._replace(operation=operation, reads=tuple(reads), writes=tuple(writes))

    def _is_only_in(self, kernel: _Kernel, position: int) -> bool:
        """Return whether this kernel runs the call at a position, and no other one redoes it."""
        call = self._events[position]
        assert type(call) is OpCall
        if position not in kernel.calls:
            return False
        inlined = [block for block in call.writes if block in self._inlined]
        return all(self._is_only_in(kernel, at) for b in inlined for at in self._readers[b])


def _graph_of(call: OpCall) -> CompiledGraph:
    assert isinstance(call.graph, CompiledGraph)
    return call.graph


def _is_fusable(call: OpCall) -> bool:
    is_compiled = type(call.graph) is CompiledGraph
    return is_compiled and call.operation.kernel in _FUSABLE and bool(call.writes)


def _is_view(call: OpCall) -> bool:
    return call.graph is not None and call.operation.kernel is Kernel.NONE and not call.writes


def _can_take_in(reader: Event, producer: OpCall) -> bool:
    assert type(reader) is OpCall
    is_same_run = reader.graph is producer.graph and reader.repeats == producer.repeats
    return is_same_run and _is_fusable(reader)


def _absorb(kernel: _Kernel, other: _Kernel) -> _Kernel:
    kernel.calls = kernel.calls | other.calls
    for block, takers in other.reads.items():
        kernel.reads.setdefault(block, {}).update(takers)
    return kernel


def _share_loop(first: _Kernel, second: _Kernel) -> bool:
    if not _can_take_in(first.root, second.root) or first.root.operation.kernel is Kernel.SCATTER:
        return False
    if first.reduction is not None and second.reduction is not None:
        return first.reduction == second.reduction
    if second.reduction is not None:
        size, kept = second.reduction
        is_in_order = size in second.sizes or not kept
        return size in first.sizes and (is_in_order or _graph_of(second.root).merges_columns)
    return not first.sizes.isdisjoint(second.sizes)


def _loop_of(
    call: OpCall,
) -> tuple[list[int], list[int], set[int], tuple[int, tuple[int, ...]] | None]:
    """Return the bytes that a call takes from and puts in each block, and what it loops over."""
    operation = call.operation
    results, moved = operation.results, operation.moved_bytes
    written = _bytes_in(call.writes, results, moved)
    given = operation.details.get("read_bytes")
    if isinstance(given, tuple) and len(given) == len(call.reads):
        read = list(given)
    else:  # A look-up touches only as much of its table as it writes.
        most = sum(written) if operation.kernel is Kernel.LOOK_UP else moved
        read = _bytes_in(call.reads, operation.operands, most)
    sizes = {result.size for result in results or operation.operands}
    if operation.kernel not in _REDUCING or not (operation.operands and results):
        return read, written, sizes, None
    source, kept = operation.operands[0], tuple(n for n in results[0].shape if n != 1)
    # Only a kernel that has reduced whole rows can go over them again, as a norm does.
    is_prefix = tuple(n for n in source.shape if n != 1)[: len(kept)] == kept
    if kept and is_prefix and not operation.details.get("reduces_outer_dim"):
        sizes.add(source.size)
    return read, written, sizes, (source.size, kept)


def _bytes_in(blocks: tuple[Block, ...], specs: tuple[Spec, ...], most: int) -> list[int]:
    """A view covers only part of its block, and a broadcast operand is larger than its block."""
    if len(blocks) != len(specs):
        return [min(block.nbytes, most) for block in blocks]
    return [min(b.nbytes, spec.nbytes, most) for b, spec in zip(blocks, specs, strict=True)]


def _fused_operation(root: Operation, kernel: Kernel, moved_bytes: int) -> Operation:
    """Return the record of a fused kernel, or with `Kernel.NONE` of a call's bare work in one."""
    if kernel is Kernel.NONE:
        return dataclasses.replace(root, kernel=kernel, launches=0, moved_bytes=0)
    name = f"fused_{root.name.lstrip('_')}"
    return Operation(name, root.operands, root.results, moved_bytes=moved_bytes, kernel=kernel)

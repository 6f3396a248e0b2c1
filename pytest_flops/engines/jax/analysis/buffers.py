"""The pass that follows XLA's assignment of buffers, which only changes the figures of memory.

XLA writes an update over the array that it updates. It also allocates a program's results before
the program starts, unless a donated argument provides the room. Until a result is written, its
buffer holds other arrays, one at a time.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_flops.model.operation import Kernel, Phase
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.trace import Block, Event, Free, OpCall, Trace

# An array that fills less than this part of a buffer saves too little to look for its place there.
_SMALLEST_PART = 16
_BEFORE_START = -1


class ProgramResult(NamedTuple):
    """A result of a compiled program, with the donated argument whose buffer it takes, if any."""

    block: Block
    donor: Block | None


def assign_buffers(
    trace: Trace, updates: Mapping[Block, Block], results: Sequence[ProgramResult]
) -> Trace:
    """Return the trace as XLA lays it out. `updates` has the array that each update changes."""
    is_compiled = trace.tree.device is not None
    if updates or is_compiled:
        events = list(_in_place(trace.events, updates, is_compiled))
        trace = dataclasses.replace(trace, events=events)
    return _with_reserved_results(trace, results) if results else trace


def _in_place(
    events: Sequence[Event], updates: Mapping[Block, Block], is_compiled: bool
) -> Iterator[Event]:
    """Free each operand that a call overwrites before the call's result is allocated."""
    allocated: list[Block] = []  # These wait for the call that writes them.
    overwritten: set[Block] = set()
    for position, event in enumerate(events):
        if type(event) is Block:
            allocated.append(event)
            continue
        if type(event) is OpCall and allocated:
            later = map(events.__getitem__, range(position + 1, len(events)))
            frees = itertools.takewhile(lambda item: type(item) is Free, later)
            dying = [free.block for free in frees if isinstance(free, Free)]
            is_elementwise = is_compiled and event.operation.kernel is Kernel.POINTWISE
            for result in event.writes:
                allowed = event.reads if is_elementwise else [updates.get(result)]
                for block in dying:
                    if block in allowed and _size_of(block) == _size_of(result):
                        dying.remove(block)
                        overwritten.add(block)
                        yield Free(block)
                        break
        yield from allocated
        allocated.clear()
        if type(event) is not Free or event.block not in overwritten:
            yield event
    yield from allocated


def _size_of(block: Block) -> tuple[int, bool]:
    return block.nbytes, block.is_on_host


class _Stay(NamedTuple):
    """The time that an array spends in a buffer, between two positions in the trace."""

    start: int
    end: int
    nbytes: int


def _with_reserved_results(trace: Trace, results: Sequence[ProgramResult]) -> Trace:
    """Add blocks for the parts of the results' buffers that hold nothing at some time."""
    events, last = trace.events, len(trace.events)
    starts = {event: at for at, event in enumerate(events) if type(event) is Block}
    ends = {event.block: at for at, event in enumerate(events) if type(event) is Free}
    buffers: list[tuple[int, list[_Stay]]] = []
    early: dict[int, Event] = {}
    for block, donor in results:
        if donor is block or block.is_on_host:
            continue
        if donor is not None:  # The result is the new state, and takes no further memory.
            block.kind = donor.kind
        # An argument that is returned as it is gets copied at the end.
        written = starts.pop(block, last)
        if donor and trace.tree.device and written < ends.get(donor, written):
            # XLA runs the other readers of the old value first, so both are never alive at once.
            early[written] = events[ends[donor]]
        vacated = _BEFORE_START if donor is None else min(ends.get(donor, last), written)
        stays = [_Stay(_BEFORE_START, vacated, block.nbytes), _Stay(written, last, block.nbytes)]
        buffers.append((block.nbytes, stays))
    guests = (
        _Stay(at, ends[block], block.nbytes)
        for block, at in starts.items()
        if block in ends and not block.is_on_host
    )
    _fill(sorted(buffers, key=lambda buffer: buffer[0]), list(guests))

    before: dict[int, list[Event]] = defaultdict(list)
    after: dict[int, list[Event]] = defaultdict(list)

    def reserve(nbytes: int, opened: list[Event], closed: list[Event]) -> None:
        if nbytes:
            opened.append(
                block := Block(nbytes, MemoryKind.OUTPUTS, trace.tree.root, Phase.FORWARD)
            )
            closed.insert(0, Free(block))

    for size, stays in buffers:
        for stay, following in itertools.pairwise(stays):
            reserve(size - stay.nbytes, before[stay.start], after[stay.end])
            if stay.end < following.start:
                reserve(size, after[stay.end], before[following.start])
    for at, free in early.items():
        before[at].append(free)
    laid_out, moved = after[_BEFORE_START], set(map(id, early.values()))
    for at, event in enumerate(events):
        laid_out += *before.get(at, ()), *[event] * (id(event) not in moved), *after.get(at, ())
    return dataclasses.replace(trace, events=laid_out)


def _fill(buffers: Sequence[tuple[int, list[_Stay]]], guests: Sequence[_Stay]) -> None:
    """Like XLA, put the largest arrays first, each into the smallest buffer that is free for it."""
    sizes = [size for size, _ in buffers]
    for guest in sorted(guests, key=lambda guest: -guest.nbytes):
        smallest = bisect.bisect_left(sizes, guest.nbytes)
        for _, stays in buffers[smallest : bisect.bisect(sizes, guest.nbytes * _SMALLEST_PART)]:
            if stays[0].end < guest.start and guest.end < stays[-1].start:
                index = bisect.bisect(stays, guest)
                if stays[index - 1].end < guest.start and guest.end < stays[index].start:
                    stays.insert(index, guest)
                    break

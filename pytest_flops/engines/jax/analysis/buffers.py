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
_FUSED = Kernel.POINTWISE, Kernel.REDUCTION, Kernel.SCATTER


def assign_buffers(
    trace: Trace, updates: Mapping[Block, Block], results: Mapping[Block, Block | None]
) -> Trace:
    """Return the trace as XLA lays it out.

    `updates` has the array that each update changes. `results` are those of a compiled program,
    each with the donated argument whose buffer it takes, if there is one.
    """
    if updates or trace.tree.device:
        trace = dataclasses.replace(trace, events=list(_in_place(trace, updates, results)))
    return _with_reserved_results(trace, results) if results else trace


def _in_place(
    trace: Trace, updates: Mapping[Block, Block], donors: Mapping[Block, Block | None]
) -> Iterator[Event]:
    """Free each array that a call overwrites just before the call's result is allocated."""
    # Each block that is still to be freed has the last call before that.
    runs_until: dict[Block, Event] = {}
    writers: dict[Block, OpCall] = {}
    call = None
    for event in trace.events:
        if type(event) is OpCall:
            call = event
            writers |= {block: call for block in call.writes if block not in writers}
        elif type(event) is Free:
            runs_until[event.block] = call or event
    for event in trace.events:
        if type(event) is Block and (call := writers.get(event)):
            kernel = call.operation.kernel if trace.tree.device else None
            operands = call.reads if kernel is Kernel.POINTWISE else [updates.get(event)]
            free = [block for block in operands if block and runs_until.get(block) is call]
            # XLA runs the other readers of a donated array before the call that replaces it.
            if kernel in _FUSED and (donor := donors.get(event)):
                free.insert(0, donor)
            for block in free:
                is_alike = (block.nbytes, block.is_on_host) == (event.nbytes, event.is_on_host)
                if is_alike and block in runs_until:
                    del runs_until[block]
                    yield Free(block)
                    break
        if type(event) is not Free or runs_until.pop(event.block, None) is not None:
            yield event


class _Stay(NamedTuple):
    """The time that an array spends in a buffer, between two positions in the trace."""

    start: int
    end: int
    nbytes: int


def _with_reserved_results(trace: Trace, results: Mapping[Block, Block | None]) -> Trace:
    """Add blocks for the parts of the results' buffers that hold nothing at some time."""
    events, last = trace.events, len(trace.events)
    starts = {event: at for at, event in enumerate(events) if type(event) is Block}
    ends = {event.block: at for at, event in enumerate(events) if type(event) is Free}
    buffers: list[tuple[int, list[_Stay]]] = []
    for block, donor in results.items():
        if donor is block or block.is_on_host:
            continue
        if donor is not None:  # The result is the new state, and takes no further memory.
            block.kind = donor.kind
        # An argument that is returned as it is gets copied at the end.
        written = starts.pop(block, last)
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
            block = Block(nbytes, MemoryKind.OUTPUTS, trace.tree.root, Phase.FORWARD)
            opened.append(block)
            closed.insert(0, Free(block))

    for size, stays in buffers:
        for stay, following in itertools.pairwise(stays):
            reserve(size - stay.nbytes, before[stay.start], after[stay.end])
            if stay.end < following.start:
                reserve(size, after[stay.end], before[following.start])
    laid_out = after[_BEFORE_START]
    for at, event in enumerate(events):
        laid_out += *before.get(at, ()), event, *after.get(at, ())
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

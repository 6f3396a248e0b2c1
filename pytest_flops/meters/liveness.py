"""The pass that follows which blocks are alive, and finds the peak and what the step leaves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from pytest_flops.model.operation import Phase
from pytest_flops.model.peak import MemoryKind, Moment, Peak
from pytest_flops.model.trace import Block, Free, Trace
from pytest_flops.model.tree import Node

_TIMELINE_LENGTH = 240


class MemoryUse(NamedTuple):
    """The figures of a step's memory."""

    peak: Peak  # The peak is that of the device.
    host_bytes: int  # This is the most that the host holds for the device at one time.
    # The step allocated these bytes on the device and still holds them, although they are no
    # weights, gradients, optimizer state or outputs. They are listed by who allocated them.
    retained: Counter[Node]


def follow_memory(trace: Trace, activations: Iterable[Block]) -> MemoryUse:
    # A block that the engine knew only as a temporary may have been returned, or saved.
    found = dict.fromkeys(trace.returned, MemoryKind.OUTPUTS)
    found |= dict.fromkeys(activations, MemoryKind.ACTIVATIONS)
    kinds = {block: kind for block, kind in found.items() if block.kind is MemoryKind.TEMPORARIES}

    by_kind = dict.fromkeys(map(str, MemoryKind), 0)
    for block in trace.given:
        by_kind[kinds.get(block, block.kind)] += 0 if block.is_on_host else block.nbytes
    on_device = sum(by_kind.values())
    on_host = most_on_host = sum(block.nbytes for block in trace.given if block.is_on_host)
    timeline = [Moment(on_device, "", "forward", dict(by_kind))]
    alive: set[Block] = set()

    events = trace.events
    stride = len(events) // _TIMELINE_LENGTH + 1
    for first in range(0, len(events), stride):
        most, fullest = -1, None
        for event in events[first : first + stride]:
            if type(event) is Free:
                alive.discard(block := event.block)
                change = -block.nbytes
            elif type(event) is Block and not event.is_given:
                alive.add(block := event)
                change = block.nbytes
            else:
                continue
            if block.is_on_host:
                on_host += change
                most_on_host = max(most_on_host, on_host)
                continue
            on_device += change
            by_kind[kinds.get(block, block.kind)] += change
            if block is event and on_device > most:
                most, fullest = on_device, (block, dict(by_kind))
        if fullest is not None:
            phase = "forward" if fullest[0].phase is Phase.FORWARD else "backward"
            timeline.append(Moment(most, fullest[0].owner.path, phase, fullest[1]))

    retained: Counter[Node] = Counter()
    for block in alive:
        if block.kind is MemoryKind.TEMPORARIES and not block.is_on_host:
            retained[block.owner] += block.nbytes
    peak = Peak(*max(timeline, key=lambda moment: moment.bytes), tuple(timeline))
    return MemoryUse(peak, most_on_host, retained)

"""The pass that follows which blocks are alive, and finds the peak and what the step leaves."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

from pytest_flops.model.operation import Phase
from pytest_flops.model.peak import MemoryKind, Moment, Peak
from pytest_flops.model.trace import Block, Free, Trace

_TIMELINE_LENGTH = 240
_KIND_NAMES = tuple(map(str, MemoryKind))


class MemoryUse(NamedTuple):
    """The figures of a step's memory."""

    peak: Peak  # The peak is that of the device.
    host_bytes: int  # This is the most that the host holds for the device at one time.
    # The step allocated these bytes on the device and still holds them, although they are no
    # weights, gradients, optimizer state or outputs.
    retained_bytes: int


def follow_memory(trace: Trace, activations: Container[Block]) -> MemoryUse:
    def kind_of(block: Block) -> MemoryKind:
        if block.kind is not MemoryKind.TEMPORARIES:
            return block.kind
        if block in activations:
            return MemoryKind.ACTIVATIONS
        return MemoryKind.OUTPUTS if block in trace.returned else block.kind

    # The start of the step is a moment too, so an empty block stands for it.
    start = Block(0, MemoryKind.TEMPORARIES, trace.tree.root, Phase.FORWARD)
    changes: list[Block | Free] = [start]
    for event in trace.events:
        if type(event) is Free or (type(event) is Block and not event.is_given):
            changes.append(event)
    totals = _totals(trace.given, changes, on_host=False)
    stride = -(-len(totals) // _TIMELINE_LENGTH)
    positions = list(totals)
    fullest = {
        max(positions[first : first + stride], key=totals.__getitem__)
        for first in range(0, len(positions), stride)
    }

    by_kind = dict.fromkeys(_KIND_NAMES, 0)
    for block in trace.given:
        by_kind[kind_of(block)] += 0 if block.is_on_host else block.nbytes
    kept: set[Block] = set()
    timeline = []
    for position, change in enumerate(changes):
        if isinstance(change, Free):
            kept.discard(block := change.block)
            by_kind[kind_of(block)] -= 0 if block.is_on_host else block.nbytes
        elif not change.is_on_host:
            kept.add(change)
            by_kind[kind_of(change)] += change.nbytes
            if position in fullest:
                phase = "forward" if change.phase is Phase.FORWARD else "backward"
                timeline.append(Moment(totals[position], change.owner.path, phase, dict(by_kind)))

    highest = max(timeline, key=lambda moment: moment.bytes)
    return MemoryUse(
        Peak(*highest, tuple(timeline)),
        max(_totals(trace.given, changes, on_host=True).values(), default=0),
        sum(block.nbytes for block in kept if block.kind is MemoryKind.TEMPORARIES),
    )


def _totals(given: Iterable[Block], changes: list[Block | Free], on_host: bool) -> dict[int, int]:
    """Return the bytes alive on one side after each allocation there, by its position."""
    alive = sum(block.nbytes for block in given if block.is_on_host == on_host)
    totals = {0: alive}
    for position, change in enumerate(changes):
        if isinstance(change, Free):
            if change.block.is_on_host == on_host:
                alive -= change.block.nbytes
        elif change.is_on_host == on_host:
            totals[position] = alive = alive + change.nbytes
    return totals

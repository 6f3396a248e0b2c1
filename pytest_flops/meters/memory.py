"""The meter of live memory: which blocks exist at each moment of a step, in program order."""

from __future__ import annotations

import itertools
import sys
from dataclasses import dataclass

from pytest_flops.model.operation import Phase
from pytest_flops.model.peak import MemoryKind, Moment, Peak
from pytest_flops.model.tree import Node

_TIMELINE_LENGTH = 240
NEVER = sys.maxsize


@dataclass(slots=True, eq=False)
class Block:
    """One storage on one device. Its size and kind may be corrected until the peak is read."""

    nbytes: int
    kind: MemoryKind
    start: int  # the first moment at which it is alive
    end: int = NEVER  # the first at which it is not


class LiveMemory:
    """A log of allocations and releases. Each allocation is one moment."""

    def __init__(self, root: Node) -> None:
        self.blocks: list[Block] = []
        self._owners, self._phases = [root], [Phase.FORWARD]  # of each moment

    @property
    def now(self) -> int:
        """The number of the next moment."""
        return len(self._owners)

    def existing(self, nbytes: int, kind: MemoryKind) -> Block:
        """A block that was there before the step, however late it is discovered."""
        block = Block(nbytes, kind, 0)
        self.blocks.append(block)
        return block

    def allocate(
        self, nbytes: int, owner: Node, phase: Phase, kind: MemoryKind = MemoryKind.TEMPORARIES
    ) -> Block:
        block = Block(nbytes, kind, len(self._owners))
        self._owners.append(owner)
        self._phases.append(phase)
        self.blocks.append(block)
        return block

    def release(self, block: Block) -> None:
        block.end = len(self._owners)

    def allocator_of(self, block: Block) -> Node:
        return self._owners[block.start]

    def peak(self) -> Peak:
        moments = len(self._owners)
        changes = [0] * moments
        for block in self.blocks:
            changes[block.start] += block.nbytes
            if block.end < moments:
                changes[block.end] -= block.nbytes
        alive = list(itertools.accumulate(changes))
        stride = -(-moments // _TIMELINE_LENGTH)
        fullest = [
            alive.index(max(alive[start : start + stride]), start)
            for start in range(0, moments, stride)
        ]
        highest = max(fullest, key=alive.__getitem__)
        by_kind = dict.fromkeys(map(str, MemoryKind), 0)
        for block in self.blocks:
            if block.start <= highest < block.end:
                by_kind[block.kind] += block.nbytes

        def moment(index: int) -> Moment:
            which = "forward" if self._phases[index] is Phase.FORWARD else "backward"
            return Moment(alive[index], self._owners[index].path, which, {})

        return Peak(*moment(highest)[:3], by_kind, tuple(map(moment, fullest)))

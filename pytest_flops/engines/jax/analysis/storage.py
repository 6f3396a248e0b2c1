"""The blocks of memory behind a program's values, and the moments at which they are freed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from pytest_flops.engines.jax.analysis.program import Value
from pytest_flops.engines.jax.analysis.scopes import Declaration, Position
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.trace import Block, Event, Free, Trace


class ValueBlocks:
    """Gives each value a block of a trace. A block lives until it was last used."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.blocks: dict[Value, Block] = {}
        # Each block that may be freed has the number of events at the time of its last use.
        self._last_uses: dict[Block, int] = {}
        # A declared call's stand-in makes arrays that the real call would not. They take no memory
        # unless they turn out to be its results, or to be saved. Each has its call and its size.
        self._stand_ins: dict[Block, tuple[Declaration, int]] = {}

    def find(self, values: Iterable[Value]) -> list[Block]:
        """Return the blocks of those values that are no literals."""
        found = []
        for value in values:
            if value in self.blocks:
                found.append(self.blocks[value])
            elif not value.is_literal:  # The model closes over this array.
                self.blocks[value] = self._trace.existing(value.layout.nbytes, MemoryKind.INPUTS)
                found.append(self.blocks[value])
        return found

    def scratch(self, nbytes: int, here: Position) -> Block:
        """Allocate a block that no value stands for."""
        block = self._trace.allocate(nbytes, self._trace.tree.node(here.paths[0]), here.phase)
        self._last_uses[block] = len(self._trace.events)
        return block

    def allocate(self, values: Iterable[Value], here: Position) -> list[Block]:
        made = []
        for value in values:
            self.blocks[value] = block = self.scratch(value.layout.nbytes, here)
            block.is_on_host = value.layout.is_on_host
            if here.declaration is not None:
                self._stand_ins[block], block.nbytes = (here.declaration, block.nbytes), 0
            made.append(block)
        return made

    def alias(self, values: Iterable[Value], others: Iterable[Value | None]) -> None:
        """Let each of the values share the block of its counterpart, if that has one."""
        for value, other in zip(values, others, strict=False):
            if other is not None and not other.is_literal:
                (self.blocks[value],) = self.find([other])

    def use(self, blocks: Iterable[Block]) -> None:
        """Keep blocks alive until after the latest event."""
        now, last_uses = len(self._trace.events), self._last_uses
        for block in blocks:
            if block in last_uses:
                last_uses[block] = now

    def make_real(self, blocks: Iterable[Block], unless_in: Declaration | None = None) -> None:
        """Give a stand-in's arrays their true size, except for those of the call `unless_in`."""
        for block in blocks if self._stand_ins else ():
            if block in self._stand_ins and self._stand_ins[block][0] is not unless_in:
                block.nbytes = self._stand_ins.pop(block)[1]

    def donate(self, block: Block) -> None:
        """Let the program free an argument."""
        self._last_uses[block] = 0

    def keep(self, block: Block) -> None:
        """Let a block outlive the program."""
        self._last_uses.pop(block, None)

    def finish(self, markers: Iterable[tuple[int, Event]]) -> None:
        """Put the frees into the trace, and the `markers` at their positions."""
        inserted: dict[int, list[Event]] = defaultdict(list)
        for block, position in self._last_uses.items():
            inserted[position].append(Free(block))
        for position, marker in markers:
            inserted[position].append(marker)
        events = inserted.pop(0, [])
        for position, event in enumerate(self._trace.events, 1):
            events.append(event)
            events += inserted.get(position, ())
        self._trace.events = events

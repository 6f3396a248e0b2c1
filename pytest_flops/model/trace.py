"""The ordered record of one step, which an engine writes and the passes in `meters` read.

A trace is a list of events in program order. A `Block` in the list is its own allocation, and a
`Free` ends it. An `OpCall` names the blocks that it reads and writes, so a view needs no event: it
shares its base's block. The blocks of a call's results come before the call, and the frees of its
operands after it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_flops.model.operation import Operation, Phase
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.tree import Node, Tree


@dataclass(slots=True, eq=False)
class Block:
    """One piece of memory on one device, or on the host.

    An engine often learns what a block is for only later, as when it turns out to be a gradient,
    so it may set `kind` until the trace is measured. It never says that a block is an activation.
    The pass in `meters.saved` works that out.
    """

    nbytes: int
    kind: MemoryKind
    owner: Node  # This module was running when the block was allocated.
    phase: Phase
    is_given: bool = False  # The block counts as alive from the start of the step.
    is_on_host: bool = False


class Free(NamedTuple):
    """The end of a block's life. A block that outlives the step has none."""

    block: Block


class OpCall(NamedTuple):
    """One call of an operation, or all the calls that a loop makes at one place in its body."""

    operation: Operation
    owner: Node
    phase: Phase
    repeats: int = 1  # A call with no repeats is not charged, and only shows its dataflow.
    reads: tuple[Block, ...] = ()
    writes: tuple[Block, ...] = ()
    lane: int = 0  # Calls in different lanes may overlap, like kernels on two CUDA streams.
    # Calls with the same object here were compiled together, and may be fused. It is None for a
    # call that runs eagerly.
    graph: object = None
    # These modules were stacked into one call with the owner, and share its figures evenly.
    sharers: tuple[Node, ...] = ()


class BackwardStart(NamedTuple):
    """The start of a backward pass. The blocks that are alive here may have been saved for it."""

    # These blocks are no activations of the model, such as the gradients that the pass is given.
    left_out: tuple[Block, ...] = ()


class BackwardEnd(NamedTuple):
    """The end of the backward pass that started last."""


Event = Block | Free | OpCall | BackwardStart | BackwardEnd


@dataclass(eq=False)
class Trace:
    """Everything that one count saw happen. `meters.measure` turns it into the tree's figures."""

    tree: Tree
    events: list[Event] = field(default_factory=list)
    given: list[Block] = field(default_factory=list)  # These blocks are alive at the start.
    # The step returned these blocks. Those that were not saved for a backward pass are outputs.
    returned: set[Block] = field(default_factory=set)

    def existing(self, nbytes: int, kind: MemoryKind) -> Block:
        """Add a block that was there before the step, however late the engine discovers it."""
        block = Block(nbytes, kind, self.tree.root, Phase.FORWARD)
        self.predate(block)
        return block

    def predate(self, block: Block) -> None:
        """Count a block as alive from the start, as an optimizer's state is after one step."""
        if not block.is_given:
            block.is_given = True
            self.given.append(block)

    def allocate(
        self, nbytes: int, owner: Node, phase: Phase, kind: MemoryKind = MemoryKind.TEMPORARIES
    ) -> Block:
        block = Block(nbytes, kind, owner, phase)
        self.events.append(block)
        return block

    def free(self, block: Block) -> None:
        self.events.append(Free(block))

"""The pass that finds what the forward pass leaves behind for the backward pass.

Neither framework tells what it has saved, but the backward pass shows it. A block was saved if it
is alive when that pass starts, and the pass then reads it or lets it go. The pass runs in reverse,
so the last module that reads a block is the first one that saved it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.trace import BackwardEnd, BackwardStart, Block, Free, OpCall, Trace
from pytest_flops.model.tree import Node

_NEVER_SAVED = (MemoryKind.WEIGHTS, MemoryKind.GRADIENTS, MemoryKind.OPTIMIZER_STATE)
_Savers = dict[Block, Sequence[Node]]


class Activations(NamedTuple):
    """What a trace saves for its backward passes."""

    blocks: set[Block]  # Any of the passes saved these.
    # These are the bytes of the pass that starts with the most, by the module that saved them.
    # Microbatches free their activations in turn, so a sum over the passes would be too much.
    by_module: Counter[Node]


def find_activations(trace: Trace) -> Activations:
    passes = _backward_passes(trace)
    largest = max(passes, key=lambda saved: sum(map(_device_bytes, saved)), default={})
    by_module: Counter[Node] = Counter()
    for block, savers in largest.items():
        each, left = divmod(_device_bytes(block), len(savers))
        for index, saver in enumerate(savers):
            by_module[saver] += each + (index < left)
    return Activations({block for saved in passes for block in saved}, by_module)


def _device_bytes(block: Block) -> int:
    return 0 if block.is_on_host else block.nbytes


def _backward_passes(trace: Trace) -> list[_Savers]:
    """Return the saved blocks of each pass, with the modules that saved them."""
    passes: list[_Savers] = []
    alive = set(trace.given)
    candidates: set[Block] = set()  # This is empty outside a backward pass.
    for event in trace.events:
        if type(event) is OpCall:
            for block in event.reads if candidates else ():
                if block in candidates:
                    passes[-1][block] = (event.owner, *event.sharers)
        elif type(event) is Block:
            alive.add(event)
        elif type(event) is Free:
            alive.discard(block := event.block)
            if block in candidates and block.kind is MemoryKind.TEMPORARIES:
                passes[-1].setdefault(block, (block.owner,))
        elif type(event) is BackwardStart:
            passes.append({})
            candidates = {block for block in alive if block.kind not in _NEVER_SAVED}
            candidates.difference_update(event.left_out)
        elif type(event) is BackwardEnd:
            candidates = set()
    return passes

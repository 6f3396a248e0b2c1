"""The pass that replays a trace through the rules of the framework's allocator."""

from __future__ import annotations

import bisect
import os
from collections import defaultdict
from dataclasses import dataclass

from pytest_flops.common.text import rounded_bytes
from pytest_flops.devices import Device
from pytest_flops.model.trace import Block, Free, OpCall, Trace

# These are the sizes in PyTorch's c10/core/AllocatorConfig.h.
_MIB = 1 << 20
_ROUNDING = 512
_SMALL_SIZE, _SMALL_SEGMENT = _MIB, 2 * _MIB
_MEDIUM_SIZE, _MEDIUM_SEGMENT = 10 * _MIB, 20 * _MIB
_SEGMENT_ROUNDING = 2 * _MIB

_NCCL_BYTES = (
    392 * _MIB
)  # NCCL's buffers lie outside the allocator. The figure is aiconfigurator's.
_JAX_SHARE = 0.75  # JAX takes this share of a GPU at the start, and by default never more.


def add_reserved_bytes(trace: Trace, device: Device) -> None:
    """Set `reserved_bytes` and `fits`, from a trace whose `peak_bytes` has been worked out."""
    tree, root = trace.tree, trace.tree.root
    if not tree.is_known("peak_bytes"):
        tree.unknown["reserved_bytes"] = tree.unknown["peak_bytes"]
        return
    room = device.memory - device.driver_bytes
    if device.platform == "cuda" and root.whole.get("collectives"):
        room -= _NCCL_BYTES
    reserved = root.whole["peak_bytes"]
    if tree.framework == "jax":
        # XLA lays out all of a program's arrays beforehand, so nothing is cached or fragmented.
        if device.platform == "cuda" and _JAX_SHARE * device.memory < reserved <= room:
            tree.remark(
                f"The step fits only if JAX may take {rounded_bytes(reserved)}, which is more than "
                "its default of 75% of the GPU. Raise XLA_PYTHON_CLIENT_MEM_FRACTION to run it."
            )
    elif _has_expandable_segments():
        # Free pages are then mapped to wherever they are needed, so only the last one is wasted.
        reserved = _rounded_up(reserved, _MEDIUM_SEGMENT)
    else:
        reserved = _replay(trace, room)
    root.whole["reserved_bytes"] = reserved
    tree.fits = reserved <= room


def _has_expandable_segments() -> bool:
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    return "expandable_segments:True" in settings.replace(" ", "")


def _replay(trace: Trace, room: int) -> int:
    """Run the step twice, since the second run meets the cache that the first one has cut up."""
    changes: list[Block | Free] = []
    lanes: dict[Block, int] = {}
    for event in trace.events:
        if type(event) is OpCall:
            # A block belongs to the stream whose kernel first fills it. A collective's result is
            # allocated by its caller.
            for block in event.writes:
                lanes.setdefault(block, 0 if event.operation.collective else event.lane)
        elif type(event) is Block or type(event) is Free:
            changes.append(event)
    allocator = CachingAllocator(room)
    alive: dict[Block, Piece] = {}
    # An optimizer's state counts as given, but the first step allocates it among its own blocks.
    made = set(changes)
    for given in ([block for block in trace.given if block not in made], trace.given):
        for change in (*given, *changes):
            if isinstance(change, Free):
                if piece := alive.pop(change.block, None):
                    allocator.free(piece)
            elif change.nbytes and not change.is_on_host and change not in alive:
                alive[change] = allocator.allocate(change.nbytes, lanes.get(change, 0))
        for block in [block for block in alive if not block.is_given]:
            allocator.free(alive.pop(block))
    return allocator.most_reserved


@dataclass(slots=True, eq=False)
class Piece:
    """A stretch of a segment, which is what the allocator takes from the driver in one call."""

    size: int
    address: int
    pool: list[tuple[int, int, Piece]]  # The pool lists its free pieces by size and address.
    before: Piece | None = None
    after: Piece | None = None
    is_free: bool = False


class CachingAllocator:
    """The rules of PyTorch's CUDA caching allocator, with its default settings."""

    def __init__(self, room: int) -> None:
        self.most_reserved = 0
        self._room = room
        self._reserved = 0
        self._next_address = 0
        # Each stream has one pool for small blocks and one for the others.
        self._pools: dict[tuple[int, bool], list[tuple[int, int, Piece]]] = defaultdict(list)

    def allocate(self, nbytes: int, stream: int = 0) -> Piece:
        size = _rounded_up(nbytes, _ROUNDING)
        is_small = size <= _SMALL_SIZE
        pool = self._pools[stream, is_small]
        best = bisect.bisect_left(pool, (size,))
        if best < len(pool):
            piece = pool.pop(best)[2]
            piece.is_free = False
        else:
            segment = self._reserve(size)
            piece = Piece(segment, self._next_address, pool)
            self._next_address += segment
        left = piece.size - size
        if left >= _ROUNDING if is_small else left > _SMALL_SIZE:
            rest = Piece(left, piece.address + size, pool, piece, piece.after, is_free=True)
            if piece.after:
                piece.after.before = rest
            piece.size, piece.after = size, rest
            bisect.insort(pool, (left, rest.address, rest))
        return piece

    def free(self, piece: Piece) -> None:
        """Return a piece to its pool, merged with the free pieces on both sides of it."""
        pool = piece.pool
        if (before := piece.before) and before.is_free:
            del pool[bisect.bisect_left(pool, (before.size, before.address))]
            piece.size += before.size
            piece.address, piece.before = before.address, before.before
            if piece.before:
                piece.before.after = piece
        if (after := piece.after) and after.is_free:
            del pool[bisect.bisect_left(pool, (after.size, after.address))]
            piece.size += after.size
            piece.after = after.after
            if piece.after:
                piece.after.before = piece
        piece.is_free = True
        bisect.insort(pool, (piece.size, piece.address, piece))

    def _reserve(self, size: int) -> int:
        """Take a new segment from the driver, even past the room, and return its size."""
        if size <= _SMALL_SIZE:
            segment = _SMALL_SEGMENT
        else:
            segment = (
                _MEDIUM_SEGMENT if size < _MEDIUM_SIZE else _rounded_up(size, _SEGMENT_ROUNDING)
            )
        if self._reserved + segment > self._room:
            # When the driver refuses, PyTorch gives back its unused segments and tries again.
            for pool in self._pools.values():
                self._reserved -= sum(row[0] for row in pool if not (row[2].before or row[2].after))
                pool[:] = [row for row in pool if row[2].before or row[2].after]
        self._reserved += segment
        self.most_reserved = max(self.most_reserved, self._reserved)
        return segment


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step

"""What the forward pass leaves behind for the backward pass.

Autograd does not tell what its graph holds, but the backward pass shows it. A storage was saved if
it is alive when that pass begins, and the pass then reads it or lets it go. The pass runs in
reverse, so the last module that reads a storage is the first that saved it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from pytest_flops.engines.torch.meters.storages import Storage
from pytest_flops.meters.memory import NEVER, Block
from pytest_flops.meters.stream import Stream
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.tree import Node

_NEVER_SAVED = (MemoryKind.WEIGHTS, MemoryKind.GRADIENTS, MemoryKind.OPTIMIZER_STATE)


class Activations:
    """Of several backward passes, as under `watch`, the one that begins with the most counts."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.is_reading = False
        self._alive: dict[Block, Node | None] = {}  # each with its last reader
        self._most: dict[Block, Node] = {}
        self._left_out: list[Block] = []

    @contextlib.contextmanager
    def leaving_out(self) -> Iterator[None]:
        """For a loss, whose memory is in the peak and is no activation of the model."""
        blocks = self._stream.memory.blocks
        count = len(blocks)
        yield
        self._left_out = blocks[count:]

    def begin(self, left_out: Iterable[Block | None]) -> None:
        """A backward pass begins. `left_out` are the gradients that it is given, and the like."""
        blocks = self._stream.memory.blocks
        self._alive = dict.fromkeys(block for block in blocks if block.end == NEVER)
        for block in filter(None, (*left_out, *self._left_out)):
            self._alive.pop(block, None)
        self.is_reading = True

    def read(self, storages: Iterable[Storage], reader: Node) -> None:
        alive = self._alive
        for storage in storages:
            if storage.block in alive:
                alive[storage.block] = reader

    def end(self) -> None:
        memory = self._stream.memory
        saved = {
            block: reader or memory.allocator_of(block)
            for block, reader in self._alive.items()
            if block.kind not in _NEVER_SAVED
            and (reader or (block.end != NEVER and block.kind is MemoryKind.TEMPORARIES))
        }
        self.is_reading, self._alive = False, {}
        self._most = max(self._most, saved, key=lambda held: sum(block.nbytes for block in held))
        for block in saved:
            if block.kind is MemoryKind.TEMPORARIES:
                block.kind = MemoryKind.ACTIVATIONS

    def close(self) -> None:
        for block, owner in self._most.items():
            self._stream.keep_for_backward(owner, block.nbytes)

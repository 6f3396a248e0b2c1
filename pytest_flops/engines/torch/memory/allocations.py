"""Writing the allocations and frees of storages to the trace.

The kernels inside a fused call make tensors that an accelerator's kernel would not. Their storages
are hidden: they get no block unless they turn out to outlive the call.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch

from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.trace import Block, Event, Free, Trace


class Storage:
    """The identity that a tensor shares with its views. Its block is freed when it dies."""

    __slots__ = (
        "__weakref__",
        "allocations",
        "anchors",
        "block",
        "is_derived",
        "is_held",
        "is_new",
        "is_on_host",
        "is_remote",
        "kind",
        "nbytes",
        "stale",
    )

    def __init__(
        self, allocations: Allocations, nbytes: int, is_derived: bool, is_new: bool
    ) -> None:
        self.allocations = allocations
        self.nbytes = nbytes
        self.is_derived = is_derived  # The values come from weights or inputs.
        self.is_new = is_new  # The storage was made during the count.
        self.is_held = False  # The storage is among the weights of a module in the tree.
        self.is_on_host = False  # The model has taken the storage off an emulated GPU.
        self.is_remote = False  # The model has made the storage on a named GPU.
        self.kind = MemoryKind.TEMPORARIES
        self.block: Block | None = None  # A hidden storage has no block.
        self.anchors: Kept | None = None
        # This is set for real memory that a skipped operation should have written, whose values
        # are now wrong. It is True if that operation was skipped only for its size.
        self.stale: bool | None = None

    @property
    def is_awaited(self) -> bool:
        """The host must wait for the device before it can read such a storage."""
        return (self.is_derived or self.is_remote) and not self.is_on_host

    def classify(self, kind: MemoryKind) -> None:
        self.kind = kind
        self.is_derived |= kind is MemoryKind.WEIGHTS
        if self.block is not None:
            self.block.kind = kind

    def resize(self, nbytes: int) -> None:
        """Free the block and allocate one of the new size, as PyTorch does."""
        self.nbytes = nbytes
        if self.block is not None:
            self.allocations.free(self.block)
            self.block = None
            self.allocations.reveal([self], self.allocations.here())

    def __del__(self) -> None:
        if self.block is not None:
            self.allocations.free(self.block)


class Kept(list[Storage]):
    """What a fused call saves. It lives as long as anything that its kernels saved in its place."""

    __slots__ = ("__weakref__",)


class Backed(torch.Tensor):
    """A tensor that knows its Storage, since it has no real memory by which to look that up."""

    backing: Storage


class Allocations:
    """Makes the storages of one count, and decides when their blocks begin and end."""

    def __init__(self, trace: Trace, here: Callable[[], Frame]) -> None:
        self.here = here
        self.survivors = 0  # This many of the blocks that the count allocated are still alive.
        self.was_exposed = False  # The model has asked for the memory of a weightless tensor.
        self._trace = trace
        self._write: Callable[[Event], object] = trace.events.append
        self._hidden: list[weakref.ref[Storage]] = []
        self._kept: Kept | None = None
        self._postponed: list[Free] | None = None

    def existing(self, nbytes: int, kind: MemoryKind) -> Storage:
        """Return a storage that was there before the step."""
        storage = Storage(self, nbytes, is_derived=False, is_new=False)
        storage.block = self._trace.existing(nbytes, kind)
        storage.classify(kind)
        return storage

    def new(self, nbytes: int, frame: Frame, is_derived: bool) -> Storage:
        storage = Storage(self, nbytes, is_derived, True)
        if not frame.hidden:
            if self._postponed is not None:
                self.end_fused_gradient(frame)
            self._allocate(storage, frame)
        elif self._kept is not None:
            storage.anchors = self._kept
        else:
            self._hidden.append(weakref.ref(storage))
        return storage

    def _allocate(self, storage: Storage, frame: Frame) -> None:
        storage.block = block = Block(storage.nbytes, storage.kind, frame.node, frame.phase)
        block.is_on_host = storage.is_on_host
        self.survivors += 1
        self._write(block)

    def free(self, block: Block) -> None:
        self.survivors -= not block.is_given
        if self._postponed is None:
            self._write(Free(block))
        else:
            self._postponed.append(Free(block))

    def predate(self, storages: Iterable[Storage]) -> None:
        """Count these storages as if they had been there before the step."""
        for storage in storages:
            if storage.block is not None:
                self.survivors -= not storage.block.is_given
                self._trace.predate(storage.block)

    def reveal(self, storages: Iterable[Storage], frame: Frame) -> None:
        """Give a block to each of these storages that has been hidden until now."""
        for storage in storages:
            if storage.block is None:
                storage.anchors = None
                self._allocate(storage, frame)

    def reveal_as_inputs(self) -> None:
        """Count what `setup` made and kept as memory that is there when the step begins."""
        for storage in self._take_hidden():
            kind = storage.kind if storage.kind is MemoryKind.WEIGHTS else MemoryKind.INPUTS
            storage.block = self._trace.existing(storage.nbytes, kind)
            storage.classify(kind)

    def _take_hidden(self) -> list[Storage]:
        alive, self._hidden = [reference() for reference in self._hidden], []
        return [storage for storage in alive if storage is not None and storage.block is None]

    @contextlib.contextmanager
    def anchoring(self, kept: Kept) -> Iterator[None]:
        """Each hidden storage that the block makes keeps `kept` alive."""
        before, self._kept = self._kept, kept
        try:
            yield
        finally:
            self._kept = before

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Block]]:
        """Yield a list, which has the blocks that were allocated in between once this ends."""
        events, blocks = self._trace.events, list[Block]()
        start = len(events)
        try:
            yield blocks
        finally:
            blocks += (event for event in events[start:] if isinstance(event, Block))

    def begin_fused_gradient(self, frame: Frame) -> None:
        """Hold frees back, since one kernel frees nothing until it has made all its gradients."""
        self.end_fused_gradient(frame)
        self._postponed = []

    def end_fused_gradient(self, frame: Frame) -> None:
        postponed, self._postponed = self._postponed, None
        if postponed is not None:
            self.reveal(self._take_hidden(), frame)
            for free in postponed:
                self._write(free)

    def close(self) -> None:
        """End the step. What is freed from now on has outlived it, so the trace is not told."""
        self._write = lambda event: None

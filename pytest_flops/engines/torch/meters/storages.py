"""The memory behind tensors, from its allocation to the moment that nothing refers to it."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.forms import stored_tensors, tensors_in
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.meters.memory import NEVER, Block, LiveMemory
from pytest_flops.model.peak import MemoryKind


class Storage:
    """The identity that a tensor shares with its views. Its block is released when it dies."""

    __slots__ = (
        "__weakref__",
        "_storages",
        "anchors",
        "block",
        "is_derived",
        "is_held",
        "is_new",
        "is_on_host",
        "kind",
        "nbytes",
        "stale",
    )

    def __init__(self, storages: Storages, nbytes: int, is_derived: bool, is_new: bool) -> None:
        self._storages = storages
        self.nbytes = nbytes
        self.is_derived = is_derived  # its values come from weights or inputs
        self.is_new = is_new  # the count made it
        self.is_held = False  # it is among the weights of a module in the tree
        self.is_on_host = False  # the model has taken it off an emulated GPU
        self.kind = MemoryKind.TEMPORARIES
        self.block: Block | None = None  # None while it is hidden inside a fused call
        self.anchors: Kept | None = None
        # For real memory that a skipped operation should have written: whether it was deferred.
        self.stale: bool | None = None

    @property
    def is_awaited(self) -> bool:
        """Whether the host must wait for the device to read it."""
        return self.is_derived and not self.is_on_host

    def classify(self, kind: MemoryKind) -> None:
        self.kind = kind
        self.is_derived |= kind is MemoryKind.WEIGHTS
        if self.block is not None:
            self.block.kind = kind

    def resize(self, nbytes: int) -> None:
        self._storages.resize(self, nbytes)

    def expose(self) -> int:
        """Its size, for a caller that has asked for memory which is not there."""
        self._storages.has_exposed = True
        return self.nbytes

    def enlarge(self, nbytes: int) -> None:
        """It counts as this much larger, from its allocation on."""
        self.nbytes += nbytes
        if self.block is not None:
            self.block.nbytes += nbytes

    def __del__(self) -> None:
        if self.block is not None:
            self._storages.release(self.block)


class Kept(list[Storage]):
    """What a fused call saves. It lives as long as anything that its kernels saved in its place."""

    __slots__ = ("__weakref__",)


class Backed(torch.Tensor):
    """A tensor that knows its Storage, since it has no real memory to be known by."""

    backing: Storage


class Storages:
    """Every storage that one count has seen."""

    def __init__(self, memory: LiveMemory, here: Callable[[], Frame]) -> None:
        self._memory = memory
        self._here = here
        self._real: dict[int, tuple[Storage, object]] = {}
        self.real_bytes = 0  # alive, of those that the count made
        self.real_bytes_ever = 0
        self.has_exposed = False
        self._hidden: list[weakref.ref[Storage]] = []
        self._kept: Kept | None = None
        self._postponed: list[Block] | None = None

    def of(self, tensor: torch.Tensor) -> Storage:
        """Of a plain tensor. One that was never seen before has been there all along."""
        if isinstance(tensor, Backed):
            return tensor.backing
        storage = self.known(tensor)
        if storage is None:
            has_storage = compat.has_storage(tensor)
            storage = self.existing(
                tensor.untyped_storage().nbytes() if has_storage else 0, MemoryKind.INPUTS
            )
            self.bind(tensor, storage)
        if type(tensor) is torch.nn.Parameter:
            storage.classify(MemoryKind.WEIGHTS)
        return storage

    def under(self, value: object) -> list[Storage]:
        """Of all the tensors in a nested value, sharded and sparse ones too."""
        if isinstance(value, Backed):
            return [value.backing]
        if isinstance(value, torch.Tensor):
            return list(map(self.of, stored_tensors(value)))
        return [self.of(part) for tensor in tensors_in(value) for part in stored_tensors(tensor)]

    def known(self, tensor: torch.Tensor) -> Storage | None:
        return self.known_as(tensor.untyped_storage()) if compat.has_storage(tensor) else None

    def known_as(self, memory: torch.UntypedStorage) -> Storage | None:
        entry = self._real.get(compat.storage_id(memory))
        return None if entry is None else entry[0]

    def existing(self, nbytes: int, kind: MemoryKind) -> Storage:
        storage = Storage(self, nbytes, is_derived=False, is_new=False)
        storage.block = self._memory.existing(nbytes, kind)
        storage.classify(kind)
        return storage

    def new(self, nbytes: int, frame: Frame, is_derived: bool) -> Storage:
        storage = Storage(self, nbytes, is_derived, True)
        if not frame.hidden:
            if self._postponed is not None:
                self._end_fused_gradient(frame)
            storage.block = self._memory.allocate(nbytes, frame.node, frame.phase)
        elif self._kept is not None:
            storage.anchors = self._kept
        else:
            self._hidden.append(weakref.ref(storage))
        return storage

    def bind(self, tensor: torch.Tensor, storage: Storage) -> None:
        """Keep `storage` alive for as long as a real tensor's memory is."""
        if not compat.has_storage(tensor):
            return
        memory = tensor.untyped_storage()
        key = compat.storage_id(memory)
        taken = storage.nbytes * (storage.is_new and memory.device.type != "meta")
        self.real_bytes += taken
        self.real_bytes_ever += taken
        self._real[key] = storage, weakref.ref(memory, functools.partial(self._forget, key, taken))

    def _forget(self, key: int, taken: int, reference: object) -> None:
        self.real_bytes -= taken
        self._real.pop(key, None)

    def adopt(self, result: object, frame: Frame, is_derived: bool) -> None:
        """Record the memory that an operator really allocated for its result."""
        for tensor in tensors_in(result):
            for part in stored_tensors(tensor):
                if isinstance(part, Backed) or not compat.has_storage(part):
                    continue
                nbytes = part.untyped_storage().nbytes()
                if (storage := self.known(part)) is None:
                    self.bind(part, self.new(nbytes, frame, is_derived))
                elif storage.nbytes < nbytes:  # an out= argument
                    storage.resize(nbytes)

    def live_inputs(self) -> list[Storage]:
        """The real memory that the count has read and did not make, apart from weights."""
        alive = (storage for storage, _ in list(self._real.values()))
        return [one for one in alive if not one.is_new and one.kind is MemoryKind.INPUTS]

    def has_survivors(self) -> bool:
        """Whether something still refers to memory that the count made."""
        return any(block.end == NEVER and block.start for block in self._memory.blocks)

    def resize(self, storage: Storage, nbytes: int) -> None:
        storage.nbytes = nbytes
        if storage.block is not None:
            self.release(storage.block)
            storage.block = None
            self.reveal([storage], self._here())

    def release(self, block: Block) -> None:
        if self._postponed is None:
            self._memory.release(block)
        else:
            self._postponed.append(block)

    def reveal(self, storages: Iterable[Storage], frame: Frame) -> None:
        """Hidden memory that outlives its fused call counts from now on."""
        for storage in storages:
            if storage.block is None:
                storage.anchors = None
                storage.block = self._memory.allocate(
                    storage.nbytes, frame.node, frame.phase, storage.kind
                )

    def reveal_as_inputs(self) -> None:
        """What `setup` made and kept is there when the step begins."""
        for storage in self._take_hidden():
            kind = storage.kind if storage.kind is MemoryKind.WEIGHTS else MemoryKind.INPUTS
            storage.block = self._memory.existing(storage.nbytes, kind)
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
    def first_shrunk(self, nbytes: int, applies: bool) -> Iterator[None]:
        """The block's first allocation stands for one of only `nbytes`."""
        count = len(self._memory.blocks)
        try:
            yield
        finally:
            made = (block for block in self._memory.blocks[count:] if block.start)
            if applies and (first := next(made, None)) is not None:
                first.nbytes = min(first.nbytes, nbytes)

    def begin_fused_gradient(self, frame: Frame) -> None:
        """One kernel frees nothing until it has made all its gradients."""
        self._end_fused_gradient(frame)
        self._postponed = []

    def _end_fused_gradient(self, frame: Frame) -> None:
        postponed, self._postponed = self._postponed, None
        if postponed is not None:
            self.reveal(self._take_hidden(), frame)
            for block in postponed:
                self._memory.release(block)

    def settle(self) -> None:
        """Call this when a backward pass has ended, which may be with a fused call."""
        self._end_fused_gradient(self._here())

    def classify(self, value: object, kind: MemoryKind) -> None:
        """Say what the tensors in `value` are for, unless they are weights."""
        for storage in self.under(value):
            if storage.kind is not MemoryKind.WEIGHTS:
                storage.classify(kind)

    def backdate(self, value: object) -> None:
        """The tensors in `value` count as if they had been there before the step."""
        for storage in self.under(value):
            if storage.block is not None:
                storage.block.start = 0

    def take_inputs(self, value: object) -> None:
        for storage in self.under(value):
            storage.is_derived = True
            if storage.kind is MemoryKind.TEMPORARIES:
                storage.classify(MemoryKind.INPUTS)

    def take_outputs(self, storages: Iterable[Storage]) -> None:
        for storage in storages:
            if storage.block is not None and storage.block.kind is MemoryKind.TEMPORARIES:
                storage.classify(MemoryKind.OUTPUTS)

    def close(self) -> None:
        """Stop following real memory, which may outlive the count."""
        self._real.clear()

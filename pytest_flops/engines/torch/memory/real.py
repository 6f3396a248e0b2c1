"""Finding the Storage of a real tensor, by the memory that PyTorch has allocated for it."""

from __future__ import annotations

import functools
import gc
import weakref

import torch

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.memory.allocations import Storage
from pytest_flops.model.peak import MemoryKind

_BYTES_BETWEEN_COLLECTIONS = 1 << 31


class RealMemory:
    """Keeps each Storage alive for exactly as long as its real memory is."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Storage, object]] = {}
        self.bytes_alive = 0  # This counts only what the count has allocated.
        self.bytes_ever = 0
        self._bytes_after_collection = 0

    def storage_of(self, tensor: torch.Tensor) -> Storage | None:
        return self.storage_at(tensor.untyped_storage()) if compat.has_storage(tensor) else None

    def storage_at(self, memory: torch.UntypedStorage) -> Storage | None:
        entry = self._known.get(compat.storage_id(memory))
        return None if entry is None else entry[0]

    def bind(self, tensor: torch.Tensor, storage: Storage) -> None:
        if not compat.has_storage(tensor):
            return
        memory = tensor.untyped_storage()
        key = compat.storage_id(memory)
        taken = storage.nbytes * (storage.is_new and memory.device.type != "meta")
        self.bytes_alive += taken
        self.bytes_ever += taken
        self._known[key] = storage, weakref.ref(memory, functools.partial(self._forget, key, taken))
        # The garbage collector is off during a count, since a tensor in a reference cycle would
        # be freed whenever it happened to run. It runs here instead, at the same points in every
        # count, so that such tensors cannot fill the machine's memory.
        if self.bytes_alive > self._bytes_after_collection + _BYTES_BETWEEN_COLLECTIONS:
            gc.collect()
            self._bytes_after_collection = self.bytes_alive

    def _forget(self, key: int, taken: int, reference: object) -> None:
        self.bytes_alive -= taken
        self._known.pop(key, None)

    def inputs(self) -> list[Storage]:
        """Return the live storages that the count has read and did not make, apart from weights."""
        alive = (storage for storage, _ in list(self._known.values()))
        return [one for one in alive if not one.is_new and one.kind is MemoryKind.INPUTS]

    def close(self) -> None:
        """Stop following real memory, which may outlive the count."""
        self._known.clear()

"""Going from tensors of any kind to their storages."""

from __future__ import annotations

import torch

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.forms import stored_tensors, tensors_in
from pytest_flops.engines.torch.memory.allocations import Allocations, Backed, Storage
from pytest_flops.engines.torch.memory.real import RealMemory
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.model.peak import MemoryKind


class Storages:
    """Finds the storages of tensors, and records those that it meets for the first time."""

    def __init__(self, allocations: Allocations) -> None:
        self.allocations = allocations
        self.real = RealMemory()

    def of(self, tensor: torch.Tensor) -> Storage:
        """Return a plain tensor's storage. One that no operator made has been there all along."""
        if isinstance(tensor, Backed):
            return tensor.backing
        storage = self.real.storage_of(tensor)
        if storage is None:
            nbytes = tensor.untyped_storage().nbytes() if compat.has_storage(tensor) else 0
            storage = self.allocations.existing(nbytes, MemoryKind.INPUTS)
            self.real.bind(tensor, storage)
        if type(tensor) is torch.nn.Parameter:
            storage.classify(MemoryKind.WEIGHTS)
        return storage

    def under(self, value: object) -> list[Storage]:
        """Return the storages of all tensors in a nested value, sharded and sparse ones too."""
        if isinstance(value, Backed):
            return [value.backing]
        if isinstance(value, torch.Tensor):
            return list(map(self.of, stored_tensors(value)))
        return [self.of(part) for tensor in tensors_in(value) for part in stored_tensors(tensor)]

    def adopt(self, result: object, frame: Frame, is_derived: bool) -> list[Storage]:
        """Record the memory that an operator really allocated, and return all of its result's."""
        found = []
        for tensor in tensors_in(result):
            for part in stored_tensors(tensor):
                if isinstance(part, Backed) or not compat.has_storage(part):
                    continue
                nbytes = part.untyped_storage().nbytes()
                if (storage := self.real.storage_of(part)) is None:
                    storage = self.allocations.new(nbytes, frame, is_derived)
                    self.real.bind(part, storage)
                elif storage.nbytes < nbytes:  # The operator has grown its `out=` argument.
                    storage.resize(nbytes)
                found.append(storage)
        return found

    def classify(self, value: object, kind: MemoryKind) -> None:
        """Say what the tensors in `value` are for, unless they are weights."""
        for storage in self.under(value):
            if storage.kind is not MemoryKind.WEIGHTS:
                storage.classify(kind)

    def take_inputs(self, value: object) -> None:
        for storage in self.under(value):
            storage.is_derived = True
            if storage.kind is MemoryKind.TEMPORARIES:
                storage.classify(MemoryKind.INPUTS)

"""Undoing a count's writes to tensors that existed before it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.forms import stored_tensors
from pytest_flops.engines.torch.memory.storages import Storages


class Journal:
    """Copies each older storage just before the model first changes it, and puts it back later."""

    def __init__(self, is_on: bool) -> None:
        """The journal is off under `watch`, where nothing is undone."""
        self._is_on = is_on
        self._copied: set[int] = set()
        self._graded: set[int] = set()
        self._undo: list[Callable[[], object]] = []

    def before_write(self, tensor: torch.Tensor, storages: Storages) -> None:
        for part in stored_tensors(tensor) if self._is_on else ():
            if compat.has_storage(part) and not storages.of(part).is_new:
                self.before_change(part.untyped_storage())

    def before_change(self, memory: torch.UntypedStorage) -> None:
        if self._is_on and (key := compat.storage_id(memory)) not in self._copied:
            self._copied.add(key)
            with compat.modes_paused():
                self._undo.append(functools.partial(_refill, memory, memory.clone()))

    def before_rebinding(self, tensor: torch.Tensor) -> None:
        if self._is_on and not torch.nn.parameter.is_lazy(tensor):
            self._undo.append(functools.partial(compat.TENSOR_DATA.__set__, tensor, tensor.data))

    def before_gradient(self, leaf: torch.Tensor) -> None:
        if self._is_on and id(leaf) not in self._graded:
            self._graded.add(id(leaf))
            self._undo.append(functools.partial(setattr, leaf, "grad", leaf.grad))

    def undo(self) -> None:
        with compat.modes_paused():
            while self._undo:
                self._undo.pop()()


def _refill(memory: torch.UntypedStorage, copy: torch.UntypedStorage) -> None:
    if memory.nbytes() != copy.nbytes():
        memory.resize_(copy.nbytes())
    memory.copy_(copy)

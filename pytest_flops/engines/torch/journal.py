"""Undoing a count's writes to tensors that existed before it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_flops.common import nest
from pytest_flops.engines.torch import compat


class Journal:
    """Copy-on-write: only the storages that the model changes are copied."""

    def __init__(self) -> None:
        self._safe: set[int | None] = {None}  # made by the count, or already copied
        self._graded: set[int] = set()
        self._undo: list[Callable[[], object]] = []

    def note_new(self, result: Any, operands: Any) -> None:
        made = {compat.storage_id(tensor) for tensor in nest.leaves(result, torch.Tensor)}
        if made := made - self._safe:
            # A few operators return an operand's storage without saying so in their schema.
            self._safe |= made.difference(
                map(compat.storage_id, nest.leaves(operands, torch.Tensor))
            )

    def before_write(self, tensor: torch.Tensor) -> None:
        if (storage_id := compat.storage_id(tensor)) not in self._safe:
            self._safe.add(storage_id)
            storage = tensor.untyped_storage()
            self._undo.append(functools.partial(_refill, storage, storage.clone()))

    def before_rebinding(self, tensor: torch.Tensor) -> None:
        if not torch.nn.parameter.is_lazy(tensor):
            self._undo.append(functools.partial(compat.TENSOR_DATA.__set__, tensor, tensor.data))

    def before_gradient(self, leaf: torch.Tensor) -> None:
        if id(leaf) not in self._graded:
            self._graded.add(id(leaf))
            self._undo.append(functools.partial(setattr, leaf, "grad", leaf.grad))

    def undo(self) -> None:
        with compat.modes_paused():
            for step in reversed(self._undo):
                step()


def _refill(storage: torch.UntypedStorage, copy: torch.UntypedStorage) -> None:
    if storage.nbytes() != copy.nbytes():
        storage.resize_(copy.nbytes())
    storage.copy_(copy)

"""What a tensor is apart from its values: its shape, layout, dtype, device and size."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence

import torch

from pytest_flops.common import nest
from pytest_flops.engines.torch import compat
from pytest_flops.model.spec import Spec, dtype_name

CPU = torch.device("cpu")
_MOST_SPECS_KEPT = 4096


class Form:
    """All that is known of a weightless tensor. Equal forms are one object, which hashes fast."""

    __slots__ = ("__weakref__", "deferred", "device", "dtype", "shape", "stride")
    _interned: weakref.WeakValueDictionary[object, Form] = weakref.WeakValueDictionary()

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    deferred: bool  # The values need no weights, and were skipped only for their size or cost.

    @classmethod
    def of(
        cls, like: torch.Tensor, device: torch.device | None = None, deferred: bool = False
    ) -> Form:
        key = like.shape, like.stride(), like.dtype, real_device(device or like.device), deferred
        form = cls._interned.get(key)
        if form is None:
            form = cls._interned[key] = cls()
            form.shape, form.stride, form.dtype, form.device, form.deferred = key
        return form

    @classmethod
    def dense(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, deferred: bool = False
    ) -> Form:
        with compat.modes_paused():
            return cls.of(torch.empty(shape, dtype=dtype, device="meta"), device, deferred)

    @property
    def nbytes(self) -> int:
        """This is the size of the smallest storage that holds a tensor of this form."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize

    def on(self, device: torch.device | str) -> torch.Tensor:
        """Return an uninitialised plain tensor of this form."""
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


def real_device(device: torch.device) -> torch.device:
    """Return the device that a weightless tensor reports. Autograd refuses one that is
    not there.
    """
    is_absent = device.type == "meta" or (device.type == "cuda" and not compat.has_cuda())
    return CPU if is_absent else device


def tensors_in(value: object) -> list[torch.Tensor]:
    return [value] if isinstance(value, torch.Tensor) else list(nest.leaves(value, torch.Tensor))


def stored_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the plain tensors that hold a sharded, sparse or otherwise wrapped tensor's data."""
    parts = compat.inner_tensors(tensor)
    return [tensor] if parts is None else [leaf for part in parts for leaf in stored_tensors(part)]


def bytes_of(tensor: torch.Tensor) -> int:
    """Return the bytes that a tensor takes on this device."""
    return sum(part.numel() * part.element_size() for part in stored_tensors(tensor))


def spec_of(tensor: torch.Tensor) -> Spec:
    if tensor.is_nested:  # Its sequences differ in length, so only their number has a meaning.
        return _interned_spec((tensor.size(0),), tensor.dtype)
    return _interned_spec(tensor.shape, tensor.dtype)


@functools.lru_cache(maxsize=1024)
def _interned_spec(shape: tuple[int, ...], dtype: torch.dtype) -> Spec:
    return Spec(tuple(shape), dtype_name(dtype))


def specs_in(value: object) -> tuple[Spec, ...]:
    tensors = nest.leaves(value, torch.Tensor)
    return tuple(map(spec_of, itertools.islice(tensors, _MOST_SPECS_KEPT)))

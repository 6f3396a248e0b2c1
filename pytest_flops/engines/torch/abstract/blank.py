"""Ordinary CPU tensors that have no values, and take no memory.

`fake_device` makes these for large tensors. Their pages are mapped and never written, so PyTorch
treats them like any other tensor while the process does not grow. A count treats them as it treats
tensors on the meta device.
"""

from __future__ import annotations

import mmap
import sys
import weakref

import torch

from pytest_flops.engines.torch import compat

# Without MAP_NORESERVE, Linux refuses a mapping that is larger than the machine's memory.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_OPTIONS = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE | _NO_RESERVE}

_blank: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def is_blank(tensor: torch.Tensor) -> bool:
    return bool(_blank) and compat.has_storage(tensor) and tensor.untyped_storage() in _blank


def mark(tensor: torch.Tensor) -> None:
    """Say that a tensor's memory lacks the values that it should have."""
    _blank.add(tensor.untyped_storage())


def blank_like(like: torch.Tensor) -> torch.Tensor:
    """Return a blank tensor with this one's shape, strides and dtype. It reads as zeros."""
    pages = mmap.mmap(-1, like.untyped_storage().nbytes() or 1, **_OPTIONS)
    memory = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    tensor = torch.empty(0, dtype=like.dtype, device="cpu")
    tensor.set_(memory, like.storage_offset(), like.shape, like.stride())
    mark(tensor)
    return tensor

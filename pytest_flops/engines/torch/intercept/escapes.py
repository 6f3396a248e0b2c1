"""Work that is done outside PyTorch, on memory that a tensor has handed out."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch.autograd import Function

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.intercept.context import Context


class Escapes:
    """Lists such work as hidden."""

    def __init__(self, context: Context) -> None:
        self._meters = context.meters

    def on_escape(self, tensor: torch.Tensor, how: str) -> None:
        cls = _applying() or compat.running_function()
        if cls is not None and not cls.__module__.startswith("torch."):
            reason = f"it computes outside PyTorch, through {how}()"
            self._meters.hidden_work(cls.__name__, reason, cls.__name__)


def _applying() -> type | None:
    """The Function whose forward is on the stack."""
    if torch.is_grad_enabled():
        return None
    owners = {
        getattr(inspect.unwrap(vars(cls)["forward"]), "__code__", None): cls
        for cls in _subclasses(Function)
        if "forward" in vars(cls)
    }
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code not in owners:
        frame = frame.f_back
    return None if frame is None else owners[frame.f_code]


def _subclasses(cls: type) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)

"""Pointing a model that is written for CUDA to `.using(device="cuda")`."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import CodeType, TracebackType

import torch

from pytest_flops.common.errors import FlopsError
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import callers, compat
from pytest_flops.engines.torch.context import Context

_FIX = 'To count it as a GPU would see it, without one, add .using(device="cuda").'


class MissingGpu:
    """Explains a failure for want of a GPU. The model sees no change, so its fallbacks
    still work.
    """

    def __init__(self, context: Context) -> None:
        self._meters = context.meters
        self._askers: set[CodeType] = set()

    def install(self, patches: Patches) -> None:
        real = vars(torch.Tensor).get("is_cuda", compat.TENSOR_IS_CUDA).__get__

        def is_cuda(tensor: torch.Tensor) -> bool:
            if not (answer := bool(real(tensor))):
                self._askers.add(sys._getframe(1).f_code)
            return answer

        patches.set(torch.Tensor, "is_cuda", property(is_cuda))
        if not compat.has_cuda():
            patches.wrap(torch.autocast, "__init__", self._on_autocast)
            patches.wrap(torch.Tensor, "cuda", _moving_to_gpu)
        patches.push(self._on_exit)

    def _on_autocast(
        self,
        original: Callable[..., None],
        cast: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if device_type == "cuda" and enabled and self._meters.activity.is_on:
            self._meters.tree.remark(
                f'The model asks for autocast("cuda"), which does nothing without a GPU. {_FIX}'
            )
        original(cast, device_type, dtype, enabled, cache_enabled)

    def _on_exit(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Tell from where an error was raised whether the model failed for want of a GPU."""
        __tracebackhide__ = True
        if not isinstance(error, Exception) or isinstance(error, FlopsError):
            return
        frames = [frame for frame, _ in traceback.walk_tb(trace)]
        modules = (f"{frame.f_globals.get('__name__')}." for frame in frames[-2:])
        is_in_cuda = any(name.startswith("torch.cuda.") for name in modules)
        is_move = any(frame.f_code is _moving_to_gpu.__code__ for frame in frames)
        if is_move or (is_in_cuda and not compat.has_cuda()):
            line = callers.failed_line(trace)
            raise FlopsError(f"The model needs a GPU, at {line}\n{_FIX}") from error
        if frames and frames[-1].f_code in self._askers:
            error.add_note(f"The model found that a tensor is not on a GPU. {_FIX}")


def _moving_to_gpu(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """This leaves a frame in the traceback of `.cuda()`, which may fail in C++ without one."""
    return original(*args, **kwargs)

"""`.using(device="cuda")`: the model sees a GPU, and its tensors stay on the CPU underneath.

Autograd refuses tensors of a device that is not there. So only the model's code is told of the
GPU, and what it asks of that device is translated back before PyTorch sees it.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.overrides import TorchFunctionMode

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import callers, compat
from pytest_flops.engines.torch.abstract.weightless import Weightless
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.cuda.autocast import CudaAutocast, call_as_on_gpu
from pytest_flops.engines.torch.cuda.runtime import CudaRuntime
from pytest_flops.engines.torch.forms import CPU, stored_tensors, tensors_in
from pytest_flops.engines.torch.memory.allocations import Storage

_GPU = torch.device("cuda", 0)
_MOVES = ("to", "cuda", "cpu", "type", "type_as")
Kwargs = dict[str, object]


class Cuda(TorchFunctionMode):
    """Every tensor is on the GPU, except what the model makes on the host or moves there."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._meters = context.meters
        self._is_translating = True  # PyTorch takes the mode off while it passes a call on
        self._has_host_tensors = False

    def install(self, patches: Patches) -> None:
        if self._context.settings.device.type == "cuda":
            return  # the model is on a real one
        CudaRuntime(self._meters.activity).install(patches)
        CudaAutocast(self._meters.activity).install(patches)
        answers = {"device": _GPU, "is_cuda": True, "is_cpu": False}
        for name, answer in answers.items():
            patches.set(torch.Tensor, name, self._property(name, answer))
        patches.wrap(torch.Tensor, "get_device", self._get_device)
        compat.wrap_backward_passes(patches, self._on_backward)
        patches.enter_context(self)

    def _property(self, name: str, answer: object) -> property:
        real = getattr(torch.Tensor, name).__get__

        def get(tensor: torch.Tensor) -> object:
            # A device is given out only where we would see it come back.
            is_safe = name != "device" or (self._is_translating and compat.has_function_mode())
            if is_safe and callers.is_models(sys._getframe(1)) and self._is_on_gpu(tensor):
                return answer
            with compat.functions_paused():
                return real(tensor)

        return property(get)

    def _get_device(self, original: Callable[[torch.Tensor], int], tensor: torch.Tensor) -> int:
        is_told = callers.is_models(callers.caller()) and self._is_on_gpu(tensor)
        return 0 if is_told else original(tensor)

    def _is_on_gpu(self, tensor: torch.Tensor) -> bool:
        return self._meters.activity.is_on and tensor.is_cpu and not self._is_on_host(tensor)

    def _is_on_host(self, tensor: torch.Tensor) -> bool:
        return self._has_host_tensors and any(part.is_on_host for part in self._storages(tensor))

    def _storages(self, value: object) -> list[Storage]:
        """Of the tensors that the count has seen."""
        known = self._meters.storages.real.storage_of
        with compat.functions_paused():
            parts = [part for tensor in tensors_in(value) for part in stored_tensors(tensor)]
            found = (p.backing if isinstance(p, Weightless) else known(p) for p in parts)
            return [storage for storage in found if storage is not None]

    def _put_on_host(self, result: object) -> None:
        for storage in self._storages(result):
            if storage.is_new:
                storage.is_on_host = self._has_host_tensors = True

    @contextlib.contextmanager
    def _translating(self, is_translating: bool) -> Iterator[None]:
        before, self._is_translating = self._is_translating, is_translating
        try:
            yield
        finally:
            self._is_translating = before

    def _on_backward(
        self, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """A backward pass runs the model's code too: its Functions, hooks and checkpoints."""
        __tracebackhide__ = True
        if self._is_translating or not self._meters.activity.is_on:
            return original(*args, **kwargs)
        with self, self._translating(True):
            return original(*args, **kwargs)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        __tracebackhide__ = True
        frame, kwargs = sys._getframe(1), kwargs or {}
        with self._translating(False):
            if callers.package_of(frame) == "pytest_flops" or not self._meters.activity.is_on:
                return func(*args, **kwargs)
            return self._call(func, args, kwargs, callers.is_models(frame))

    def _call(
        self, func: Callable[..., object], args: Sequence[object], kwargs: Kwargs, is_models: bool
    ) -> object:
        __tracebackhide__ = True
        name = getattr(func, "__name__", "")
        if args and isinstance(tensor := args[0], torch.Tensor):
            if name in _MOVES:
                return self._move(name, func, tensor, args[1:], kwargs, is_models)
            if name == "pin_memory":
                return tensor
        if func is compat.PARSE_MOVE:  # `Module.to` moves each tensor to the device that this gives
            return func(*args, **kwargs)
        device = kwargs.get("device")
        if _names_gpu(device):
            kwargs = {**kwargs, "device": CPU}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        result = call_as_on_gpu(name, func, args, kwargs)
        if is_models and not _names_gpu(device) and name != "__get__":
            operands = tensors_in((args, kwargs))
            if device is not None or all(map(self._is_on_host, operands)):
                self._put_on_host(result)
        return result

    def _move(
        self,
        name: str,
        func: Callable[..., object],
        tensor: torch.Tensor,
        args: Sequence[object],
        kwargs: Kwargs,
        is_models: bool,
    ) -> object:
        """A move between the host and the GPU is a copy, and one to the host waits for it."""
        __tracebackhide__ = True
        was_on_host = self._is_on_host(tensor)
        target = args[0] if args else kwargs.get("device", kwargs.get("dtype"))
        if name == "type" and target is None:
            kind = str(func(tensor))
            return kind.replace("torch.", "torch.cuda.") if is_models and not was_on_host else kind
        run: Callable[..., object] = func
        if name in ("cuda", "cpu"):
            to_host, args = name == "cpu", ()
            run, kwargs = torch.Tensor.to, {k: v for k, v in kwargs.items() if k != "device"}
        elif isinstance(target, torch.Tensor):
            to_host = self._is_on_host(target)
        elif name == "type" and not isinstance(target, torch.dtype):
            kind = target if isinstance(target, str) else str(target).split("'")[1]
            to_host, args, kwargs = ".cuda." not in kind, (kind.replace(".cuda.", "."),), {}
        elif _names_gpu(target):
            to_host = False
            args, kwargs = ((CPU, *args[1:]), kwargs) if args else (args, {**kwargs, "device": CPU})
        else:  # PyTorch's own code knows the GPU as "cpu"
            to_host = was_on_host or (is_models and isinstance(target, str | torch.device))
        result = run(tensor, *args, **kwargs)
        if to_host != was_on_host and result is tensor:
            result = tensor.to(CPU, copy=True)
        if to_host and not was_on_host and any(s.is_derived for s in self._storages(tensor)):
            self._meters.recorder.record_host_sync(self._meters.ownership.here())
        if to_host:
            self._put_on_host(result)
        return result


def _names_gpu(device: object) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")

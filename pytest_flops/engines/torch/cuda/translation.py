"""Telling the user's code that its tensors are on the GPU, and translating its requests back."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import compat as torch_compat
from pytest_flops.engines.torch.cuda import compat, gpu
from pytest_flops.engines.torch.cuda.gpu import CUDA, Gpu, names_gpu
from pytest_flops.engines.torch.forms import CPU, tensors_in

_Function = Callable[..., Any]
_Args = Sequence[Any]
_Kwargs = dict[str, Any]

_MOVES = frozenset({"to", "cuda", "cpu", "type", "type_as", "pin_memory"})
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_INDEXING = frozenset({"__getitem__", "__setitem__"})
_READS = frozenset({"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__format__"})


class Translation(TorchFunctionMode):
    """Sees each call before PyTorch does, and puts the CPU in place of the GPU that it names."""

    def __init__(self) -> None:
        self.is_gpu_default = False  # The user has called `torch.set_default_device("cuda")`.

    def install(self, patches: Patches) -> None:
        for name, answer in {"device": CUDA, "is_cuda": True, "is_cpu": False}.items():
            patches.set(torch.Tensor, name, _property(name, answer))
        patches.wrap(torch.Tensor, "get_device", _get_device)
        patches.wrap(torch, "set_default_device", self._set_default)
        patches.wrap(torch, "get_default_device", self._get_default)
        patches.callback(setattr, self, "is_gpu_default", False)
        compat.wrap_wrapper_tensors(patches, _on_cpu)
        torch_compat.wrap_backward_passes(patches, _while_shown)
        patches.wrap(torch.autograd.graph.saved_tensors_hooks, "__enter__", _on_saving_hooks)

    def _set_default(self, original: _Function, device: object) -> None:
        """PyTorch would put its own mode under ours, where its device is never translated."""
        self.is_gpu_default = gpu.current() is not None and names_gpu(device)
        if not self.is_gpu_default:
            original(device)
        elif any(hasattr(mode, "device") for mode in compat.function_modes()):
            original("cpu")  # Another device was the default.

    def _get_default(self, original: Callable[[], torch.device]) -> torch.device:
        device = original()
        if device.type != "cpu" or gpu.current() is None or not gpu.is_told(gpu.caller()):
            return device
        is_in_block = any(names_gpu(getattr(m, "device", None)) for m in compat.function_modes())
        return CUDA if self.is_gpu_default or is_in_block else device

    def __torch_function__(
        self, func: _Function, types: object, args: _Args = (), kwargs: _Kwargs | None = None
    ) -> object:
        __tracebackhide__ = True
        frame, kwargs, emulated = sys._getframe(1), kwargs or {}, gpu.current()
        while gpu.module_of(frame) == "torch.utils._device" and frame.f_back is not None:
            frame = frame.f_back  # The call has passed through a `with torch.device(...)`.
        if emulated is None or func is compat.PARSE_MOVE:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if gpu.is_ours(frame) and name != "pin_memory":  # `fake_mesh` passes the user's calls on.
            return _on_cpu(func, *args, **kwargs) if kwargs else func(*args)
        is_told = gpu.is_told(frame)
        tensor = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if tensor is not None and name in _MOVES:
            return _move(emulated, name, func, tensor, args[1:], kwargs, is_told)
        if tensor is not None and name in _READS and is_told:
            emulated.note_read(tensor)
        if tensor is not None and name in _INDEXING and _has_list(args[1]) and _is_on_gpu(tensor):
            emulated.synchronize()  # The list becomes a tensor, which is copied without overlap.
        on_host = self._place(kwargs, is_told, lambda: bool(tensors_in((args, kwargs))))
        if on_host is None and name in ("new_tensor", "__deepcopy__") and tensor is not None:
            on_host = emulated.is_on_host(tensor)
        if on_host is None:
            return func(*args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        with emulated.placing(on_host):
            result = _on_cpu(func, *args, **kwargs)
            if name in ("as_tensor", "asarray") and tensor is not None and result is tensor:
                return tensor.to(CPU, copy=emulated.is_on_host(tensor) != on_host)
        if name == "__deepcopy__":
            emulated.put(result, on_host)
        elif name in _FROM_DATA and not isinstance(args[-1] if args else None, torch.Tensor):
            emulated.made_from_data(result, on_host)
        return result

    def _place(
        self, kwargs: _Kwargs, is_told: bool, has_operands: Callable[[], bool]
    ) -> bool | None:
        """Say whether a call's result is on the host. None leaves that to its operands."""
        device = kwargs.get("device")
        if names_gpu(device):
            return False
        if kwargs.get("pin_memory"):
            return True
        if device is not None:  # PyTorch's own code knows the GPU by the name "cpu".
            return True if is_told else None
        if not (is_told or self.is_gpu_default) or has_operands():
            return None
        return not self.is_gpu_default


MODE = Translation()


def is_translating() -> bool:
    """PyTorch takes a mode off its stack while the mode passes a call on."""
    return MODE in compat.function_modes()


def shown() -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if is_translating() else MODE


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Nothing is translated in the block, and every tensor says that it is on the CPU."""
    modes = compat.function_modes()
    compat.set_function_modes([mode for mode in modes if mode is not MODE])
    try:
        yield
    finally:
        compat.set_function_modes(modes)


def _has_list(index: object) -> bool:
    items = index if type(index) is tuple else (index,)
    return any(type(item) is list and item and type(item[0]) is int for item in items)


def _on_cpu(func: _Function, /, *args: object, **kwargs: object) -> Any:
    __tracebackhide__ = True
    if names_gpu(kwargs.get("device")) and gpu.current() is not None:
        kwargs["device"] = CPU
    return func(*args, **kwargs)


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    emulated = gpu.current()
    with compat.functions_paused():
        return emulated is not None and tensor.is_cpu and not emulated.is_on_host(tensor)


def _property(name: str, answer: object) -> property:
    real = getattr(compat.TENSOR_BASE, name).__get__

    def get(tensor: torch.Tensor) -> object:
        # A device is given out only where we would see it come back.
        is_told = gpu.is_told(sys._getframe(1)) and (name != "device" or is_translating())
        if is_told and _is_on_gpu(tensor):
            return answer
        with compat.functions_paused():
            return real(tensor)

    return property(get)


def _get_device(original: Callable[[torch.Tensor], int], tensor: torch.Tensor) -> int:
    return 0 if gpu.is_told(gpu.caller()) and _is_on_gpu(tensor) else original(tensor)


def _on_saving_hooks(original: _Function, hooks: Any) -> object:
    """Hooks such as those of `save_on_cpu` move tensors. A checkpoint's do not, and stay."""
    is_told = gpu.current() is not None and gpu.is_module_told(type(hooks).__module__)
    with Patches() as patches:
        for name in ("pack_hook", "unpack_hook") if is_told else ():
            patches.set(hooks, name, functools.partial(_while_shown, getattr(hooks, name)))
        return original(hooks)


def _while_shown(original: _Function, /, *args: object, **kwargs: object) -> object:
    """Call the model's code from inside a call of PyTorch, as a backward pass or a hook does."""
    __tracebackhide__ = True
    with shown() if gpu.current() else contextlib.nullcontext():
        return original(*args, **kwargs)


def _move(
    emulated: Gpu,
    name: str,
    func: _Function,
    tensor: torch.Tensor,
    args: _Args,
    kwargs: _Kwargs,
    is_told: bool,
) -> object:
    """A move between the host and the GPU is a copy, although both are the CPU underneath."""
    __tracebackhide__ = True
    was_on_host = emulated.is_on_host(tensor)
    target = args[0] if args else kwargs.get("device", kwargs.get("dtype"))
    if name == "type" and target is None:
        kind = str(func(tensor))
        return kind.replace("torch.", "torch.cuda.") if is_told and not was_on_host else kind
    if name == "pin_memory":
        to_host, func, args, kwargs = True, torch.Tensor.clone, (), {}
    elif name in ("cuda", "cpu"):
        is_non_blocking = bool(args[1] if len(args) > 1 else kwargs.get("non_blocking"))
        layout = kwargs.get("memory_format", torch.preserve_format)
        to_host, func, args = name == "cpu", torch.Tensor.to, (CPU,)
        kwargs = {"non_blocking": is_non_blocking, "memory_format": layout}
    elif isinstance(target, torch.Tensor):
        to_host = emulated.is_on_host(target)
    elif name == "type" and not isinstance(target, torch.dtype):
        kind = target if isinstance(target, str) else str(target).split("'")[1]
        to_host, args, kwargs = ".cuda." not in kind, (kind.replace(".cuda.", "."),), {}
    elif names_gpu(target):
        to_host = False
        args, kwargs = ((CPU, *args[1:]), kwargs) if args else (args, {**kwargs, "device": CPU})
    else:  # PyTorch's own code knows the GPU by the name "cpu".
        to_host = was_on_host or (is_told and isinstance(target, str | torch.device))
    if to_host == was_on_host:
        return func(tensor, *args, **kwargs)
    with emulated.placing(to_host):
        result = func(tensor, *args, **kwargs)
        if result is not tensor:
            return result
        is_non_blocking = kwargs.get("non_blocking") or any(arg is True for arg in args)
        return tensor.to(CPU, non_blocking=bool(is_non_blocking), copy=True)

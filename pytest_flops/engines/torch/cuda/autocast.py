"""`autocast("cuda")` without a GPU.

CUDA's autocast casts only CUDA tensors. So its switch is wired to the CPU's, and while that is on,
each operator is first tried on empty CUDA tensors, to see which casts PyTorch gives it there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytest_flops.common import nest
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import compat as torch_compat
from pytest_flops.engines.torch.cuda import compat, gpu
from pytest_flops.engines.torch.rules.whole_calls import RECURRENT

_Function = Callable[..., object]


class Autocast:
    """Makes CUDA's autocast state and the CPU's one and the same, so checkpoints restore it."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        # Autocast casts each weight once, and keeps the copy until its outermost block ends.
        self._casts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._on_cpu: dict[torch_compat.OpOverload, _Function] | None = None

    def install(self) -> None:
        patches = self._patches
        patches.callback(self._casts.clear)
        patches.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        if torch.is_autocast_enabled("cpu"):
            self._register()
        patches.wrap(torch.autocast, "__init__", self._on_init)
        for name in ("is_autocast_enabled", "set_autocast_enabled", "set_autocast_dtype"):
            patches.wrap(torch, name, _for_cpu)
        patches.wrap(torch, "get_autocast_dtype", _dtype)
        patches.wrap(torch, "get_autocast_gpu_dtype", _dtype_of_gpu)
        patches.wrap(torch, "clear_autocast_cache", self._clear_cache)
        compat.wrap_input_casts(patches, _on_input_cast)

    def _register(self) -> None:
        """Replace the CPU's autocast kernels. That is slow, so it waits for a first use."""
        if self._on_cpu is None:
            self._on_cpu = compat.cpu_autocast_kernels()
            kernels = {op: functools.partial(self._call, op) for op in compat.autocast_operators()}
            kernels |= {op: functools.partial(_call_recurrent, op) for op in RECURRENT}
            compat.register_kernels(self._patches, kernels, "AutocastCPU")

    def _on_init(
        self,
        original: Callable[..., None],
        cast: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        """PyTorch would look for a GPU, warn, and turn autocast off."""
        is_emulated = _is_emulated(device_type)
        original(cast, device_type, dtype, enabled and not is_emulated, cache_enabled)
        if is_emulated:
            compat.enable_autocast(cast, enabled)
        if enabled and gpu.current() is not None:
            self._register()

    def _clear_cache(self, original: Callable[[], None]) -> None:
        self._casts.clear()
        original()

    def _call(self, op: Any, keys: object, /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        on_cpu = self._on_cpu if gpu.current() is None else None
        if on_cpu and op in on_cpu:  # The call is another thread's, or a count's for no device.
            return on_cpu[op](keys, *args, **kwargs)
        if on_cpu or not compat.has_cuda_autocast(op):
            # Autocast stays on for the operators that this one is made of.
            return op.redispatch(compat.below_cpu_autocast(keys), *args, **kwargs)
        with compat.without_cpu_autocast():
            op, arguments = _as_cast_on_gpu(op, args, kwargs)
            args, kwargs = nest.mapped(self._cast, arguments, _Probe)
            return op(*args, **kwargs)

    def _cast(self, probe: _Probe) -> torch.Tensor:
        tensor, dtype = probe.source, probe.dtype
        if tensor.dtype == dtype:
            return tensor
        is_weight = tensor.requires_grad and tensor.is_leaf and not compat.is_view(tensor)
        is_kept = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not (is_weight and is_kept and tensor.dtype == torch.float32):
            return tensor.to(dtype)
        if id(tensor) not in self._casts:
            with torch.enable_grad():  # The copy may be used again where gradients are on.
                self._casts[id(tensor)] = tensor, tensor.to(dtype)
        return self._casts[id(tensor)][1]


def _call_recurrent(op: Any, keys: object, /, *args: object, **kwargs: object) -> object:
    """Run a recurrent layer in float16, whatever autocast's dtype, as AutocastRNN.cpp does.

    That cast belongs to cuDNN's operator, which a probe cannot reach without a GPU.
    """
    __tracebackhide__ = True
    if gpu.current() is None or not torch.backends.cudnn.enabled:
        return op.redispatch(compat.below_cpu_autocast(keys), *args, **kwargs)

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.half() if tensor.dtype in (torch.float32, torch.bfloat16) else tensor

    with compat.without_cpu_autocast():
        return op(*nest.mapped(cast, args, torch.Tensor), **kwargs)


class _Reached(Exception):
    """Carries the call that autocast has passed on: its operator, arguments and keywords."""


class _Probe(torch.Tensor):
    """An empty CUDA tensor that stands for an operand, and needs no GPU."""

    source: torch.Tensor
    __torch_function__ = torch_compat.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, source: torch.Tensor, dtype: torch.dtype | None = None) -> _Probe:
        probe: _Probe = torch_compat.make_wrapper(
            cls, (0,), dtype=dtype or source.dtype, device=gpu.CUDA
        )
        probe.source = source
        return probe

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: object, types: object, args: Sequence[Any] = (), kwargs: object = None
    ) -> object:
        if func is torch.ops.aten.to.dtype:
            return cls.of(args[0].source, args[1])
        raise _Reached(func, (args, kwargs or {}))


def _as_cast_on_gpu(op: Any, args: Sequence[object], kwargs: dict[str, object]) -> tuple[Any, Any]:
    """Return the operator that CUDA's autocast would call, and its arguments as probes."""
    __tracebackhide__ = True
    probes, keywords = nest.mapped(_Probe.of, (args, kwargs), torch.Tensor)
    before = _get_dtype("cuda")
    _set_dtype("cuda", _get_dtype("cpu"))
    try:
        with compat.functions_paused(), torch_compat.modes_paused(), compat.only_cuda_autocast():
            op(*probes, **keywords)
    except _Reached as reached:
        return reached.args[0], reached.args[1]
    finally:
        _set_dtype("cuda", before)
    raise AssertionError(f"{op} has no tensor operand.")


_get_dtype, _set_dtype = torch.get_autocast_dtype, torch.set_autocast_dtype


def _is_emulated(device_type: object) -> bool:
    return device_type == "cuda" and gpu.current() is not None


def _for_cpu(original: _Function, *args: object, **kwargs: object) -> object:
    values = (*args, *kwargs.values())
    device_type, *rest = values if values and isinstance(values[0], str) else ("cuda", *values)
    return original("cpu", *rest) if _is_emulated(device_type) else original(*args, **kwargs)


def _dtype(original: Callable[[str], torch.dtype], device_type: str) -> torch.dtype:
    is_on = _is_emulated(device_type) and torch.is_autocast_enabled("cpu")
    return original("cpu" if is_on else device_type)


def _dtype_of_gpu(original: Callable[[], torch.dtype]) -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if _is_emulated("cuda") else original()


def _on_input_cast(
    original: _Function, value: object, device_type: str, dtype: torch.dtype
) -> object:
    return original(value, "cpu" if _is_emulated(device_type) else device_type, dtype)

"""`autocast("cuda")` without a GPU: the CPU's autocast, corrected to CUDA's lists of operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from pytest_flops.common import nest
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.activity import Activity


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The lists of ATen/autocast_mode.h that the CPU's lack, by the names of the Python functions.
_IN_FLOAT32 = _names(
    "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow __pow__ "
    "__rpow__ __rdiv__ softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm "
    "nuclear_norm cosine_similarity dist pdist renorm logsumexp interpolate normalize"
)
_TO_FLOAT32 = _names(
    "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum norm"
)
_IN_LOW_PRECISION = _names(
    "addmv addr mv einsum chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell "
    "rnn_relu_cell lstm gru rnn_tanh rnn_relu"
)
_IN_WIDEST = _names("addcdiv addcmul atan2 bilinear cross dot vdot index_put tensordot scatter_add")
_HALVES = (torch.float16, torch.bfloat16)


class CudaAutocast:
    """Makes CUDA's autocast state and the CPU's one and the same, so checkpoints restore it."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity

    def install(self, patches: Patches) -> None:
        patches.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        patches.wrap(torch.autocast, "__init__", self._on_init)
        for name in ("is_autocast_enabled", "set_autocast_enabled", "set_autocast_dtype"):
            patches.wrap(torch, name, self._for_cpu)
        patches.wrap(torch, "get_autocast_dtype", self._dtype)
        patches.wrap(torch, "get_autocast_gpu_dtype", self._dtype_of_gpu)
        compat.wrap_input_casts(patches, self._on_cast)

    def _on_init(
        self,
        original: Callable[..., None],
        cast: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        """PyTorch would look for a GPU, warn and turn it off."""
        is_ours = self._activity.is_on and device_type == "cuda"
        original(cast, device_type, dtype, enabled and not is_ours, cache_enabled)
        if is_ours:
            compat.enable_autocast(cast, enabled)

    def _for_cpu(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if self._activity.is_on:
            args = (*args, *kwargs.values())
            device, *rest = args if args and isinstance(args[0], str) else ("cuda", *args)
            return original("cpu" if device == "cuda" else device, *rest)
        return original(*args, **kwargs)

    def _dtype(self, original: Callable[[str], torch.dtype], device_type: str) -> torch.dtype:
        is_ours = self._activity.is_on and device_type == "cuda"
        return original("cpu" if is_ours and torch.is_autocast_enabled("cpu") else device_type)

    def _dtype_of_gpu(self, original: Callable[[], torch.dtype]) -> torch.dtype:
        return torch.get_autocast_dtype("cuda") if self._activity.is_on else original()

    def _on_cast(
        self, original: Callable[..., object], value: object, device_type: str, dtype: torch.dtype
    ) -> object:
        is_ours = self._activity.is_on and device_type == "cuda"
        return original(value, "cpu" if is_ours else device_type, dtype)


def call_as_on_gpu(
    name: str, func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Call a PyTorch function in the precision that CUDA's autocast would give it."""
    __tracebackhide__ = True
    if not torch.is_autocast_enabled("cpu") or kwargs.get("out") is not None:
        return func(*args, **kwargs)
    dtypes = [tensor.dtype for tensor in nest.leaves((args, kwargs), torch.Tensor)]
    if name in _TO_FLOAT32:
        has_dtype = any(isinstance(item, torch.dtype) for item in (*args, *kwargs.values()))
        if dtypes and dtypes[0] in _HALVES and not has_dtype:
            kwargs = {**kwargs, "dtype": torch.float32}
    elif name in _IN_FLOAT32 or (name in _IN_WIDEST and torch.float32 in dtypes):
        args, kwargs = _cast((args, kwargs), torch.float32)
    elif name in _IN_LOW_PRECISION:
        args, kwargs = _cast((args, kwargs), torch.get_autocast_dtype("cpu"))
    elif _is_cast_only_on_cpu(name):
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs)
    return func(*args, **kwargs)


def _cast(
    arguments: tuple[Sequence[object], dict[str, object]], dtype: torch.dtype
) -> tuple[Sequence[object], dict[str, object]]:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.dtype in (*_HALVES, torch.float32) else tensor

    args, kwargs = nest.mapped(cast, arguments, torch.Tensor)
    return args, kwargs


@functools.cache
def _is_cast_only_on_cpu(name: str) -> bool:
    if name == "pad":  # which becomes a reflection or a replication further down
        return True
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    ops = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    on_cpu, on_gpu = (
        any(compat.has_kernel(op, key) for op in ops) for key in ("AutocastCPU", "AutocastCUDA")
    )
    return on_cpu and not on_gpu

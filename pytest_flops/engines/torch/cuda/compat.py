"""The private APIs of PyTorch that the emulation of a GPU needs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from packaging.version import Version
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from pytest_flops.engines.shared.patch_table import PatchTable
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.compat import DYNAMO, decompose, has_kernel

_C: Any = torch._C  # Its stubs lack most of these names.
_Function = Callable[..., object]

VERSION = Version(torch.__version__).release[:2]
attention_order: Callable[[], list[int]] = _C._get_sdp_priority_order
functions_paused: Callable[[], contextlib.AbstractContextManager[object]] = _C.DisableTorchFunction
# `Module.to` calls this to learn the device that it then moves each tensor to.
PARSE_MOVE = _C._nn._parse_to
TENSOR_BASE = _C.TensorBase


def function_modes() -> list[TorchFunctionMode]:
    """Return the function modes that will see the next call, from the bottom of the stack up."""
    length = _C._len_torch_function_stack() if _C._is_torch_function_mode_enabled() else 0
    return [_C._get_function_stack_at(index) for index in range(length)]


def set_function_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in function_modes():
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def wrap_wrapper_tensors(patches: Patches, around: _Function) -> None:
    """A tensor subclass names its device to this function, which function modes do not see."""
    make = torch.Tensor._make_wrapper_subclass
    method = staticmethod(functools.partial(around, make))
    patches.set(torch.Tensor, "_make_wrapper_subclass", method)


def allow_foreach_kernels(patches: Patches, cls: type) -> None:
    """Optimizers and gradient clipping take the foreach kernels only for listed tensor types."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        types = importlib.import_module(module)._foreach_supported_types
        types.append(cls)
        patches.callback(types.remove, cls)


def skip_random_tracker(patches: PatchTable) -> None:
    """DTensor warns that it cannot give each rank of a CPU mesh its own random numbers."""
    module = "torch.distributed.tensor._random"

    def install() -> None:
        patches.intercept(f"{module}.is_rng_supported_mesh", lambda original, mesh: False)

    patches.when_imported("torch.distributed.tensor", install)


def skip_compiling(patches: PatchTable, applies: Callable[[], bool]) -> None:
    """Compiled code runs eagerly while `applies()`, whatever stance the user has set."""

    def choose(original: _Function, callback: object) -> object:
        return None if applies() else original(callback)

    def install() -> None:
        patches.wrap(sys.modules[f"{DYNAMO}.eval_frame"], "_callback_from_stance", choose)

    patches.when_imported(DYNAMO, install)


def uses_tf32(is_convolution: bool) -> bool:
    """Newer versions have a second way to set this, and then refuse to answer in the first."""
    backends: Any = torch.backends
    if VERSION < (2, 9):
        return bool((backends.cudnn if is_convolution else backends.cuda.matmul).allow_tf32)
    precision = (backends.cudnn.conv if is_convolution else backends.cuda.matmul).fp32_precision
    return bool(precision == "tf32")


# The dispatcher


def is_faking() -> bool:
    """Return whether a FakeTensorMode is on, as it is while DTensor works out a result's shape."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def register_kernels(patches: Patches, kernels: Mapping[OpOverload, _Function], *keys: str) -> None:
    """Give ATen's operators these kernels at each dispatch key, over any that they have there.

    A kernel is given the call's dispatch keys, and then its arguments.
    """
    library = _C._dispatch_library("IMPL", "aten", "")
    patches.callback(library.reset)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of overridden kernels.
        for op, kernel in kernels.items():
            for key in keys:
                library.impl(op.name(), key, kernel, True)
            # The compiler's dispatcher remembers which key each call came to.
            op._dispatch_cache.clear()
            patches.callback(op._dispatch_cache.clear)


def run_in_parts(op: OpOverload, keys: object, *args: object) -> object:
    """This kernel runs PyTorch's own spelling of an operator in simpler ones."""
    if has_kernel(op, "CompositeImplicitAutograd"):
        return decompose(op, *args)
    return importlib.import_module("torch._decomp").decomposition_table[op](*args)


# Autocast


@functools.cache
def autocast_operators() -> list[OpOverload]:
    """Return the operators that autocast treats specially, on a GPU or on the CPU."""
    registered = _C._dispatch_get_registrations_for_dispatch_key
    names = sorted({*registered("AutocastCUDA"), *registered("AutocastCPU")})
    parts = (name.removeprefix("aten::").partition(".") for name in names if "aten::" in name)
    return [getattr(getattr(torch.ops.aten, name), which or "default") for name, _, which in parts]


def cpu_autocast_kernels() -> dict[OpOverload, _Function]:
    """Return the kernels that the CPU's autocast has now. Older versions cannot hand them out."""
    find = getattr(torch.library, "get_kernel", None)
    ops = (op for op in autocast_operators() if has_kernel(op, "AutocastCPU"))
    return {op: find(op, "AutocastCPU").call_boxed for op in ops} if find else {}


@functools.cache
def has_cuda_autocast(op: OpOverload) -> bool:
    return has_kernel(op, "AutocastCUDA")


def below_cpu_autocast(keys: Any) -> object:
    return keys & _C._dispatch_keyset_full_after(_C.DispatchKey.AutocastCPU)


def without_cpu_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastCPU))


def only_cuda_autocast() -> Any:
    """In the block, a call goes through CUDA's autocast and then straight to a tensor subclass."""
    return _C._ForceDispatchKeyGuard(*_autocast_keys())


@functools.cache
def _autocast_keys() -> tuple[object, object]:
    key, keys = _C.DispatchKey, _C.DispatchKeySet
    wanted = keys(key.AutocastCUDA) | keys(key.Python) | keys(key.PythonTLSSnapshot)
    return keys(key.Undefined), _C._dispatch_keyset_full() - wanted


def enable_autocast(cast: torch.autocast, is_enabled: bool) -> None:
    """Make a block of CUDA's autocast switch the CPU's."""
    cast.device, cast._enabled = "cpu", is_enabled


def wrap_input_casts(patches: Patches, around: _Function) -> None:
    """The casts of `custom_fwd` will go through `around(original, value, device_type, dtype)`."""
    patches.wrap(torch.amp.autocast_mode, "_cast", around)


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())

"""Making the dispatcher run the operators that it runs on a GPU, where a CPU runs others.

These hold without a device too, since memory is budgeted for an accelerator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pytest_flops.engines.torch.cuda import compat
from pytest_flops.engines.torch.intercept.wiring import Wiring
from pytest_flops.engines.torch.rules.registry import is_plain

_aten = torch.ops.aten
_Function = Callable[..., object]


def install(wiring: Wiring) -> None:
    for op, handler in {
        _aten.dropout.default: _dropout,
        _aten.softmax.int: functools.partial(_softmax, _aten._softmax.default),
        _aten.log_softmax.int: functools.partial(_softmax, _aten._log_softmax.default),
    }.items():
        wiring.composites.take_over(wiring.patches, op, handler)
    if hasattr(_aten, "_fused_rms_norm_backward"):
        # PyTorch takes this operator apart on every device for which it has no kernel.
        for op, keys in {
            _aten._fused_rms_norm.default: ("CPU", "Meta"),
            _aten._fused_rms_norm_backward.default: ("CPU",),
        }.items():
            kernel = functools.partial(compat.run_in_parts, op)
            compat.register_kernels(wiring.patches, {op: kernel}, *keys)


def _dropout(original: _Function, source: torch.Tensor, p: float, train: bool) -> object:
    """A GPU has one kernel for this, which keeps a byte for each element. In place it has none."""
    __tracebackhide__ = True
    if train and 0 < p < 1 and is_plain(source) and source.is_floating_point() and source.numel():
        return torch.native_dropout(source, p, train)[0]
    return original(source, p, train)


def _softmax(
    kernel: _Function,
    original: _Function,
    source: torch.Tensor,
    dim: int,
    dtype: torch.dtype | None = None,
) -> object:
    """A GPU reads float16 and writes float32 in one kernel. It does not do so for bfloat16."""
    __tracebackhide__ = True
    if source.dtype is torch.float16 and dtype is torch.float32 and is_plain(source):
        return kernel(source, dim, True)
    return original(source, dim, dtype)

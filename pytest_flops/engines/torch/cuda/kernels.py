"""Making the dispatcher run the operators that it runs on a GPU, where a CPU runs others.

Most of these hold without a device too, since memory is budgeted for an accelerator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_flops.engines.torch.cuda import compat
from pytest_flops.engines.torch.intercept.kernels import is_tracing
from pytest_flops.engines.torch.intercept.wiring import Wiring
from pytest_flops.engines.torch.rules.registry import is_plain

_aten = torch.ops.aten
_Function = Callable[..., object]


def install(wiring: Wiring) -> None:
    take_over = wiring.composites.take_over
    take_over(_aten.dropout.default, _dropout)
    take_over(_aten.softmax.int, functools.partial(_softmax, _aten._softmax.default))
    take_over(_aten.log_softmax.int, functools.partial(_softmax, _aten._log_softmax.default))
    settings = wiring.context.settings
    if settings.options.accelerator is not None and not settings.executes:  # A CPU cannot run them.
        take_over(_aten.lstm_cell.default, _lstm_cell)
        take_over(_aten.gru_cell.default, _gru_cell)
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
    if is_tracing() and not (train and p):
        # The compiler's own dropout makes this copy, which changes what its partitioner saves.
        return source.clone()
    return original(source, p, train)


def _lstm_cell(original: _Function, source: Any, state: Any, *weights: Any) -> object:
    """A GPU does all but the two products in one kernel, as ATen/native/RNN.cpp shows."""
    __tracebackhide__ = True
    gates = source @ weights[0].t(), state[0] @ weights[1].t()
    return _aten._thnn_fused_lstm_cell(*gates, state[1], *weights[2:])[:2]


def _gru_cell(original: _Function, source: Any, state: Any, *weights: Any) -> object:
    __tracebackhide__ = True
    gates = source @ weights[0].t(), state @ weights[1].t()
    return _aten._thnn_fused_gru_cell(*gates, state, *weights[2:])[0]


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

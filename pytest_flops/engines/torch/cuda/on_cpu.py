"""Really running an operator on the CPU, with the results that a GPU's kernel would give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytest_flops.common import nest
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.rules.operators import NoKnowledge, Operator
from pytest_flops.engines.torch.rules.registry import Call, is_plain

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}
_Function = Callable[..., Any]


def run_kernel(operator: Operator, args: Sequence[Any], kwargs: dict[str, object]) -> object:
    __tracebackhide__ = True
    adapter = _ADAPTERS.get(operator.name)
    if adapter is None or kwargs or not is_plain(args[0]) or compat.is_on_gpu(args[0]):
        return operator.func(*args, **kwargs)
    return adapter(operator.func, operator.call(args, kwargs, None, NoKnowledge()))


def run_in_any_dtype(operator: Operator, args: Sequence[Any], kwargs: dict[str, object]) -> object:
    """If the CPU's kernel refuses the call, it runs in a wider dtype and is converted back."""
    __tracebackhide__ = True
    try:
        return run_kernel(operator, args, kwargs)
    except RuntimeError as refusal:
        first = next(nest.leaves(args, torch.Tensor), None)
        if first is None or operator.written or not operator.is_builtin:
            raise
        # Mixtures of experts count tokens with `histc`, which takes integers only on a GPU.
        wide = torch.float64 if operator.name == "histc" else _WIDER.get(first.dtype)
        dtypes = {t.dtype for t in nest.leaves(args, torch.Tensor) if t.is_floating_point()}
        if wide is None or len(dtypes) > 1:  # Mixed dtypes are an error on a GPU too.
            raise
        try:
            result = operator.func(*_converted(args, {first.dtype: wide}), **kwargs)
        except RuntimeError:
            raise refusal from None
        back = {wide: first.dtype}
        if first.dtype is torch.float16:
            back[torch.complex64] = torch.complex32
        return _converted([result], back)[0]


def _converted(values: Sequence[object], dtypes: dict[torch.dtype, torch.dtype]) -> list[object]:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtypes.get(tensor.dtype, tensor.dtype))

    return list(nest.mapped(convert, list(values), torch.Tensor))


def _softmax(kernel: _Function, call: Call) -> object:
    source = call[0].float() if call["half_to_float"] else call[0]
    return kernel(source, call["dim"], False)


def _softmax_backward(kernel: _Function, call: Call) -> object:
    return kernel(*call.args[:3], call[0].dtype).to(call["input_dtype"])


def _dropout(kernel: _Function, call: Call) -> object:
    """This rounds as the CPU's own dropout does, so that watching a run does not change it."""
    if call["train"] is False or not 0 < call["p"] < 1:
        return kernel(*call.args)
    noise = torch.empty_like(call[0]).bernoulli_(1 - call["p"])
    mask = noise.bool()
    return call[0] * noise.div_(1 - call["p"]), mask


def _dropout_backward(kernel: _Function, call: Call) -> object:
    if not call["scale"]:
        return kernel(*call.args)
    return call[0] * call["mask"].to(call[0].dtype, copy=True).div_(1 / call["scale"])


def _log_sigmoid(kernel: _Function, call: Call) -> object:
    return kernel(call[0])[0], call[0].new_empty(0)


def _log_sigmoid_backward(kernel: _Function, call: Call) -> object:
    """The CPU's kernel reads a buffer from the forward pass, which a GPU does not keep."""
    return kernel(call[0], call[1], torch.ops.aten.log_sigmoid_forward(call[1])[1])


def _norm(kernel: _Function, call: Call) -> object:
    """A GPU keeps the statistics in float32 at least, and those of batch norm in eval mode too."""
    result, *statistics = kernel(*call.args)
    if call["training"] is False:
        statistics = [one.new_zeros(result.shape[1]) for one in statistics]
    return result, *(one.to(_WIDER.get(one.dtype, one.dtype)) for one in statistics)


def _norm_backward(kernel: _Function, call: Call) -> object:
    """The CPU's kernel wants the statistics in the dtype in which its forward pass made them."""
    candidates = (call[name] for name in ("weight", "bias", "running_mean", "input"))
    dtype = next(one for one in candidates if one is not None).dtype
    statistics = ("mean", "rstd", "save_mean", "save_invstd")
    return kernel(
        *(
            arg.to(dtype) if name in statistics and arg is not None else arg
            for (name, _), arg in zip(call.parameters, call.args, strict=False)
        )
    )


_ADAPTERS: dict[str, Callable[[_Function, Call], object]] = {
    **dict.fromkeys(("_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _softmax_backward),
    "log_sigmoid_forward": _log_sigmoid,
    "log_sigmoid_backward": _log_sigmoid_backward,
    "native_dropout": _dropout,
    "native_dropout_backward": _dropout_backward,
    **dict.fromkeys(("native_layer_norm", "native_batch_norm"), _norm),
    **dict.fromkeys(("native_layer_norm_backward", "native_batch_norm_backward"), _norm_backward),
}

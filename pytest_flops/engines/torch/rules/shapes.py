"""Output shapes without arithmetic: PyTorch's meta kernels, and ours where those fall short."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from pytest_flops.common import nest
from pytest_flops.engines.torch.forms import Form
from pytest_flops.engines.torch.rules.operators import NoKnowledge, Operator
from pytest_flops.engines.torch.rules.registry import Call, is_plain, is_sparse

_SMALL_ENOUGH_TO_TRY = 1 << 22
_DENSE_FROM_SPARSE = frozenset({"mm", "addmm", "bmm", "mv", "addmv", "_sparse_addmm"})


class ShapeNeedsValues(Exception):
    """The outputs cannot be told from the operands' shapes."""


def infer(operator: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    """Return a meta tensor for each tensor operand, in order, and the operator's result
    for them.
    """
    tensors = list(nest.leaves((args, kwargs), torch.Tensor))
    for tensor in tensors:
        if not (is_plain(tensor) or (is_sparse(tensor) and operator.name in _DENSE_FROM_SPARSE)):
            raise ShapeNeedsValues
    try:
        twins, result = _run_on("meta", operator, args, kwargs)
    except Exception as error:
        if operator.reads_values or isinstance(error, NotImplementedError) or _blames_meta(error):
            raise ShapeNeedsValues from error
        if not operator.is_builtin or sum(t.numel() for t in tensors) > _SMALL_ENOUGH_TO_TRY:
            raise
    else:
        if any(t.layout != torch.strided for t in nest.leaves(result, torch.Tensor)):
            raise ShapeNeedsValues
        return twins, result
    # The meta kernel has refused the call. The real kernel may accept it, and if it does not, its
    # error is the one that users know.
    return _run_on("cpu", operator, args, kwargs)


def _blames_meta(error: Exception) -> bool:
    return any(word in str(error).lower() for word in ("meta", "fake impl", "data-dependent"))


def _run_on(device: str, operator: Operator, args: Any, kwargs: Any) -> tuple[list[Any], Any]:
    twins = []

    def twin(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [twin(part) for part in item]
        if not isinstance(item, torch.Tensor):
            return torch.device(device) if isinstance(item, torch.device) else item
        if is_sparse(item):
            twins.append(torch.empty(item.shape, dtype=item.dtype, device=device))
        else:
            twins.append(Form.of(item).on(device))
        if device != "meta":
            twins[-1].untyped_storage().fill_(0)  # type: ignore[attr-defined]
        return twins[-1]

    args, kwargs = twin(args), {name: twin(item) for name, item in kwargs.items()}
    if any(name == "device" for name, _ in operator.parameters[len(args) :]):
        kwargs["device"] = torch.device(device)
    for unusable in ("pin_memory", "generator"):
        if kwargs.get(unusable):
            kwargs[unusable] = None
    if device == "meta" and operator.is_pointwise and _is_plainly_laid_out(twins, kwargs):
        return twins, _pointwise(operator, twins, args, kwargs)
    is_functional = not operator.written and "dtype" not in str(operator.func)
    ours = _OWN_KERNELS.get(operator.name) if device == "meta" and is_functional else None
    call = operator.call(args, kwargs, None, NoKnowledge())
    result = ours(call) if ours else operator.func(*args, **kwargs)
    if operator.is_builtin and (wanted := call["output_mask"]) and len(wanted) == len(result):
        # Some meta kernels also make the gradients that nobody asked for.
        result = tuple(one if asked else None for one, asked in zip(result, wanted, strict=True))
    return twins, result


def _is_plainly_laid_out(tensors: list[Any], kwargs: dict[str, Any]) -> bool:
    is_simple = bool(tensors) and all(type(item) in nest.ATOMS for item in kwargs.values())
    return is_simple and all(tensor.is_contiguous() for tensor in tensors)


def _pointwise(operator: Operator, tensors: list[Any], args: Any, kwargs: Any) -> Any:
    """Work out an elementwise result, since the meta kernels for these are slow Python.

    The dtype comes from a real call on single elements.
    """
    shape = torch.broadcast_tensors(*tensors)[0].shape
    samples = [
        torch.ones((1,) * arg.ndim, dtype=arg.dtype, device="cpu")
        if isinstance(arg, torch.Tensor)
        else arg
        for arg in args
    ]
    try:
        sample = operator.func(*samples, **kwargs)
    except RuntimeError:  # Perhaps only the CPU lacks this dtype.
        sample = None
    if sample is samples[0] and shape == args[0].shape:
        return args[0]
    if operator.written or not isinstance(sample, torch.Tensor):
        return operator.func(*args, **kwargs)
    return torch.empty(shape, dtype=sample.dtype, device="meta")


def _addmm(call: Call) -> Any:
    product = torch.mm(call[1], call[2])
    call[0].expand(product.shape)  # This raises if the bias does not fit.
    return product


def _convolution(call: Call) -> Any:
    return _in_layout_of(call, torch.ops.aten.convolution(*call.args))


def _convolution_backward(call: Call) -> Any:
    *gradients, bias = torch.ops.aten.convolution_backward(*call.args)
    return *(None if one is None else _in_layout_of(call, one) for one in gradients), bias


def _in_layout_of(call: Call, result: torch.Tensor) -> torch.Tensor:
    """The meta kernels of convolutions may ignore `channels_last`."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(result.ndim)
    operands = (call["input"], call["weight"]) if layout else ()
    if any(t.is_contiguous(memory_format=layout) and not t.is_contiguous() for t in operands):
        return torch.empty_like(result, memory_format=layout)
    return result


def _grouped_product(call: Call) -> Any:
    # The meta kernel takes bfloat16 alone.
    left, right = call[0], call[1]
    shape = left.shape[-2], right.shape[-1]
    if left.ndim == right.ndim:
        shape = (left if left.ndim == 3 else call["offs"]).shape[:1] + shape
    return torch.empty(shape, dtype=call["out_dtype"] or left.dtype, device="meta")


def _ctc_loss(call: Call) -> Any:
    if isinstance(call["target_lengths"], torch.Tensor):
        raise NotImplementedError
    steps, batch, _ = call[0].shape
    longest = max(call["target_lengths"], default=0)
    return call[0].new_empty(batch), call[0].new_empty(batch, steps, 2 * longest + 1)


def _margin_loss(call: Call) -> Any:
    return call[0].new_empty(() if call["reduction"] else call[0].shape[:-1])


def _int4_product(call: Call) -> torch.Tensor:
    """Each device packs the weight its own way, but the scales have a column for each output."""
    source: torch.Tensor = call[0]
    return source.new_empty(source.shape[0], call["qScaleAndZeros"].shape[1])


def _lstm_cell(call: Call) -> tuple[torch.Tensor, ...]:
    """The meta kernel fails without biases."""
    return tuple(call[name].new_empty(call[name].shape) for name in ("cx", "cx", "input_gates"))


def _cudnn_attention(call: Call) -> tuple[object, ...]:
    query, seed = call["query"], call["query"].new_empty((), dtype=torch.int64)
    output = query.new_empty(*query.shape[:-1], call["value"].shape[-1])
    sums = query.new_empty(*query.shape[:-1], 1, dtype=torch.float32)
    return output, sums, None, None, call["max_q"], call["max_k"], seed, seed.clone(), None


def _attention_backward(call: Call) -> tuple[torch.Tensor, ...]:
    return tuple(torch.empty_like(call[name]) for name in ("query", "key", "value"))


def _gru_cell(call: Call) -> tuple[torch.Tensor, ...]:
    batch, units = call["hx"].shape
    return call["hx"].new_empty(batch, units), call["hx"].new_empty(batch, 5 * units)


def _gru_cell_backward(call: Call) -> tuple[torch.Tensor | None, ...]:
    new, (batch, units) = call[0].new_empty, call[0].shape
    biases = (new(3 * units) if call["has_bias"] else None for _ in range(2))
    return new(batch, 3 * units), new(batch, 3 * units), new(batch, units), *biases


_OWN_KERNELS: dict[str, Callable[[Call], Any]] = {
    "_weight_int4pack_mm": _int4_product,
    "_cudnn_attention_forward": _cudnn_attention,
    "_cudnn_attention_backward": _attention_backward,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    # A GPU keeps no buffer for the backward pass, where a CPU keeps one number for each element.
    "log_sigmoid_forward": lambda call: (torch.empty_like(call[0]), call[0].new_empty(0)),
    "log_sigmoid_backward": lambda call: torch.empty_like(call["self"]),
    "_grouped_mm": _grouped_product,
    "addmm": _addmm,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "_sparse_addmm": _addmm,
    "_ctc_loss": _ctc_loss,
    "multi_margin_loss": _margin_loss,
    "multi_margin_loss_backward": lambda call: torch.empty_like(call["self"]),
    "multilabel_margin_loss_backward": lambda call: torch.empty_like(call["self"]),
    "_ctc_loss_backward": lambda call: torch.empty_like(call["log_probs"]),
    "_embedding_bag_backward": lambda call: call[0].new_empty(
        call["num_weights"], call[0].shape[1]
    ),
    "geqrf": lambda call: (
        torch.empty_like(call[0]),
        call[0].new_empty(*call[0].shape[:-2], min(call[0].shape[-2:])),
    ),
}


def size_bound(items: Any) -> int:
    """Return a cheap upper bound on the elements of an operator's result, from its arguments."""
    bound = 1
    for item in items:
        if isinstance(item, torch.Tensor):
            bound *= max(item.numel(), 1)
        elif isinstance(item, list | tuple):
            bound *= size_bound(item)
        elif isinstance(item, int | float) and 1 < abs(item) < math.inf:
            bound *= math.ceil(abs(item))
    return bound

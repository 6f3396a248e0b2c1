"""Matrix products in every spelling."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from pytest_flops.costs import formulas
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.rules.gradients import product_and_bias
from pytest_flops.engines.torch.rules.registry import Call, Fused, each_operand, is_sparse, rule
from pytest_flops.model.operation import Work

_TWO_IN_AN_ELEMENT = getattr(torch, "float4_e2m1fn_x2", None)


def _row_length(left: torch.Tensor) -> int:
    return left.shape[-1] * (2 if left.dtype == _TWO_IN_AN_ELEMENT else 1)


def _product(left: Any, right: Any) -> Work:
    """The operands have the same batch shape, as they do for every kernel below `matmul`."""
    rows = left.shape[-2] if left.ndim > 1 else 1
    columns = right.shape[-1] if right.ndim > 1 else 1
    is_complex = left.is_complex()
    if is_sparse(left) and is_sparse(right):  # Each stored value meets an average row.
        met = compat.stored_values(left) * compat.stored_values(right) // max(left.shape[-1], 1)
        return formulas.product(met, 1, is_complex)
    if is_sparse(left):
        return formulas.product(compat.stored_values(left), columns, is_complex)
    if is_sparse(right):
        return formulas.product(compat.stored_values(right), rows, is_complex)
    return formulas.product(math.prod(left.shape[:-1]) * columns, _row_length(left), is_complex)


def _nested(left: torch.Tensor, result: torch.Tensor) -> Work:
    """Each component of a nested tensor has its own contracted length."""
    if not left.is_nested:
        return formulas.product(result.numel(), left.shape[-1], left.is_complex())
    pieces = zip(result.unbind(), left.unbind(), strict=True)
    terms = sum(out.numel() * piece.shape[-1] for out, piece in pieces)
    return formulas.product(terms, 1, left.is_complex())


# Only nested tensors have kernels of these names.
rule("matmul")(lambda call: _nested(call[0], call.out))
rule("matmul_backward")(lambda call: _nested(call["self"], call["grad"]).times(sum(call["mask"])))


def _multiply(first: int, call: Call) -> Work | Fused:
    """The factors are the arguments at `first` and after it. One before them is an addend."""
    left, right = call[first], call[first + 1]
    if left.is_nested or right.is_nested:
        return _nested(left, call.out)
    added = call.out.numel() if first and call["beta"] != 0 else 0
    work = _product(left, right)
    if right.ndim == 1 or is_sparse(left) or is_sparse(right):
        # Autograd computes these gradients with elementwise or dense kernels, which would be
        # miscounted.
        return each_operand(work, left, right, extra=added)
    return work.plus(formulas.elementwise(added))


rule("""
    mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2 hspmm _sparse_sparse_matmul
    _sparse_mm_reduce_impl
""")(functools.partial(_multiply, 0))
rule("addmm baddbmm addbmm addmv _addmm_activation _sparse_addmm sspaddmm _scaled_addmm")(
    functools.partial(_multiply, 1)
)


@rule("sparse_sampled_addmm")
def _sampled(call: Call) -> Fused:
    work = formulas.product(compat.stored_values(call[0]), call[1].shape[-1])
    return each_operand(work, call[1], call[2])


def _two_of_four(dense: str, dim: int, addend: str, call: Call) -> Work:
    """A 2:4 sparse operand stores half of its values, however they are packed."""
    added = 0 if call[addend] is None or call["beta"] == 0 else call.out.numel()
    work = formulas.product(call.out.numel(), call[dense].shape[dim] // 2)
    return work.plus(formulas.elementwise(added))


rule("_sparse_semi_structured_mm _sparse_semi_structured_addmm")(
    functools.partial(_two_of_four, "mat2", 0, "input")
)
rule("_sparse_semi_structured_linear")(functools.partial(_two_of_four, "input", -1, "bias"))
rule("_cslt_sparse_mm")(functools.partial(_two_of_four, "dense_B", 0, "bias"))


@rule("_foreach_mm")
def _for_each(call: Call) -> Work:
    return functools.reduce(Work.plus, map(_product, call[0], call[1]))


@rule("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def _grouped(call: Call) -> Work:
    left, right = call[0], call[1]
    # A 2-d operand is split between the groups, so each of its rows meets one of them.
    groups = left.shape[0] if left.ndim == right.ndim == 3 else 1
    return formulas.product(groups * left.shape[-2] * right.shape[-1], _row_length(left))


WITH_PACKED_WEIGHTS = """
    _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit
    _weight_int4pack_mm_with_scales_and_zeros _mixed_dtypes_linear quantized::matmul
    quantized::linear quantized::linear_relu quantized::linear_leaky_relu quantized::linear_tanh
    quantized::linear_dynamic quantized::linear_relu_dynamic quantized::linear_dynamic_fp16
    quantized::linear_relu_dynamic_fp16 quantized::linear_dynamic_fp16_unpacked_weight
    quantized::int4mm_packed_weight_cpu quantized::linear_with_input_q_dq_qweight_dq_output_fp32
    quantized::linear_with_input_q_dq_qweight_dq_relu_output_fp32 onednn::qlinear_pointwise
    onednn::linear_dynamic_fp16 onednn::linear_relu_dynamic_fp16 mkl::_mkl_linear
    mkldnn::_linear_pointwise _quantized::linear _quantized::linear_dynamic
    _quantized::wrapped_quantized_linear _quantized::_wrapped_quantized_linear_prepacked
    _quantized::wrapped_fbgemm_linear_fp16_weight
"""


@rule(WITH_PACKED_WEIGHTS)
def _packed_weights(call: Call) -> Work:
    return formulas.product(call.out.numel(), call[0].size(-1))


@rule("linear mkldnn_linear")
def _linear(call: Call) -> Work | Fused:
    work = formulas.product(call.out.numel(), call[0].size(-1))
    cost = product_and_bias(work, call[0], call[1], call[2], call.out.numel())
    return cost.forward if call[0].is_nested else cost


@rule("linear_backward")
def _linear_backward(call: Call) -> Work:
    for_input, for_weight, for_bias = call["output_mask"]
    outputs = call["grad_output"].numel()
    work = formulas.product(outputs, call["weight"].shape[-1]).times(for_input + for_weight)
    return work.plus(formulas.elementwise(outputs * for_bias))


@rule("_trilinear")
def _bilinear(call: Call) -> Fused:
    """In `nn.Bilinear`, the first input is multiplied by the weight, and that by the second."""
    first, weight, second = call[0], call[1], call[2]
    inner = formulas.product(call.out.numel(), math.prod(weight.shape[1:]))
    outer = formulas.product(call.out.numel(), second.shape[-1])

    def backward(for_first: bool, for_weight: bool, for_second: bool) -> Work:
        through_inner = for_first or for_weight
        return inner.times(for_first + for_weight).plus(outer.times(through_inner + for_second))

    return Fused(inner.plus(outer), (first, weight, second), backward)


def linear_cross_entropy(call: Call) -> Fused:
    """The cost is that of the linear layer and the loss which the operator fuses."""
    logits = math.prod(call[0].shape[:-1]) * call[1].shape[0]
    work, softmax = formulas.product(logits, call[0].shape[-1]), formulas.FUSED["log_softmax"]
    return Fused(
        work.plus(formulas.elementwise(logits, softmax.forward)),
        (call[0], call[1]),
        lambda *needs: work.times(sum(needs)).plus(formulas.elementwise(logits, softmax.backward)),
    )


# PyTorch runs some cases of the next three functions as elementwise work, and some outer products
# as matrix products. A rule returns None where the kernels underneath already give the right count.


def tensordot(call: Call) -> Fused:
    left, right, left_dims, right_dims = call[0], call[1], call[2], call[3]
    contracted = math.prod(left.shape[dim] for dim in left_dims)
    right_contracted = math.prod(right.shape[dim] for dim in right_dims)
    outputs = left.numel() // max(contracted, 1) * (right.numel() // max(right_contracted, 1))
    if not left_dims:
        return each_operand(formulas.elementwise(outputs), left, right)
    return each_operand(formulas.product(outputs, contracted, left.is_complex()), left, right)


def vecdot(call: Call) -> Fused:
    terms = math.prod(torch.broadcast_shapes(call[0].shape, call[1].shape))
    work = formulas.product(terms, 1, call[0].is_complex())
    return each_operand(work, call[0], call[1])


def einsum(call: Call) -> Fused | None:
    """Charge a product of two operands whose contracted length is 1, and leave other cases."""
    terms, arrow, output = call[0].replace(" ", "").partition("->")
    operands = call[1]
    if len(operands) != 2 or terms.count(",") != 1:
        return None
    left, right = map(_label_sizes, terms.split(","), operands)
    shared = {label for label in left.keys() & right.keys() if isinstance(label, str)}
    contracted = shared - set(output)
    if not contracted or any(left[label] * right[label] != 1 for label in contracted):
        return None
    kept = [
        max(left.get(label, 1), right.get(label, 1))
        for label in left.keys() | right.keys()
        if not arrow or ("." if isinstance(label, int) else label) in output
    ]
    work = formulas.product(math.prod(kept), 1, operands[0].is_complex())
    return each_operand(work, *operands)


def _label_sizes(term: str, operand: Any) -> dict[str | int, int]:
    """Return the size of each label. Dims under an ellipsis are numbered from the right."""
    before, _, after = term.partition("...")
    unnamed = range(len(before) + len(after) - operand.ndim, 0)
    labels: list[str | int] = [*before, *unnamed, *after]
    return dict(zip(labels, operand.shape, strict=False))

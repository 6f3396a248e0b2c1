"""Fused activations, normalisations, losses and embedding bags."""

from __future__ import annotations

import functools

from pytest_flops.costs import formulas
from pytest_flops.costs.formulas import FUSED
from pytest_flops.engines.torch.rules.elementwise import arithmetic_on
from pytest_flops.engines.torch.rules.registry import Call, Fused, is_inexact, rule
from pytest_flops.model.operation import Work

# Each constant of `FUSED` is listed with its forward operators, and then its backward operators.
_PER_ELEMENT = {
    "softmax": (
        "_softmax _safe_softmax _masked_softmax _sparse_softmax softmax "
        "_nested_tensor_softmax_with_shape",
        "_softmax_backward_data _masked_softmax_backward _sparse_softmax_backward_data",
    ),
    "log_softmax": (
        "_log_softmax _sparse_log_softmax log_softmax",
        "_log_softmax_backward_data _sparse_log_softmax_backward_data",
    ),
    "silu": ("silu", "silu_backward"),
    "mish": ("mish", "mish_backward"),
    "softplus": ("softplus", "softplus_backward"),
    "log_sigmoid": ("log_sigmoid_forward", "log_sigmoid_backward"),
    "elu": ("elu celu", "elu_backward"),
    "hardsigmoid": ("hardsigmoid", "hardsigmoid_backward"),
    "hardswish": ("hardswish", "hardswish_backward"),
    "tanh": ("tanh", "tanh_backward"),
    "sigmoid": ("sigmoid", "sigmoid_backward"),
    "dropout": ("native_dropout _fused_dropout", "native_dropout_backward"),
    "mse_loss": ("mse_loss", "mse_loss_backward"),
    "huber_loss": ("huber_loss smooth_l1_loss", "huber_loss_backward smooth_l1_loss_backward"),
    "binary_cross_entropy": (
        "binary_cross_entropy binary_cross_entropy_with_logits",
        "binary_cross_entropy_backward",
    ),
    "margin_loss": (
        "soft_margin_loss multi_margin_loss multilabel_margin_loss_forward",
        "soft_margin_loss_backward multi_margin_loss_backward multilabel_margin_loss_backward",
    ),
}


def _forward(name: str, call: Call) -> Work:
    return arithmetic_on(call[0] if is_inexact(call[0]) else call.out, FUSED[name].forward)


def _backward(name: str, call: Call) -> Work:
    # A reduced loss's gradient is a scalar, so the larger operand gives the size.
    largest = max(
        filter(is_inexact, call.args[:2]), key=lambda tensor: tensor.numel(), default=None
    )
    return arithmetic_on(largest, FUSED[name].backward)


for _name, (_forward_ops, _backward_ops) in _PER_ELEMENT.items():
    rule(_forward_ops)(functools.partial(_forward, _name))
    rule(_backward_ops)(functools.partial(_backward, _name))


def _gelu_form(call: Call) -> str:
    return "gelu_tanh" if call["approximate"] == "tanh" else "gelu"


rule("gelu")(lambda call: _forward(_gelu_form(call), call))
rule("gelu_backward")(lambda call: _backward(_gelu_form(call), call))
rule("glu")(lambda call: arithmetic_on(call.out, FUSED["glu"].forward))
rule("glu_backward")(lambda call: arithmetic_on(call[0], FUSED["glu"].backward))


@rule("_prelu_kernel")
def _prelu(call: Call) -> Fused:
    both = arithmetic_on(call.out, FUSED["prelu"].backward).other
    forward = _forward("prelu", call)
    return Fused(forward, (call[0], call[1]), lambda *needs: Work(other=both * sum(needs) // 2))


@rule("_weight_norm_interface")
def _weight_norm(call: Call) -> Fused:
    whole = arithmetic_on(call[0], FUSED["weight_norm"].backward)
    scale = arithmetic_on(call[0], formulas.SCALE_GRADIENT)

    def backward(for_direction: bool, for_length: bool) -> Work:
        return whole if for_direction else scale.times(for_length)

    return Fused(_forward("weight_norm", call), (call[0], call[1]), backward)


rule("_prelu_kernel_backward")(functools.partial(_backward, "prelu"))
rule("_weight_norm_interface_backward")(functools.partial(_backward, "weight_norm"))


def _norm_backward(name: str, call: Call) -> Work:
    """Charge the norm's whole constant, less the gradients of a scale or shift that is frozen."""
    if call["output_mask"] is None:
        return _backward(name, call)
    for_input, for_scale, *rest = call["output_mask"]
    has_scale, for_shift = call["weight"] is not None, any(rest)
    # Only layer norm's kernel is told of its shift. The others have one if they have a scale.
    has_shift = call["bias"] is not None if name == "layer_norm" else has_scale and bool(rest)
    each = formulas.SCALE_GRADIENT * for_scale + formulas.SHIFT_GRADIENT * for_shift
    if for_input:
        each += FUSED[name].backward
        each -= formulas.SCALE_GRADIENT * has_scale + formulas.SHIFT_GRADIENT * has_shift
    return arithmetic_on(call["input"], each)


for _name, _operator in {
    "layer_norm": "native_layer_norm",
    "group_norm": "native_group_norm",
    "rms_norm": "_fused_rms_norm",
}.items():
    rule(_operator)(functools.partial(_forward, _name))
    rule(f"{_operator}_backward")(functools.partial(_norm_backward, _name))


def _batch_norm_form(call: Call) -> str:
    uses_running_statistics = any(call[flag] is False for flag in ("training", "train", "update"))
    return "batch_norm_eval" if uses_running_statistics else "batch_norm"


rule("""
    native_batch_norm _native_batch_norm_legit _batch_norm_with_update cudnn_batch_norm
    miopen_batch_norm _native_batch_norm_legit_functional _batch_norm_with_update_functional
""")(lambda call: _forward(_batch_norm_form(call), call))
rule("""
    native_batch_norm_backward batch_norm_backward cudnn_batch_norm_backward
    miopen_batch_norm_backward
""")(lambda call: _norm_backward(_batch_norm_form(call), call))
rule("_native_batch_norm_legit_no_training _batch_norm_no_update batch_norm_elemt")(
    functools.partial(_forward, "batch_norm_eval")
)
rule("batch_norm_backward_reduce")(functools.partial(_backward, "batch_norm_eval"))


# SyncBatchNorm splits each pass in two, around a collective. These are the other halves.
@rule("batch_norm_stats batch_norm_update_stats")
def _batch_statistics(call: Call) -> Work:
    return arithmetic_on(call[0], FUSED["batch_norm"].forward - FUSED["batch_norm_eval"].forward)


@rule("batch_norm_backward_elemt")
def _batch_statistics_backward(call: Call) -> Work:
    return arithmetic_on(call[0], FUSED["batch_norm"].backward - FUSED["batch_norm_eval"].backward)


@rule("batch_norm_gather_stats batch_norm_gather_stats_with_counts")
def _gathered_statistics(call: Call) -> Work:
    return arithmetic_on(call["mean"]).plus(arithmetic_on(call["invstd"]))


@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(call: Call) -> Work:
    return formulas.elementwise(call["target"].numel(), FUSED["nll_loss"].forward)


@rule("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(call: Call) -> Work:
    return formulas.elementwise(call["target"].numel(), FUSED["nll_loss"].backward)


@rule("_ctc_loss")
def _ctc_loss(call: Call) -> Work:
    return formulas.elementwise(call.result[1].numel(), FUSED["ctc_loss"].forward)


@rule("_ctc_loss_backward")
def _ctc_loss_backward(call: Call) -> Work:
    return formulas.elementwise(call["log_alpha"].numel(), FUSED["ctc_loss"].backward)


@rule("""
    _embedding_bag _embedding_bag_forward_only _embedding_bag_backward
    _embedding_bag_dense_backward quantized::embedding_bag_byte quantized::embedding_bag_4bit
    quantized::embedding_bag_byte_rowwise_offsets quantized::embedding_bag_4bit_rowwise_offsets
    quantized::embedding_bag_2bit_rowwise_offsets
""")
def _embedding_bag(call: Call) -> Work:
    width = (call.out if call["grad"] is None else call["grad"]).shape[-1]
    is_weighted = call["per_sample_weights"] is not None
    return formulas.elementwise(call["indices"].numel() * width, 1 + is_weighted)


@rule("_embedding_bag_per_sample_weights_backward")
def _bag_weights_backward(call: Call) -> Work:
    return formulas.elementwise(call["indices"].numel() * call["grad"].shape[-1], 2)


@rule("embedding_renorm")
def _embedding_renorm(call: Call) -> Work:
    return formulas.elementwise(call["indices"].numel() * call[0].shape[-1], 3)

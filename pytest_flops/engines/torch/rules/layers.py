"""Fused activations, normalisations, losses and embedding bags."""

from __future__ import annotations

import functools

from pytest_flops.costs import formulas
from pytest_flops.costs.formulas import FUSED
from pytest_flops.engines.torch.rules.elementwise import arithmetic_on
from pytest_flops.engines.torch.rules.registry import Call, is_inexact, rule
from pytest_flops.model.operation import Work

# For each constant: its forward operators, then its backward operators.
_PER_ELEMENT = {
    "softmax": (
        "_softmax _safe_softmax _masked_softmax _sparse_softmax softmax",
        "_softmax_backward_data _masked_softmax_backward _sparse_softmax_backward_data",
    ),
    "log_softmax": (
        "_log_softmax _sparse_log_softmax log_softmax",
        "_log_softmax_backward_data _sparse_log_softmax_backward_data",
    ),
    "layer_norm": ("native_layer_norm", "native_layer_norm_backward"),
    "group_norm": ("native_group_norm", "native_group_norm_backward"),
    "rms_norm": ("_fused_rms_norm", "_fused_rms_norm_backward"),
    "weight_norm": ("_weight_norm_interface", "_weight_norm_interface_backward"),
    "silu": ("silu", "silu_backward"),
    "mish": ("mish", "mish_backward"),
    "softplus": ("softplus", "softplus_backward"),
    "log_sigmoid": ("log_sigmoid_forward", "log_sigmoid_backward"),
    "elu": ("elu celu", "elu_backward"),
    "hardsigmoid": ("hardsigmoid", "hardsigmoid_backward"),
    "hardswish": ("hardswish", "hardswish_backward"),
    "prelu": ("_prelu_kernel", "_prelu_kernel_backward"),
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


def _batch_norm_form(call: Call) -> str:
    uses_running_statistics = any(call[flag] is False for flag in ("training", "train", "update"))
    return "batch_norm_eval" if uses_running_statistics else "batch_norm"


rule("""
    native_batch_norm _native_batch_norm_legit _batch_norm_with_update cudnn_batch_norm
    miopen_batch_norm
""")(lambda call: _forward(_batch_norm_form(call), call))
rule("""
    native_batch_norm_backward batch_norm_backward cudnn_batch_norm_backward
    miopen_batch_norm_backward
""")(lambda call: _backward(_batch_norm_form(call), call))
rule("_native_batch_norm_legit_no_training _batch_norm_no_update")(
    functools.partial(_forward, "batch_norm_eval")
)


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
    _embedding_bag_dense_backward _embedding_bag_per_sample_weights_backward
    quantized::embedding_bag_byte quantized::embedding_bag_4bit
""")
def _embedding_bag(call: Call) -> Work:
    width = (call.out if call["grad"] is None else call["grad"]).shape[-1]
    is_weighted = call["per_sample_weights"] is not None
    return formulas.elementwise(call["indices"].numel() * width, 1 + is_weighted)


@rule("embedding_renorm")
def _embedding_renorm(call: Call) -> Work:
    return formulas.elementwise(call["indices"].numel() * call[0].shape[-1], 3)

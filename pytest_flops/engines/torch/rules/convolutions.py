"""Convolutions and their gradients."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from pytest_flops.costs import formulas
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.rules.gradients import of_this_call, product_and_bias
from pytest_flops.engines.torch.rules.registry import Call, Fused, rule
from pytest_flops.model.operation import Work


def _taps(source: Any, result: Any, weight: Any, transposed: bool) -> Work:
    rank = weight.ndim - 2
    positions = math.prod((source if transposed else result).shape[-rank:])
    batch = math.prod(result.shape[: -rank - 1])
    return formulas.convolution(batch, positions, weight.numel(), weight.is_complex())


def _bias(bias: Any, result: Any) -> Work:
    return formulas.elementwise(0 if bias is None else result.numel())


@rule("convolution _convolution convolution_overrideable")
def _convolution(call: Call) -> Work:
    return _taps(call[0], call.out, call[1], call["transposed"]).plus(_bias(call["bias"], call.out))


@rule("convolution_backward convolution_backward_overrideable")
def _convolution_backward(call: Call) -> Work:
    for_input, for_weight, for_bias = call["output_mask"]
    taps = _taps(call["input"], call[0], call["weight"], call["transposed"])
    return taps.times(for_input + for_weight).plus(formulas.elementwise(call[0].numel() * for_bias))


def _backend_kernel(transposed: bool, call: Call) -> Fused:
    taps = _taps(call[0], call.out, call[1], transposed)
    return product_and_bias(taps, call[0], call[1], call["bias"], call.out.numel())


rule("""
    mkldnn_convolution cudnn_convolution cudnn_convolution_relu cudnn_convolution_add_relu
    miopen_convolution miopen_convolution_relu miopen_convolution_add_relu _mps_convolution
    miopen_depthwise_convolution _conv_depthwise2d conv_depthwise3d _slow_conv2d_forward
    slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d _nnpack_spatial_convolution
""")(functools.partial(_backend_kernel, False))
rule("""
    cudnn_convolution_transpose miopen_convolution_transpose _mps_convolution_transpose
    slow_conv_transpose2d slow_conv_transpose3d
""")(functools.partial(_backend_kernel, True))


@rule("conv_tbc")
def _time_batch_channel(call: Call) -> Fused:
    steps, batch, _ = call.out.shape
    taps = formulas.convolution(batch, steps, call[1].numel())
    return product_and_bias(taps, call[0], call[1], call["bias"], call.out.numel())


def of_complex_numbers(op: Any, call: Call) -> Fused | None:
    """Charge a complex convolution by its definition, or return None for a real one.

    PyTorch runs it as three real convolutions, which would give a count that is too low.
    """
    if not call[1].is_complex():
        return None
    with compat.modes_paused(), torch.no_grad():
        twins = [torch.empty(operand.shape, device="meta") for operand in call.args[:2]]
        result = op(*twins, None, *call.args[3:], **call.kwargs)
    taps = _taps(call[0], result, call[1], "transpose" in str(op))
    return product_and_bias(taps, call[0], call[1], call["bias"], result.numel())


def _quantized(transposed: bool, rank: int, call: Call) -> Work:
    packed = next(arg for arg in call.args if hasattr(arg, "unpack"))
    unpack = getattr(torch.ops.quantized, f"conv{'_transpose' * transposed}{rank}d_unpack")
    weight, bias = unpack(packed)
    return _taps(call[0], call.out, weight, transposed).plus(_bias(bias, call.out))


for _rank in (1, 2, 3):
    for _suffix in ("", "_relu", "_dynamic", "_add", "_add_relu"):
        rule(f"quantized::conv{_rank}d{_suffix}")(functools.partial(_quantized, False, _rank))
        rule(f"quantized::conv_transpose{_rank}d{_suffix}")(
            functools.partial(_quantized, True, _rank)
        )


def _deformed(call: Call, result: torch.Tensor) -> tuple[Work, Work]:
    """Return the work of a deformable convolution, and that of sampling the values it reads."""
    weight = call["weight"]
    positions = result.numel() // weight.shape[0]
    sampled = positions * call["input"].shape[1] * math.prod(weight.shape[2:])
    return _taps(call["input"], result, weight, False), formulas.interpolation(sampled, 4)


rule("torchvision::deform_conv2d")(lambda call: Work.plus(*_deformed(call, call.out)))


@rule("torchvision::_deform_conv2d_backward")
def _deformed_backward(call: Call) -> Fused:
    taps, sampling = _deformed(call, call[0])
    for_input, for_weight = call["input"].requires_grad, call["weight"].requires_grad
    for_places = call["offset"].requires_grad or call["mask"].requires_grad
    products = taps.times(for_weight + (for_input or for_places))
    return of_this_call(products.plus(sampling.times(for_input + for_places)))

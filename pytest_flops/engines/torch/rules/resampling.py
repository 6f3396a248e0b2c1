"""Pooling, interpolation and torchvision's box operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from pytest_flops.costs import formulas
from pytest_flops.engines.torch.rules.elementwise import arithmetic_on
from pytest_flops.engines.torch.rules.registry import Call, is_inexact, rule
from pytest_flops.model.operation import FREE, Work


def _pooled(rank: int, call: Call, result: Any) -> Work:
    kernel = call["kernel_size"]
    return arithmetic_on(result, math.prod(kernel) if len(kernel) == rank else kernel[0] ** rank)


def _pool(rank: int, call: Call) -> Work:
    return _pooled(rank, call, call.out)


def _average_pool_backward(rank: int, call: Call) -> Work:
    return _pooled(rank, call, call[0])


def _adaptive(rank: int, source: Any, result: Any) -> Work:
    """Neighbouring windows share an element where the sizes do not divide."""
    sides = zip(source.shape[-rank:], result.shape[-rank:], strict=True)
    reads = math.prod(size + out - math.gcd(size, out) for size, out in sides)
    return formulas.elementwise(math.prod(source.shape[:-rank]) * reads * is_inexact(source))


def _adaptive_pool(rank: int, call: Call) -> Work:
    return _adaptive(rank, call[0], call.out)


def _adaptive_pool_backward(rank: int, call: Call) -> Work:
    return _adaptive(rank, call[1], call[0])


for _rank in (2, 3):
    for _names, _rule in {
        "avg_pool#d max_pool#d_with_indices fractional_max_pool#d mkldnn_max_pool#d": _pool,
        "quantized_max_pool#d": _pool,
        "avg_pool#d_backward": _average_pool_backward,
        "_adaptive_avg_pool#d adaptive_avg_pool#d adaptive_max_pool#d": _adaptive_pool,
        "_adaptive_avg_pool#d_backward adaptive_avg_pool#d_backward": _adaptive_pool_backward,
    }.items():
        rule(_names.replace("#", str(_rank)))(functools.partial(_rule, _rank))


@rule("""
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward max_pool2d_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward fractional_max_pool2d_backward
    fractional_max_pool3d_backward upsample_nearest1d_backward upsample_nearest2d_backward
    upsample_nearest3d_backward _upsample_nearest_exact1d_backward
    _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward
    torchvision::_roi_pool_backward torchvision::_ps_roi_pool_backward
""")
def _routed_gradient(call: Call) -> Work:
    """Each element of the gradient is added to one place."""
    return arithmetic_on(call[0])


def _interpolated(width: int, antialias: bool, source: Sequence[int], result: Any) -> Work:
    if not is_inexact(result):
        return FREE
    sides = zip(source[2:], result.shape[2:], strict=True)
    # Antialiasing widens the filter by the factor of a reduction.
    taps = math.prod(width * (-(-size // out) if antialias else 1) for size, out in sides)
    return formulas.interpolation(result.numel(), taps)


def _interpolate(width: int, antialias: bool, call: Call) -> Work:
    return _interpolated(width, antialias, call[0].shape, call.out)


def _interpolate_backward(width: int, antialias: bool, call: Call) -> Work:
    return _interpolated(width, antialias, call["input_size"], call[0])


for _name, _width in {
    "upsample_linear1d": 2,
    "upsample_bilinear2d": 2,
    "upsample_trilinear3d": 2,
    "upsample_bicubic2d": 4,
    "_upsample_bilinear2d_aa": 2,
    "_upsample_bicubic2d_aa": 4,
    "_upsample_lanczos2d_aa": 6,
}.items():
    _antialias = _name.endswith("_aa")
    rule(_name)(functools.partial(_interpolate, _width, _antialias))
    rule(f"{_name}_backward")(functools.partial(_interpolate_backward, _width, _antialias))


def _sampled(call: Call, result: Any) -> Work:
    bilinear, nearest, bicubic = 2, 0, 4
    width = (bilinear, nearest, bicubic)[call["interpolation_mode"] or 0]
    return formulas.interpolation(result.numel(), width ** (result.ndim - 2))


rule("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")(lambda call: _sampled(call, call.out))


@rule("grid_sampler_2d_backward grid_sampler_3d_backward cudnn_grid_sampler_backward")
def _grid_sample_backward(call: Call) -> Work:
    taps, scatter = _sampled(call, call["grad_output"]), arithmetic_on(call["grad_output"])
    for_source, for_grid = call["output_mask"] or (True, True)
    # In nearest mode a pixel is only copied, but the backward pass adds up its gradients. The grid
    # gets no gradient in that mode.
    return (taps if taps.other else scatter).times(for_source).plus(taps.times(for_grid))


def _aligned(call: Call, result: Any) -> Work:
    # An adaptive sampling ratio depends on each box's size, so it is counted as the usual 2.
    ratio = call["sampling_ratio"] if call["sampling_ratio"] > 0 else 2
    return formulas.interpolation(result.numel(), 4 * ratio**2)


rule("torchvision::roi_align torchvision::ps_roi_align")(lambda call: _aligned(call, call.out))
rule("torchvision::_roi_align_backward torchvision::_ps_roi_align_backward")(
    lambda call: _aligned(call, call[0])
)
rule("torchvision::roi_pool torchvision::ps_roi_pool")(lambda call: arithmetic_on(call.out))


@rule("torchvision::nms")
def _non_maximum_suppression(call: Call) -> Work:
    boxes = call[0].shape[0]
    return formulas.elementwise(boxes * (boxes - 1) // 2, 12)  # Each pair is intersected once.

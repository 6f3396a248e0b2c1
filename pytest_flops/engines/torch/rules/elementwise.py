"""Elementwise work, reductions and accumulating scatters."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from pytest_flops.costs import formulas
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.rules.registry import Call, is_inexact, is_sparse, rule
from pytest_flops.model.operation import FREE, Work


def arithmetic_on(tensor: Any, each: int = 1) -> Work:
    """Charge `each` FLOPs for every element of a tensor. Integers and booleans cost none."""
    if not is_inexact(tensor):
        return FREE
    elements = compat.stored_values(tensor) if is_sparse(tensor) else tensor.numel()
    return formulas.elementwise(elements, each)


@rule("""
    floor_divide polar _masked_scale hardtanh_backward leaky_relu_backward hardshrink_backward
    softshrink_backward rrelu_with_noise rrelu_with_noise_backward _standard_gamma_grad
    _dirichlet_grad rrelu_with_noise_functional leaky_relu
""")
def pointwise(call: Call) -> Work:
    """This is also the rule of every operator that PyTorch tags as `pointwise`."""
    return arithmetic_on(call.out)


@rule("""
    cumsum cumprod cummax cummin _cummax_helper _cummin_helper logcumsumexp _logcumsumexp _aminmax
    sort topk kthvalue median nanmedian mode native_norm _sparse_sum _sparse_csr_sum
    segment_reduce _segment_reduce_backward col2im unfold_backward reflection_pad1d_backward
    reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
    replication_pad2d_backward replication_pad3d_backward embedding_dense_backward
    _sparse_sum_backward _sparse_csr_prod sum nansum mean prod max min amax amin aminmax argmax
    argmin norm linalg_vector_norm logsumexp std std_mean var var_mean prims::amax prims::amin
    prims::var
""")
def reduction(call: Call) -> Work:
    """This is also the rule of every operator tagged `reduction`. Older versions lack that tag."""
    return arithmetic_on(call[0])


def _compound(steps: int, call: Call) -> Work:
    return arithmetic_on(call.out, steps)


rule("addcmul addcdiv _add_relu addr")(functools.partial(_compound, 2))
rule("lerp linalg_cross renorm")(functools.partial(_compound, 3))


@rule("trace")
def _trace(call: Call) -> Work:
    return arithmetic_on(call.out, min(call[0].shape))


def _combining_scatter(call: Call) -> Work:
    return formulas.elementwise(call["index"].numel()) if is_inexact(call[0]) else FREE


rule("scatter_add scatter_reduce")(_combining_scatter)


@rule("scatter")
def _scatter(call: Call) -> Work:
    return _combining_scatter(call) if call["reduce"] else FREE


@rule("index_add index_reduce")
def _index_add(call: Call) -> Work:
    return arithmetic_on(call["source"])


@rule("index_put _index_put_impl _unsafe_index_put put")
def _index_put(call: Call) -> Work:
    if not (call["accumulate"] and is_inexact(call[0])):
        return FREE
    if call["indices"] is None:  # The operator is `put`, which takes flat positions.
        return arithmetic_on(call[2])
    return formulas.elementwise(max(_indexed(call[0], call["indices"]), call[2].numel()))


def _indexed(target: torch.Tensor, indices: list[torch.Tensor | None]) -> int:
    """Count the elements that integer indices pick. The values may be broadcast to that many."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return 0  # The number of elements that a mask picks depends on its values.
    shapes = [tuple(index.shape) for index in given.values()]
    whole = (size for dim, size in enumerate(target.shape) if dim not in given)
    return formulas.broadcast_elements(*shapes) * math.prod(whole)


@rule("histogram _histogramdd_from_bin_cts _histogramdd_from_bin_tensors")
def _histogram(call: Call) -> Work:
    """Counting into bins is integer work, so only the additions of weights are FLOPs."""
    return arithmetic_on(call["weight"])


rule("bincount")(lambda call: arithmetic_on(call["weights"]))


rule("_unsafe_masked_index_put_accumulate")(lambda call: arithmetic_on(call["values"]))


def for_each(name: str, call: Call) -> Work:
    """This is the rule of the `_foreach_` operators, which optimizers use."""
    steps = {"addcmul": 2, "addcdiv": 2, "lerp": 3}.get(name, 1)
    tensors = call[0] if isinstance(call[0], list | tuple) else call[1]
    return Work(other=sum(arithmetic_on(tensor, steps).other for tensor in tensors))


def _optimizer_step(name: str, call: Call) -> Work:
    return for_each(name, call).times(formulas.OPTIMIZER_STEP[name])


rule("_amp_foreach_non_finite_check_and_unscale")(functools.partial(for_each, "mul"))
rule("_fused_adam _fused_adamw")(functools.partial(_optimizer_step, "adam"))
rule("_fused_adagrad")(functools.partial(_optimizer_step, "adagrad"))
rule("_fused_sgd")(functools.partial(_optimizer_step, "sgd"))


@rule("""
    quantized::add quantized::add_relu quantized::add_scalar quantized::add_scalar_relu
    quantized::mul quantized::mul_relu quantized::mul_scalar quantized::mul_scalar_relu
    quantized::clamp quantized::relu6 quantized::threshold quantized::leaky_relu quantized::prelu
    quantized::max_pool1d quantized::max_pool2d quantized::hardswish quantized::elu quantized::celu
    quantized::sigmoid quantized::softmax quantized::layer_norm quantized::group_norm
    quantized::instance_norm quantized::batch_norm quantized::batch_norm2d quantized::batch_norm3d
    quantized::batch_norm2d_relu quantized::batch_norm3d_relu quantized::batch_norm1d
    quantized::batch_norm1d_relu quantized::batch_norm_relu quantized_batch_norm
    quantized_max_pool1d quantized::add_out quantized::add_relu_out quantized::mul_out
    quantized::mul_relu_out _quantized::add onednn::qadd onednn::qadd_relu onednn::qmul
    onednn::qbatch_norm2d __irshift__
""")
def _integer_work(call: Call) -> Work:
    return FREE


@rule("""
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine
    _fake_quantize_learnable_per_tensor_affine_backward
    _fake_quantize_learnable_per_channel_affine_backward
""")
def _fake_quantize(call: Call) -> Work:
    return arithmetic_on(call[0], 4)  # Each value is scaled, rounded, clamped and scaled back.

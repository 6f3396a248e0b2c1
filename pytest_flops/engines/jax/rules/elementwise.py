"""Elementwise work, reductions, windows and accumulating scatters."""

from __future__ import annotations

import math

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from pytest_flops.costs import formulas
from pytest_flops.engines.jax.arrays import is_inexact
from pytest_flops.engines.jax.rules.registry import operand, result, rule, size
from pytest_flops.model.operation import Work


def arithmetic_on(array: ShapedArray, each: int = 1) -> Work:
    """Return the cost of `each` operations per element. Integer and boolean work is free."""
    return formulas.elementwise(size(array) * is_inexact(array), each)


@rule("""
    add add_any sub mul div rem neg abs sign max min clamp floor ceil round nextafter square
    one_minus_square integer_pow pow sqrt rsqrt cbrt reciprocal exp exp2 expm1 exp2m1 log log2 log1p
    log2p1 logistic sin cos tan asin acos atan atan2 sinpi cospi tanpi asinpi acospi atanpi atan2pi
    sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma polygamma zeta igamma igammac
    igamma_grad_a regularized_incomplete_beta bessel_i0e bessel_i1e random_gamma_grad _copysign
    elementwise_inline_asm elementwise_inline_asm_p atomic_rmw multimem_load_reduce
""")
def _pointwise(eqn: JaxprEqn) -> Work:
    return arithmetic_on(result(eqn))


@rule("fma fmuladd")
def _multiply_add(eqn: JaxprEqn) -> Work:
    return arithmetic_on(result(eqn), 2)


@rule("polynomial")
def _polynomial(eqn: JaxprEqn) -> Work:
    """Horner's scheme takes a product and a sum for each coefficient after the first."""
    return arithmetic_on(result(eqn), 2 * len(eqn.invars[2:]))


@rule("""
    reduce reduce_sum reduce_prod reduce_max reduce_min argmax argmin cumsum cumprod cummax cummin
    cumlogsumexp sort top_k approx_top_k select_and_scatter_add bcoo_sum_duplicates bias_bwd
    masked_cumsum masked_cummax masked_cummin masked_sort
    mosaic_gpu_reduce_sum mosaic_gpu_reduce_prod mosaic_gpu_reduce_max mosaic_gpu_reduce_min
    psum psum_invariant unreduced_psum pmax pmin unreduced_pmax unreduced_pmin reduce_scatter
    unreduced_reduce_scatter pmax_scatter pmin_scatter psum_start psum_invariant_start
    unreduced_psum_start reduce_scatter_start unreduced_reduce_scatter_start
""")
def _reduction(eqn: JaxprEqn) -> Work:
    return arithmetic_on(operand(eqn))


@rule("reduce_window reduce_window_sum reduce_window_max reduce_window_min select_and_gather_add")
def _window(eqn: JaxprEqn) -> Work:
    return arithmetic_on(result(eqn), math.prod(eqn.params["window_dimensions"]))


@rule("select_and_scatter addupdate")
def _accumulation(eqn: JaxprEqn) -> Work:
    return arithmetic_on(operand(eqn, 1))


@rule("scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(eqn: JaxprEqn) -> Work:
    return arithmetic_on(operand(eqn, 2))


@rule("mgpu_atomic_store")
def _atomic_store(eqn: JaxprEqn) -> Work:
    return arithmetic_on(operand(eqn, -1))

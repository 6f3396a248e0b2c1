"""Elementwise work, reductions, windows and accumulating scatters."""

from __future__ import annotations

import math
from typing import Any

from pytest_flops.costs import formulas
from pytest_flops.engines.jax.arguments import is_inexact
from pytest_flops.engines.jax.rules.registry import operand, result, rule, size
from pytest_flops.model.operation import Work


def arithmetic_on(array: Any, each: int = 1) -> Work:
    """Integer and boolean work is free."""
    return formulas.elementwise(size(array) * is_inexact(array), each)


@rule("""
    add add_any sub mul div rem neg abs sign max min clamp floor ceil round nextafter square
    one_minus_square integer_pow pow sqrt rsqrt cbrt reciprocal exp exp2 expm1 exp2m1 log log2 log1p
    log2p1 logistic sin cos tan asin acos atan atan2 sinpi cospi tanpi asinpi acospi atanpi atan2pi
    sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma polygamma zeta igamma igammac
    igamma_grad_a regularized_incomplete_beta bessel_i0e bessel_i1e random_gamma_grad
""")
def _pointwise(eqn: Any) -> Work:
    return arithmetic_on(result(eqn))


rule("fma fmuladd")(lambda eqn: arithmetic_on(result(eqn), 2))
rule("polynomial")(lambda eqn: arithmetic_on(result(eqn), 2 * max(len(eqn.invars) - 2, 0)))


@rule("""
    reduce reduce_sum reduce_prod reduce_max reduce_min argmax argmin cumsum cumprod cummax cummin
    cumlogsumexp sort top_k approx_top_k select_and_scatter_add bcoo_sum_duplicates
    psum psum_invariant unreduced_psum pmax pmin reduce_scatter unreduced_reduce_scatter
""")
def _reduction(eqn: Any) -> Work:
    return arithmetic_on(operand(eqn))


@rule("reduce_window reduce_window_sum reduce_window_max reduce_window_min select_and_gather_add")
def _window(eqn: Any) -> Work:
    return arithmetic_on(result(eqn), math.prod(eqn.params["window_dimensions"]))


rule("select_and_scatter addupdate")(lambda eqn: arithmetic_on(operand(eqn, 1)))
rule("scatter-add scatter-sub scatter-mul scatter-min scatter-max")(
    lambda eqn: arithmetic_on(operand(eqn, 2))
)

"""FFTs, distances, factorisations and solves."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from pytest_flops.costs import formulas
from pytest_flops.engines.torch.rules.elementwise import arithmetic_on
from pytest_flops.engines.torch.rules.registry import Call, Fused, each_operand, rule
from pytest_flops.model.operation import FREE, Work


def _fft(signal: Any, dims: list[int]) -> Work:
    length = math.prod(signal.shape[dim] for dim in dims)
    return formulas.fft(signal.numel() // max(length, 1), length, real=not signal.is_complex())


rule("_fft_c2c _fft_r2c")(lambda call: _fft(call[0], call["dim"]))
rule("_fft_c2r")(lambda call: _fft(call.out, call["dim"]))


@rule("_cdist_forward _euclidean_dist")
def _cdist(call: Call) -> Fused:
    """The cost is the same whether or not PyTorch takes its shortcut through a matrix product."""
    return each_operand(formulas.distances(call.out.numel(), call[0].shape[-1]), call[0], call[1])


@rule("_pdist_forward")
def _pdist(call: Call) -> Fused:
    return each_operand(formulas.distances(call.out.numel(), call[0].shape[-1]), call[0], call[0])


@rule("dist")
def _distance(call: Call) -> Work:
    return formulas.distances(1, formulas.broadcast_elements(call[0].shape, call[1].shape))


rule("affine_grid_generator cudnn_affine_grid_generator")(
    lambda call: each_operand(arithmetic_on(call.out, 2 * call[0].shape[-1]), call[0])
)


def _of_matrix(name: str, matrix: Any) -> Work:
    return formulas.matrix_function(name, matrix.shape, matrix.is_complex())


def _of_first(name: str, call: Call) -> Work:
    return _of_matrix(name, call[0])


for _name, _operators in {
    "lu": "linalg_lu linalg_lu_factor_ex _linalg_det _linalg_slogdet",
    "cholesky": "linalg_cholesky_ex cholesky linalg_ldl_factor_ex",
    "qr": "geqrf linalg_householder_product",
    "inverse": "linalg_inv_ex",
    "svd": "linalg_pinv",
    "eig": "linalg_eig",
    "eig_values": "_linalg_eigvals linalg_eigvals",
    "exponential": "linalg_matrix_exp",
}.items():
    rule(_operators)(functools.partial(_of_first, _name))

rule("cholesky_inverse")(lambda call: _of_first("cholesky", call).times(2))
rule("linalg_qr")(lambda call: _of_first("qr", call).times(1 if call["mode"] == "r" else 2))
rule("_linalg_svd")(lambda call: _of_first("svd" if call["compute_uv"] else "svd_values", call))
rule("_linalg_eigh")(lambda call: _of_first("eigh" if call["compute_v"] else "eigh_values", call))


def _substitutions(matrix_at: int, triangles: int, call: Call) -> Work:
    order = call[matrix_at].shape[-1]
    return formulas.triangular_solve(order, call.out.numel() * triangles, call.out.is_complex())


rule("linalg_solve_triangular")(functools.partial(_substitutions, 0, 1))
rule("triangular_solve")(functools.partial(_substitutions, 1, 1))
rule("linalg_lu_solve linalg_ldl_solve")(functools.partial(_substitutions, 0, 2))
rule("cholesky_solve _cholesky_solve_helper")(functools.partial(_substitutions, 1, 2))
rule("ormqr")(functools.partial(_substitutions, 1, 4))
rule("_linalg_solve_ex")(lambda call: _of_first("lu", call).plus(_substitutions(0, 2, call)))


@rule("linalg_lstsq")
def _least_squares(call: Call) -> Work:
    """The cost is a QR factorisation, its reflections of the right-hand sides, and one solve."""
    reflections = arithmetic_on(call[1], 4 * call[0].shape[-1] * (4 if call[0].is_complex() else 1))
    return _of_first("qr", call).plus(reflections).plus(_substitutions(0, 1, call))


def values_alone(name: str, call: Call) -> Fused | None:
    """Charge only the eigenvalues or singular values, if no gradient needs the vectors.

    Under any dispatch mode, PyTorch computes the vectors even where a real run would not.
    """
    if call[0].requires_grad and torch.is_grad_enabled():
        return None
    return Fused(_of_first(name, call), [call[0]], lambda *needs: FREE)

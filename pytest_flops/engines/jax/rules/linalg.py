"""FFTs, factorisations and solves."""

from __future__ import annotations

import functools
import math

from jax.extend.core import JaxprEqn

from pytest_flops.costs import formulas
from pytest_flops.engines.jax.rules.elementwise import arithmetic_on
from pytest_flops.engines.jax.rules.registry import is_complex, operand, result, rule, size
from pytest_flops.model.operation import Work


@rule("fft")
def _fft(eqn: JaxprEqn) -> Work:
    lengths = eqn.params["fft_lengths"]
    transforms = math.prod(operand(eqn).shape[: -len(lengths)])
    is_real = not (is_complex(operand(eqn)) and is_complex(result(eqn)))
    return formulas.fft(transforms, math.prod(lengths), is_real)


def _of_matrix(name: str, eqn: JaxprEqn) -> Work:
    return formulas.matrix_function(name, operand(eqn).shape, is_complex(operand(eqn)))


for _name, _primitives in {
    "lu": "lu",
    "cholesky": "cholesky",
    "qr": "geqrf geqp3 householder_product",
    "hessenberg": "hessenberg",
    "eigh_values": "tridiagonal",
    "eig": "schur",
}.items():
    rule(_primitives)(functools.partial(_of_matrix, _name))

rule("qr")(lambda eqn: _of_matrix("qr", eqn).times(2))  # It finds reflections, and then Q.
rule("svd")(lambda eqn: _of_matrix("svd" if eqn.params["compute_uv"] else "svd_values", eqn))
rule("eigh eigh_jacobi")(functools.partial(_of_matrix, "eigh"))


@rule("eig")
def _eig(eqn: JaxprEqn) -> Work:
    has_vectors = (
        eqn.params["compute_left_eigenvectors"] or eqn.params["compute_right_eigenvectors"]
    )
    return _of_matrix("eig" if has_vectors else "eig_values", eqn)


def _substitutions(triangles: int, eqn: JaxprEqn) -> Work:
    order, solution = operand(eqn).shape[-1], result(eqn)
    return formulas.triangular_solve(order, size(solution) * triangles, is_complex(solution))


rule("triangular_solve")(functools.partial(_substitutions, 1))
rule("ormqr")(functools.partial(_substitutions, 4))
rule("tridiagonal_solve")(lambda eqn: arithmetic_on(result(eqn), 8))
rule("cholesky_update")(lambda eqn: arithmetic_on(result(eqn), 3))

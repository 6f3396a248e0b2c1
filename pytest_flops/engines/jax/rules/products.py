"""Matrix products and convolutions: dense, grouped, sparse and on tensor cores.

A gradient's equation does not show what it is the gradient of: a matrix-vector product's looks
like an outer product, and a strided convolution's like a transposed one. So each product is
labelled when it is first bound, and its gradients inherit the label.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from pytest_flops.costs import formulas
from pytest_flops.engines.jax.rules import compat, labels
from pytest_flops.engines.jax.rules.elementwise import arithmetic_on
from pytest_flops.engines.jax.rules.registry import (
    factors,
    is_complex,
    operand,
    result,
    rule,
    size,
)
from pytest_flops.model.operation import Work


def taps_of(source: Sequence[int], kernel: Sequence[int], params: Mapping[str, Any]) -> int:
    """Return a convolution's positions times kernel elements, for one sample and channel pair."""
    layout = params["dimension_numbers"]
    sides = [source[axis] for axis in layout.lhs_spec[2:]]
    widths = [kernel[axis] for axis in layout.rhs_spec[2:]]
    # Otherwise the convolution is transposed.
    if all(dilation == 1 for dilation in params["lhs_dilation"]):
        settings = params["padding"], params["rhs_dilation"], params["window_strides"]
        sides = [
            max((side + sum(padding) - (width - 1) * dilation - 1) // stride + 1, 0)
            for side, width, padding, dilation, stride in zip(
                sides, widths, *settings, strict=False
            )
        ]
    return int(math.prod(sides) * math.prod(widths))


@rule("conv_general_dilated")
def _convolution(eqn: JaxprEqn) -> Work:
    source, kernel, out = operand(eqn), operand(eqn, 1), result(eqn)
    taps = labels.label_of(eqn, labels.TAPS)
    taps = taps_of(source.shape, kernel.shape, eqn.params) if taps is None else taps
    layout = eqn.params["dimension_numbers"]
    # Samples times channel pairs is the same for a convolution and for both its gradients.
    batch, features = (out.shape[axis] for axis in layout.out_spec[:2])
    pairs = features * kernel.shape[layout.rhs_spec[1]]
    return formulas.convolution(batch, taps, pairs, is_complex(out))


def _size_along(shape: Sequence[int], axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def _size_without(shape: Sequence[int], *taken: Sequence[int]) -> int:
    return math.prod(side for axis, side in enumerate(shape) if not any(axis in t for t in taken))


@rule("dot_general dot_general_ext scaled_dot sparse_dense_matmul")
def _product(eqn: JaxprEqn) -> Work:
    (left, right), _ = eqn.params["dimension_numbers"]
    # A factor with structured sparsity stores a shorter side than the other.
    length = min(_size_along(operand(eqn).shape, left), _size_along(operand(eqn, 1).shape, right))
    original = labels.label_of(eqn, labels.CONTRACTED)
    if len(right) if original is None else original:
        return formulas.product(size(result(eqn)), length, is_complex(result(eqn)))
    # This is an outer or elementwise product, or the gradient of one, which also sums.
    return arithmetic_on(result(eqn), 2 * length if right else 1)


@rule("ragged_dot_general")
def _ragged(eqn: JaxprEqn) -> Work:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    columns = _size_without(operand(eqn, 1).shape, contracted, batch, numbers.rhs_group_dimensions)
    return formulas.product(size(operand(eqn)), columns, is_complex(result(eqn)))


@rule("scaled_matmul scaled_matmul_wrapper symmetric_product")
def _along_last_axis(eqn: JaxprEqn) -> Work:
    return formulas.product(size(result(eqn)), operand(eqn).shape[-1])


# Sparse products: each stored value meets each column of the other factor.


def _batched_sparse(eqn: JaxprEqn, batch_axes: int, other: Sequence[int]) -> Work:
    (_, contracted), (_, batch) = eqn.params["dimension_numbers"]
    # Values that the matrices of a batch share are stored once, and multiplied for each.
    shape = *eqn.params["lhs_spinfo"].shape[:batch_axes], *operand(eqn).shape[batch_axes:]
    columns = _size_without(other, contracted, batch)
    return formulas.product(math.prod(shape), columns, is_complex(result(eqn)))


@rule("bcoo_dot_general")
def _bcoo_by_dense(eqn: JaxprEqn) -> Work:
    return _batched_sparse(eqn, len(operand(eqn, 1).shape[:-2]), operand(eqn, -1).shape)


@rule("bcsr_dot_general")
def _bcsr_by_dense(eqn: JaxprEqn) -> Work:
    return _batched_sparse(eqn, len(operand(eqn, 1).shape[:-1]), operand(eqn, -1).shape)


@rule("bcoo_spdot_general")
def _bcoo_by_bcoo(eqn: JaxprEqn) -> Work:
    return _batched_sparse(eqn, len(operand(eqn, 1).shape[:-2]), eqn.params["rhs_spinfo"].shape)


_MATRIX_FORMATS = "coo_matvec coo_matmat coo_spmv coo_spmm csr_matvec csr_matmat csr_spmv csr_spmm"


@rule(_MATRIX_FORMATS)
def _matrix_by_dense(eqn: JaxprEqn) -> Work:
    columns = math.prod(operand(eqn, -1).shape[1:])
    return formulas.product(size(operand(eqn)), columns, is_complex(result(eqn)))


@rule("bcoo_dot_general_sampled")
def _sampled(eqn: JaxprEqn) -> Work:
    (contracted, _), _ = eqn.params["dimension_numbers"]
    length = _size_along(operand(eqn).shape, contracted)
    return formulas.product(size(result(eqn)), length, is_complex(result(eqn)))


@factors(f"bcoo_dot_general bcsr_dot_general {_MATRIX_FORMATS}")
def _values_and_dense(eqn: JaxprEqn) -> list[ShapedArray]:
    return [operand(eqn), operand(eqn, -1)]


factors("bcoo_spdot_general")(lambda eqn: [operand(eqn), operand(eqn, 2)])


# Instructions inside kernels

_TENSOR_CORES = "wgmma wgmma_ref tcgen05_mma mma"


@rule(_TENSOR_CORES)
def _tensor_core(eqn: JaxprEqn) -> Work:
    accumulator, left = compat.tensor_core_shapes(eqn)
    return formulas.product(math.prod(accumulator), left[-1])


factors(_TENSOR_CORES)(lambda eqn: [operand(eqn, 1), operand(eqn, 2)])


@rule("matmul_acc_lhs matmul_lhs_fifo")
def _matrix_unit(eqn: JaxprEqn) -> Work:
    """A TPU's matrix unit already holds the right factor, which is square."""
    return formulas.product(size(operand(eqn)), operand(eqn).shape[-1])

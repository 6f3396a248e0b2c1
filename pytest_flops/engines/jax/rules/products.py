"""Matrix products and convolutions.

A gradient's equation does not show what it is the gradient of: a matrix-vector product's looks
like an outer product, and a strided convolution's like a transposed one. So each product is
labelled when it is first bound, and its gradients inherit the label.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jax import lax

from pytest_flops.costs import formulas
from pytest_flops.engines.jax.marks import label_of, labelled
from pytest_flops.engines.jax.rules.elementwise import arithmetic_on
from pytest_flops.engines.jax.rules.registry import is_complex, operand, result, rule, size
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.model.operation import Work


def label_at_binding(patches: Patches) -> None:
    patches.wrap(lax.dot_general_p, "bind", _bind_product)
    patches.wrap(lax.conv_general_dilated_p, "bind", _bind_convolution)


def _bind_product(original: Any, *operands: Any, **params: Any) -> Any:
    __tracebackhide__ = True
    (contracted, _), _ = params["dimension_numbers"]
    with labelled("contracted", len(contracted)):
        return original(*operands, **params)


def _bind_convolution(original: Any, source: Any, kernel: Any, **params: Any) -> Any:
    __tracebackhide__ = True
    with labelled("taps", _taps(source.shape, kernel.shape, params)):
        return original(source, kernel, **params)


def _taps(source: Sequence[int], kernel: Sequence[int], params: Any) -> int:
    """Positions times kernel elements, for one sample and one pair of channels."""
    layout = params["dimension_numbers"]
    sides = [source[axis] for axis in layout.lhs_spec[2:]]
    widths = [kernel[axis] for axis in layout.rhs_spec[2:]]
    if all(dilation == 1 for dilation in params["lhs_dilation"]):  # else it is transposed
        settings = params["padding"], params["rhs_dilation"], params["window_strides"]
        sides = [
            max((side + sum(padding) - (width - 1) * dilation - 1) // stride + 1, 0)
            for side, width, padding, dilation, stride in zip(
                sides, widths, *settings, strict=False
            )
        ]
    return int(math.prod(sides) * math.prod(widths))


@rule("conv_general_dilated")
def _convolution(eqn: Any) -> Work:
    source, kernel, out = operand(eqn), operand(eqn, 1), result(eqn)
    taps = label_of(eqn, "taps")
    taps = _taps(source.shape, kernel.shape, eqn.params) if taps is None else taps
    layout = eqn.params["dimension_numbers"]
    # Samples times channel pairs is the same for a convolution and for both its gradients.
    batch, features = (out.shape[axis] for axis in layout.out_spec[:2])
    pairs = features * kernel.shape[layout.rhs_spec[1]]
    return formulas.convolution(batch, taps, pairs, is_complex(out))


def _free_size(shape: Sequence[int], *taken: Sequence[int]) -> int:
    return math.prod(side for axis, side in enumerate(shape) if not any(axis in t for t in taken))


@rule("dot_general scaled_dot")
def _product(eqn: Any) -> Work:
    (_, contracted), _ = eqn.params["dimension_numbers"]
    right = operand(eqn, 1).shape
    length = math.prod(right[axis] for axis in contracted)
    original = label_of(eqn, "contracted")
    if len(contracted) if original is None else original:
        return formulas.product(size(result(eqn)), length, is_complex(result(eqn)))
    # An outer or elementwise product, or its gradient, which also sums.
    return arithmetic_on(result(eqn), 2 * length if contracted else 1)


@rule("ragged_dot_general")
def _ragged(eqn: Any) -> Work:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    columns = _free_size(operand(eqn, 1).shape, contracted, batch, numbers.rhs_group_dimensions)
    return formulas.product(size(operand(eqn)), columns, is_complex(result(eqn)))


rule("scaled_matmul scaled_matmul_wrapper")(
    lambda eqn: formulas.product(size(result(eqn)), operand(eqn).shape[-1])
)


@rule("bcoo_dot_general bcsr_dot_general")
def _sparse(eqn: Any) -> Work:
    (_, contracted), (_, batch) = eqn.params["dimension_numbers"]
    columns = _free_size(operand(eqn, -1).shape, contracted, batch)
    return formulas.product(size(operand(eqn)), columns, is_complex(result(eqn)))


@rule("bcoo_dot_general_sampled")
def _sampled(eqn: Any) -> Work:
    (contracted, _), _ = eqn.params["dimension_numbers"]
    length = math.prod(operand(eqn).shape[axis] for axis in contracted)
    return formulas.product(size(result(eqn)), length, is_complex(result(eqn)))

"""FLOPs as pure functions of shapes. Both engines read shapes off an operation and call these."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pytest_flops.model.operation import FREE, Work

# Increase this when a change to any rule moves a count. Baselines record the version.
RULES_VERSION = 3


class PerElement(NamedTuple):
    """The FLOPs of a fused operation for each element, in each pass."""

    forward: int
    backward: int


# docs/counting.md derives each constant from the textbook form.
FUSED = {
    "softmax": PerElement(5, 4),
    "log_softmax": PerElement(5, 4),
    "layer_norm": PerElement(7, 12),
    "group_norm": PerElement(7, 12),
    "batch_norm": PerElement(7, 12),
    "batch_norm_eval": PerElement(4, 5),
    "rms_norm": PerElement(4, 8),
    "weight_norm": PerElement(3, 5),
    "gelu": PerElement(5, 9),
    "gelu_tanh": PerElement(8, 14),
    "silu": PerElement(2, 5),
    "mish": PerElement(4, 8),
    "softplus": PerElement(2, 2),
    "log_sigmoid": PerElement(2, 3),
    "elu": PerElement(3, 3),
    "hardsigmoid": PerElement(3, 1),
    "hardswish": PerElement(4, 3),
    "glu": PerElement(2, 5),
    "prelu": PerElement(1, 2),
    "tanh": PerElement(1, 3),
    "sigmoid": PerElement(1, 3),
    "dropout": PerElement(2, 2),
    "mse_loss": PerElement(3, 3),
    "huber_loss": PerElement(5, 4),
    "binary_cross_entropy": PerElement(8, 5),
    "margin_loss": PerElement(4, 4),
    "nll_loss": PerElement(2, 1),
    "ctc_loss": PerElement(8, 16),
    "lstm_cell": PerElement(13, 26),
    "gru_cell": PerElement(11, 22),
    "rnn_cell": PerElement(2, 4),
}

# Of a norm's backward FLOPs for each element, these go to the gradients of its scale (a product and
# a sum) and of its shift (a sum).
SCALE_GRADIENT, SHIFT_GRADIENT = 2, 1

# These are the FLOPs of one fused optimizer step, for each element of a parameter.
OPTIMIZER_STEP = {"sgd": 4, "adagrad": 7, "adam": 12}


def broadcast_elements(*shapes: Sequence[int]) -> int:
    sides = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return math.prod(max(sizes) if all(sizes) else 0 for sizes in sides)


def elementwise(elements: int, each: int = 1) -> Work:
    """Return `each` FLOPs for every element. Reductions and poolings count the elements
    they read.
    """
    return Work(other=elements * each)


def product(outputs: int, contracted: int, is_complex: bool = False) -> Work:
    return Work(matmul=(8 if is_complex else 2) * outputs * contracted)


def convolution(batch: int, positions: int, weight_elements: int, is_complex: bool = False) -> Work:
    """Return a convolution's work. `positions` are the output's, or the input's if transposed."""
    return product(batch * positions, weight_elements, is_complex)


def attention(pairs: int, d_qk: int, d_v: int) -> Work:
    """`pairs` is the number of query-key pairs over all batches and query heads."""
    scale_and_softmax = 1 + FUSED["softmax"].forward
    return product(pairs, d_qk + d_v).plus(elementwise(pairs, scale_and_softmax))


def attention_backward(
    pairs: int, d_qk: int, d_v: int, *, query: bool, key: bool, value: bool, bias: bool = False
) -> Work:
    """Return the work of attention's backward pass, for only the gradients that are wanted."""
    scores = query or key or bias
    work = product(pairs, d_v * (value + scores) + d_qk * (query + key))
    return work.plus(elementwise(pairs * scores, 1 + FUSED["softmax"].backward))


class Window(NamedTuple):
    """A query sees `left` keys before its own position, and `right` keys after it.

    None means that a side has no limit. Query i has the position of key i. With `ends_align`, the
    last query has the position of the last key instead.
    """

    left: int | None = None
    right: int | None = None
    ends_align: bool = False

    def pairs(self, queries: int, keys: int) -> int:
        shift = keys - queries if self.ends_align else 0
        last = keys if self.right is None else shift + self.right
        first = -queries if self.left is None else shift - self.left
        return max(causal_pairs(queries, keys, last) - causal_pairs(queries, keys, first - 1), 0)


def causal_pairs(queries: int, keys: int, diagonal: int = 0) -> int:
    """Return the number of query-key pairs if query i sees keys 0 to i + `diagonal`."""

    def in_first(rows: int) -> int:
        triangle = min(rows, keys)
        return triangle * (triangle + 1) // 2 + (rows - triangle) * keys

    return in_first(max(queries + diagonal, 0)) - in_first(max(diagonal, 0))


def fft(transforms: int, length: int, real: bool) -> Work:
    """A complex transform of N points costs 5 N log2 N, and a real one costs half of that."""
    if length < 2:
        return FREE
    return Work(other=transforms * round((2.5 if real else 5) * length * math.log2(length)))


def interpolation(outputs: int, taps: int) -> Work:
    return elementwise(outputs, 2 * taps)


def distances(pairs: int, features: int) -> Work:
    """Each feature of each pair costs a difference, a power and a sum."""
    return elementwise(pairs * features, 3)


def matrix_function(name: str, shape: Sequence[int], is_complex: bool = False) -> Work:
    """Return the leading term of a factorisation or function, for every matrix in a batch."""
    *batch, rows, columns = shape
    m, n = max(rows, columns), min(rows, columns)
    thirds = {
        "lu": 3 * m * n**2 - n**3,
        "cholesky": n**3,
        "qr": 6 * m * n**2 - 2 * n**3,
        "inverse": 6 * n**3,
        "svd": 42 * m * n**2 + 24 * n**3,
        "svd_values": 12 * m * n**2 - 4 * n**3,
        "eigh": 27 * n**3,
        "eigh_values": 4 * n**3,
        "eig": 75 * n**3,
        "eig_values": 30 * n**3,
        "hessenberg": 10 * n**3,
        "exponential": 36 * n**3,
    }[name]
    each = thirds // 3 or n  # A 1 x 1 matrix would otherwise round down to no work.
    return Work(other=math.prod(batch) * each * (4 if is_complex else 1))


def triangular_solve(order: int, solution_elements: int, is_complex: bool = False) -> Work:
    """A triangular system of order n costs n^2 for each right-hand side."""
    return Work(other=order * solution_elements * (4 if is_complex else 1))

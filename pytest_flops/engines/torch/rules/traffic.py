"""The bytes that an operator reads and writes."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from pytest_flops.engines.torch.forms import bytes_of
from pytest_flops.engines.torch.rules.operators import Operator
from pytest_flops.engines.torch.rules.registry import is_plain


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


# These operators only allocate, or change what a tensor says of itself, so no kernel runs.
_STILL = _names(
    """
    _unsafe_view lift_fresh _local_scalar_dense resize set _sparse_coo_tensor_with_dims_and_tensors
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided
    """
)
# These operators never read their first operand. They take its shape, or overwrite it.
_WRITE_ONLY = _names(
    """
    copy fill zero bernoulli normal uniform zeros_like ones_like full_like rand_like randn_like
    randint_like new_zeros new_ones new_full
    """
)
# These operators touch only the indexed part of their first operand, however large it is.
_LOOK_UPS = _names("embedding index _unsafe_index index_select gather take masked_select")
_UPDATES = _names(
    "index_put _index_put_impl index_copy index_add index_reduce scatter scatter_add scatter_reduce"
)


def moved_bytes(
    operator: Operator, operands: list[torch.Tensor], results: list[torch.Tensor]
) -> int:
    if operator.is_view or operator.name in _STILL:
        return 0
    if operator.name in _LOOK_UPS:
        return touched(operands[1:]) + 2 * touched(results)
    if operator.name in _UPDATES and operator.written and len(operands) > 2:
        return touched(operands[1:]) + operands[-1].numel() * operands[0].element_size()
    if operator.name in _WRITE_ONLY and (operator.written or operator.name != "bernoulli"):
        return touched(operands[1:] + results)
    return touched(operands + results)


def touched(tensors: Iterable[torch.Tensor]) -> int:
    return sum(map(_touched, tensors))


def _touched(tensor: torch.Tensor) -> int:
    if not is_plain(tensor):
        return bytes_of(tensor)
    # A broadcast axis has no stride, and is read once.
    sizes = (
        n if step else min(n, 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return math.prod(sizes) * tensor.element_size()

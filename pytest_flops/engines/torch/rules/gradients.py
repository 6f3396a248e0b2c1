"""Backward costs that depend on which operands need a gradient."""

from __future__ import annotations

import torch

from pytest_flops.costs import formulas
from pytest_flops.engines.torch.rules.registry import Fused
from pytest_flops.model.operation import FREE, Work


def product_and_bias(
    work: Work, left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None, outputs: int
) -> Fused:
    """The backward pass repeats the product for each factor's gradient, and sums the bias's."""
    added = formulas.elementwise(0 if bias is None else outputs)

    def backward(for_left: bool, for_right: bool, for_bias: bool) -> Work:
        return work.times(for_left + for_right).plus(added.times(for_bias))

    return Fused(work.plus(added), (left, right, bias), backward)


def of_this_call(work: Work) -> Fused:
    """Wrap work that depends on `requires_grad`, so that it is not reused for equal shapes.

    An operator inside an autograd Function runs with gradients off. Only the Function's backward
    operator can tell which gradients are needed, from the tensors that were saved.
    """
    return Fused(work, (), lambda: FREE)

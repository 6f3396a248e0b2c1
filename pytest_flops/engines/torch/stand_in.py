"""A call that is not run: weightless outputs, through which gradients still flow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pytest_flops.core import nest
from pytest_flops.engines.torch import active
from pytest_flops.engines.torch.rules.registry import is_inexact
from pytest_flops.engines.torch.weightless import Form


def stand_in(outputs: Any, operands: Sequence[Any]) -> Any:
    """Tensors for the Forms in `outputs`, as if computed from `operands`."""
    forms = list(nest.leaves(outputs, Form))
    tensors = iter(_StandIn.apply(forms, *nest.leaves(list(operands), torch.Tensor)))
    return nest.mapped(lambda form: next(tensors), outputs, Form)


def _make(form: Form) -> torch.Tensor:
    if active.session().executes:
        return torch.zeros(form.shape, dtype=form.dtype, device=form.device)
    return form.tensor()


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forms: list[Form], *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.operands = [(operand.shape, operand.dtype, operand.device) for operand in operands]
        # A checkpoint redoes its work only for nodes that saved something.
        ctx.save_for_backward(torch.empty(0))
        outputs = tuple(map(_make, forms))
        ctx.mark_non_differentiable(*(output for output in outputs if not is_inexact(output)))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        _ = ctx.saved_tensors
        if torch.is_grad_enabled():
            active.session().on_second_derivative()
        needs = zip(ctx.needs_input_grad[1:], ctx.operands, strict=True)
        return None, *(_make(Form.dense(*operand)) if need else None for need, operand in needs)

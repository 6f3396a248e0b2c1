"""A call that is not run: weightless outputs, through which gradients still flow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pytest_flops.common import nest
from pytest_flops.engines.torch import active
from pytest_flops.engines.torch.rules.registry import is_inexact
from pytest_flops.engines.torch.weightless import Form


def stand_in(outputs: Any, operands: Sequence[Any]) -> Any:
    """Tensors for the Forms in `outputs`, as if computed from `operands`."""
    forms = list(nest.leaves(outputs, Form))
    sources = nest.leaves(list(operands), torch.Tensor)
    tensors = iter(_StandIn.apply(forms, *sources))  # type: ignore[no-untyped-call]
    return nest.mapped(lambda form: next(tensors), outputs, Form)


def made(form: Form) -> torch.Tensor:
    if active.session().executes:
        return torch.zeros(form.shape, dtype=form.dtype, device=form.device)
    return form.tensor()


def likenesses(operands: Sequence[Any]) -> list[Any]:
    return [(x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else None for x in operands]


def prepare(ctx: Any) -> None:
    ctx.save_for_backward(torch.empty(0))  # a checkpoint redoes only nodes that saved something
    ctx.set_materialize_grads(False)


def gradients(ctx: Any, needs: Sequence[bool], operands: list[Any]) -> tuple[Any, ...]:
    _ = ctx.saved_tensors
    pairs = zip(needs, operands, strict=True)
    return tuple(made(Form.dense(*operand)) if need else None for need, operand in pairs)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forms: list[Form], *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.operands = likenesses([forms, *operands])
        prepare(ctx)
        outputs = tuple(map(made, forms))
        ctx.mark_non_differentiable(*(output for output in outputs if not is_inexact(output)))
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            active.session().on_second_derivative()
        return gradients(ctx, ctx.needs_input_grad, ctx.operands)

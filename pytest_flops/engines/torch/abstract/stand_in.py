"""A call that is not run: made-up outputs, through which gradients still flow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from pytest_flops.common import nest
from pytest_flops.engines.torch.abstract.values import Values
from pytest_flops.engines.torch.forms import Form, tensors_in
from pytest_flops.engines.torch.recording.meters import Meters
from pytest_flops.engines.torch.recording.recorder import DATAFLOW
from pytest_flops.engines.torch.rules.registry import is_inexact
from pytest_flops.model.tree import Uncounted

Layout = tuple[torch.Size, torch.dtype, torch.device]


class StandIns:
    """Makes the outputs and the gradients of such calls."""

    def __init__(self, meters: Meters, values: Values) -> None:
        self._meters = meters
        self.values = values

    def call(self, outputs: object, operands: object) -> object:
        """Return tensors for the Forms in `outputs`, as if they were computed from `operands`."""
        forms = list(nest.leaves(outputs, Form))
        if not forms:
            return outputs or None
        inputs = tensors_in(operands)
        tensors = iter(_StandIn.apply(self, forms, *inputs))  # type: ignore[no-untyped-call]
        return nest.mapped(lambda form: next(tensors), outputs, Form)

    def gradients(self, ctx: Any, operands: list[Layout | None]) -> tuple[torch.Tensor | None, ...]:
        # Asking for the saved tensors makes a checkpoint redo the call.
        saved, frame = self._meters.storages.under(ctx.saved_tensors), self._meters.ownership.here()
        self._meters.recorder.write(DATAFLOW, frame.node, frame.phase, saved, repeats=0)
        return tuple(
            self.values.make(Form.dense(*layout)) if need and layout else None
            for need, layout in zip(ctx.needs_input_grad, operands, strict=True)
        )

    def on_second_derivative(self) -> None:
        """Report a second derivative, which cannot be taken since the first one was made up."""
        frame = self._meters.ownership.here()
        if frame.region is not None and not frame.region.is_declared:
            self.values.require(f"a second derivative of {frame.region.op}")
        if frame.region is not None:
            reason = "its declared cost does not cover a second derivative"
            self._meters.tree.cannot_count(Uncounted(frame.region.op, frame.node.path, reason))


def layouts(operands: Sequence[object]) -> list[Layout | None]:
    return [(x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else None for x in operands]


def prepare(ctx: FunctionCtx, saved: Sequence[torch.Tensor] = ()) -> None:
    # A checkpoint redoes only the nodes that saved a tensor, so one is always saved.
    ctx.save_for_backward(torch.empty(0), *saved)
    ctx.set_materialize_grads(False)


class _StandIn(torch.autograd.Function):
    """Links made-up outputs to real operands."""

    @staticmethod
    def forward(
        ctx: Any, maker: StandIns, forms: list[Form], *operands: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.maker, ctx.operands = maker, layouts([maker, forms, *operands])
        prepare(ctx)
        outputs = tuple(map(maker.values.make, forms))
        ctx.mark_non_differentiable(*(output for output in outputs if not is_inexact(output)))
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: object) -> tuple[torch.Tensor | None, ...]:
        maker: StandIns = ctx.maker
        if torch.is_grad_enabled():
            maker.on_second_derivative()
        return maker.gradients(ctx, ctx.operands)

"""`autograd.Function`s with a declared cost.

`apply` is often bound to a name at import, so such a Function is caught in its own methods.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch.autograd import Function

from pytest_flops.common import nest
from pytest_flops.costs.cost import Cost
from pytest_flops.costs.registry import Rule
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.abstract import stand_in
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.declared.calls import Declared
from pytest_flops.engines.torch.forms import Form, tensors_in
from pytest_flops.engines.torch.rules.operations import fused_operation
from pytest_flops.model.operation import Operation


class _ForwardCall(NamedTuple):
    """A forward call leaves this record for its backward pass."""

    cost: Cost
    operation: Operation
    operands: list[stand_in.Layout | None] | None  # This is None if the Function itself ran.
    saved: list[torch.Tensor]


class DeclaredFunction:
    """Charges one Function's declared cost, in both passes."""

    def __init__(self, context: Context, declared: Declared, rule: Rule) -> None:
        self._context = context
        self._meters = context.meters
        self._declared = declared
        self._rule = rule
        cls: Any = rule.target
        self._forward, self._setup, self._backward = cls.forward, cls.setup_context, cls.backward
        self._has_setup = cls.setup_context is not Function.setup_context
        self._last: _ForwardCall | None = None

    def install(self, patches: Patches) -> None:
        def forward(*args: object) -> object:
            return self._on_forward(*args)

        forward.__signature__ = inspect.signature(self._forward)  # type: ignore[attr-defined]
        patches.set(self._rule.target, "forward", staticmethod(forward))
        patches.set(self._rule.target, "backward", staticmethod(self._on_backward))
        if self._has_setup:
            patches.set(self._rule.target, "setup_context", staticmethod(self._on_setup))

    def _on_forward(self, *args: object) -> object:
        __tracebackhide__ = True
        if not self._meters.activity.is_on:
            return self._forward(*args)
        operands = args if self._has_setup else args[1:]
        tensors, values = tensors_in(operands), self._context.values
        needs_gradient = any(tensor.requires_grad for tensor in tensors)
        cost, forms, saved = self._declared.ask(self._rule, operands, {}, None, needs_gradient)
        frame, kept = self._meters.ownership.here(), []
        with self._meters.ownership.changed(muted=True):
            if forms is None or saved is None:
                result = self._forward(*args)
            else:
                result = nest.mapped(values.make, forms, Form)
                kept = [*saved.operands, *(tensors_in(result)[i] for i in saved.results)]
                if saved.extra_bytes:
                    extra = Form.dense((saved.extra_bytes,), torch.uint8, tensors[0].device)
                    kept.append(values.make(extra))
        operation = fused_operation(self._rule.op, tensors, tensors_in(result), cost.work)
        if not frame.hidden:
            self._meters.fused.record(operation, frame, tensors, result)
        self._last = _ForwardCall(
            cost, operation, None if forms is None else stand_in.layouts(operands), kept
        )
        if not self._has_setup:
            self._remember(args[0])
        return tuple(result) if forms is not None and isinstance(result, list) else result

    def _remember(self, ctx: Any) -> bool:
        """Returns whether the Function's own code ran."""
        call, self._last = self._last, None
        if call is None:
            return True
        ctx.declared_call = call._replace(saved=[])
        if call.operands is not None:
            stand_in.prepare(ctx, call.saved)
        return call.operands is None

    def _on_setup(self, ctx: object, inputs: object, output: object) -> None:
        if self._remember(ctx):
            self._setup(ctx, inputs, output)

    def _on_backward(self, ctx: object, *gradients: object) -> object:
        call: _ForwardCall | None = getattr(ctx, "declared_call", None)
        if call is None:
            return self._backward(ctx, *gradients)
        frame = self._meters.ownership.here()
        if not frame.muted and (call.cost.backward is None or torch.is_grad_enabled()):
            self._meters.tree.cannot_count(self._rule.missing_backward(frame.node.path))
        with self._meters.ownership.changed(muted=True):
            if call.operands is None:
                result = self._backward(ctx, *gradients)
            else:
                result = self._context.stand_ins.gradients(ctx, call.operands)
        if call.cost.backward is not None:
            written = sum(tensor.nbytes for tensor in tensors_in(result) if not tensor.is_sparse)
            gradient = call.operation.gradient(call.cost.backward.work, written)
            self._meters.recorder.record(gradient, frame)
        return result

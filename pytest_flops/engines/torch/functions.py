"""`autograd.Function`s: those with a declared cost, and those that compute outside PyTorch.

`apply` is often bound to a name at import, so a declared one is caught in its own methods.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.autograd import Function

from pytest_flops.common import nest
from pytest_flops.costs.cost import Cost
from pytest_flops.costs.registry import Rule
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import active, compat, stand_in
from pytest_flops.engines.torch.weightless import Form
from pytest_flops.model.tree import Uncounted

if TYPE_CHECKING:
    from pytest_flops.engines.torch.session import Session


class _Call(NamedTuple):
    cost: Cost
    operands: list[Any] | None  # what `stand_in.gradients` needs, if the code was not run


class DeclaredFunction:
    def __init__(self, session: Session, rule: Rule) -> None:
        self._session = session
        self._rule = rule
        cls = rule.target
        self._forward, self._setup, self._backward = cls.forward, cls.setup_context, cls.backward
        self._has_setup = cls.setup_context is not Function.setup_context
        self._last: _Call | None = None

    def install(self, patches: Patches) -> None:
        def forward(*args: Any) -> Any:
            return self._on_forward(*args)

        forward.__signature__ = inspect.signature(self._forward)  # type: ignore[attr-defined]
        patches.set(self._rule.target, "forward", staticmethod(forward))
        patches.set(self._rule.target, "backward", staticmethod(self._on_backward))
        if self._has_setup:
            patches.set(self._rule.target, "setup_context", staticmethod(self._on_setup))

    def _on_forward(self, *args: Any) -> Any:
        __tracebackhide__ = True
        session, self._last = self._session, None
        if active.local.session is not session:
            return self._forward(*args)
        operands = args if self._has_setup else args[1:]
        cost, forms = session.declared.ask(self._rule, operands, {})
        session.ledger.charge(session.ledger.here(), self._rule.op, cost.work)
        with session.ledger.changed(muted=True):
            if forms is None:
                result = self._forward(*args)
            else:
                result = nest.mapped(stand_in.made, forms, Form)
        self._last = _Call(cost, None if forms is None else stand_in.likenesses(operands))
        if not self._has_setup:
            self._remember(args[0])
        return tuple(result) if forms is not None and isinstance(result, list) else result

    def _remember(self, ctx: Any) -> bool:
        """Returns whether the Function's own code ran."""
        ctx.declared_call = call = self._last
        if call is not None and call.operands is not None:
            stand_in.prepare(ctx)
        return call is None or call.operands is None

    def _on_setup(self, ctx: Any, inputs: Any, output: Any) -> None:
        if self._remember(ctx):
            self._setup(ctx, inputs, output)

    def _on_backward(self, ctx: Any, *gradients: Any) -> Any:
        call, ledger = getattr(ctx, "declared_call", None), self._session.ledger
        if call is None:
            return self._backward(ctx, *gradients)
        frame = ledger.here()
        if call.cost.backward is not None:
            ledger.charge(frame, self._rule.op, call.cost.backward.work)
        if not frame.muted and (call.cost.backward is None or torch.is_grad_enabled()):
            ledger.tree.cannot_count(self._rule.missing_backward(frame.node.path))
        with ledger.changed(muted=True):
            if call.operands is None:
                return self._backward(ctx, *gradients)
            return stand_in.gradients(ctx, ctx.needs_input_grad, call.operands)


def on_memory_escape(session: Session, how: str) -> None:
    """A Function that hands its tensors' memory to other code hides that code's work."""
    frame = session.ledger.here()
    cls = None if frame.muted else _applying() or compat.running_function()
    if cls is not None and not cls.__module__.startswith("torch."):
        reason = f"it computes outside PyTorch, through {how}()"
        item = Uncounted(cls.__name__, frame.node.path, reason, target=cls.__name__)
        session.ledger.tree.cannot_count(item)


def _applying() -> type | None:
    """The Function whose forward is on the stack."""
    if torch.is_grad_enabled():
        return None
    owners = {
        getattr(inspect.unwrap(cls.forward), "__code__", None): cls
        for cls in _subclasses(Function)
        if "forward" in vars(cls)
    }
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code not in owners:
        frame = frame.f_back
    return None if frame is None else owners[frame.f_code]


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)

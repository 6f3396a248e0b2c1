"""Operators that are caught whole, above autograd and the kernels that PyTorch picks for them."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable

import torch

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.declared.calls import Declared
from pytest_flops.engines.torch.forms import tensors_in
from pytest_flops.engines.torch.intercept.kernels import WrappedKernels, is_tracing
from pytest_flops.engines.torch.rules import whole_calls
from pytest_flops.engines.torch.rules.operators import operator_of
from pytest_flops.engines.torch.rules.registry import Call, Fused
from pytest_flops.model.operation import Operation

_RULES = whole_calls.ALWAYS | whole_calls.FOR_COMPLEX_NUMBERS
_Function = Callable[..., object]


class Composites:
    """Charges each of these operators by its own rule, or by one that the user has declared."""

    def __init__(self, context: Context, declared: Declared) -> None:
        self._context = context
        self._meters = context.meters
        self._declared = declared
        self._handlers: dict[compat.OpOverload, _Function] = {}
        self._kernels = WrappedKernels(context.meters.activity)

    def install(self, patches: Patches) -> None:
        patches.callback(self._kernels.close)
        declared = (op for name in self._declared.operators for op in _overloads(name))
        for op in (*_RULES, *declared):
            self._kernels.wrap(op, self.call)
        if "torch.nn.attention.bias" in sys.modules:
            for name in ("causal_lower_right", "causal_upper_left"):
                patches.intercept(f"torch.nn.attention.bias.{name}", _unseen)

    def take_over(self, op: compat.OpOverload, handler: _Function) -> None:
        """Send calls of `op` to `handler(original, *args, **kwargs)`, unless a cost is declared."""
        self._handlers[op] = handler
        self._kernels.wrap(op, self.call)

    def handles(self, op: compat.OpOverload) -> bool:
        return op in _RULES

    def call(
        self, op: compat.OpOverload, original: _Function, /, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        operator = operator_of(op)
        declared = self._declared.for_operator(operator.qualified_name)
        if declared is not None and not is_tracing():
            return self._declared.call(
                declared, functools.partial(self.call, op, original), args, kwargs
            )
        if op in self._handlers:
            return self._handlers[op](original, *args, **kwargs)
        run = functools.partial(original, *args, **kwargs)
        # The shapes of DTensors are global, so the calls on their shards are counted instead.
        if op not in _RULES or is_tracing() or compat.has_dtensors((args, kwargs)):
            return run()
        call = operator.call(args, kwargs, None, self._context.masks)
        try:
            cost = _RULES[op](call)
        except (IndexError, ValueError):
            return run()  # The arguments are wrong, and PyTorch says best how.
        return run() if cost is None else self.charge(op, call, cost, run)

    def charge(
        self,
        op: compat.OpOverload,
        call: Call,
        cost: Fused,
        run: Callable[[], object],
        describe: Callable[[Operation], Operation] | None = None,
    ) -> object:
        """Charge `cost` for `run()`. `describe` may add to the call's record."""
        __tracebackhide__ = True
        planner, operands = self._context.planner, tensors_in((call.args, call.kwargs))
        with contextlib.ExitStack() as stack:
            runs_kernels = True
            if planner is not None and any(map(self._context.values.form_of, operands)):
                stack.enter_context(planner.frugal())
                if op in whole_calls.RECURRENT:  # PyTorch would run it one step at a time.
                    forms, runs_kernels = whole_calls.recurrent_outputs(call), False
                    run = functools.partial(self._context.stand_ins.call, forms, cost.operands)
            name = operator_of(op).name
            return self._meters.fused.run(name, cost, operands, run, None, runs_kernels, describe)


def _unseen(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """A causal bias is a tensor subclass that cannot be made under any dispatch mode."""
    with compat.modes_paused():
        return original(*args, **kwargs)


def _overloads(name: str) -> list[compat.OpOverload]:
    """Return an operator's overloads. One that is not loaded has none, so no model uses it."""
    namespace, _, rest = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), rest, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [op for op in overloads if compat.is_dispatched(op)]

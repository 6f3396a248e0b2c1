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
from pytest_flops.engines.torch.intercept.kernels import wrap_kernel
from pytest_flops.engines.torch.intercept.sharded_attention import attend_on_shards
from pytest_flops.engines.torch.rules import whole_calls
from pytest_flops.engines.torch.rules.operators import operator_of
from pytest_flops.engines.torch.rules.registry import Call, Fused
from pytest_flops.model.trace import Block

_aten = torch.ops.aten
_RULES = whole_calls.ALWAYS | whole_calls.FOR_COMPLEX_NUMBERS
_DROPOUT = (_aten.dropout.default, _aten.dropout_.default)
_ATTENTION = _aten.scaled_dot_product_attention.default


class Composites:
    """Charges them by their own rule, or by one that the user declared."""

    def __init__(self, context: Context, declared: Declared) -> None:
        self._context = context
        self._meters = context.meters
        self._declared = declared

    def install(self, patches: Patches) -> None:
        declared = (op for name in self._declared.operators for op in _overloads(name))
        for op in dict.fromkeys((*_RULES, *_DROPOUT, *declared)):
            wrap_kernel(patches, op, self._meters.activity, functools.partial(self.call, op))
        if "torch.nn.attention.bias" in sys.modules:
            for name in ("causal_lower_right", "causal_upper_left"):
                patches.intercept(f"torch.nn.attention.bias.{name}", _unseen)

    def handles(self, op: compat.OpOverload) -> bool:
        return op in _RULES

    def call(
        self,
        op: compat.OpOverload,
        original: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        __tracebackhide__ = True
        operator = operator_of(op)
        declared = self._declared.for_operator(operator.qualified_name)
        if declared is not None:
            return self._declared.call(
                declared, functools.partial(self.call, op, original), args, kwargs
            )
        run: Callable[[], object] = functools.partial(original, *args, **kwargs)
        call = operator.call(args, kwargs, None, self._context.masks)
        if op in _DROPOUT:
            return self._dropout(call, run)
        if compat.has_dtensors((args, kwargs)):  # their shapes are global, so the local calls count
            result = attend_on_shards(call) if op is _ATTENTION else None
            return run() if result is None else result
        try:
            cost = _RULES[op](call) if op in _RULES else None
        except (IndexError, ValueError):
            return run()  # the arguments are wrong, and PyTorch says best how
        if cost is None:
            return run()
        if op is _ATTENTION and len(args) > 4 and not self._context.settings.is_watching:
            # With dropout, a CPU leaves its fused kernel, which an accelerator does not.
            run = functools.partial(original, *args[:4], 0.0, *args[5:], **kwargs)
        return self._fused(op, call, cost, run)

    def _fused(
        self, op: compat.OpOverload, call: Call, cost: Fused, run: Callable[[], object]
    ) -> object:
        __tracebackhide__ = True
        planner, operands = self._context.planner, tensors_in((call.args, call.kwargs))
        with contextlib.ExitStack() as stack:
            runs_kernels = True
            if planner is not None and any(map(self._context.values.form_of, operands)):
                stack.enter_context(planner.frugal())
                if op in whole_calls.RECURRENT:  # unrolling would take a step at a time
                    forms, runs_kernels = whole_calls.recurrent_outputs(call), False
                    run = functools.partial(self._context.stand_ins.call, forms, cost.operands)
            name = operator_of(op).name
            return self._meters.fused.run(name, cost, operands, run, None, runs_kernels)

    def _dropout(self, call: Call, run: Callable[[], object]) -> object:
        """An accelerator keeps a byte for each element, where a CPU keeps a whole number."""
        __tracebackhide__ = True
        source, shard = call[0], compat.local_shard(call[0])
        if not (call["train"] and 0 < call["p"] < 1) or source.is_nested:
            return run()
        blocks: list[Block] = []
        try:
            with self._meters.storages.allocations.collecting() as blocks:
                return run()
        finally:
            if blocks and not compat.is_on_gpu(shard):
                blocks[0].nbytes = min(blocks[0].nbytes, shard.numel())


def _unseen(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """A causal bias is a tensor subclass that cannot be made under any dispatch mode."""
    with compat.modes_paused():
        return original(*args, **kwargs)


def _overloads(name: str) -> list[compat.OpOverload]:
    """None for an operator that is not loaded: the model cannot be using it."""
    namespace, _, rest = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), rest, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [op for op in overloads if compat.is_dispatched(op)]

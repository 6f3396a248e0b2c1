"""Operators that are counted whole, above the kernels that PyTorch picks for them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from pytest_flops.common import nest
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import active, compat
from pytest_flops.engines.torch.operators import operator_of
from pytest_flops.engines.torch.rules import attention, convolutions, products, recurrent
from pytest_flops.engines.torch.rules.registry import Call
from pytest_flops.engines.torch.stand_in import stand_in
from pytest_flops.engines.torch.weightless import Form

_aten: Any = torch.ops.aten
_RECURRENT = {
    getattr(getattr(_aten, name), overload): functools.partial(recurrent.layers, cell)
    for name, cell in {
        "lstm": "lstm_cell",
        "gru": "gru_cell",
        "rnn_tanh": "rnn_cell",
        "rnn_relu": "rnn_cell",
    }.items()
    for overload in ("input", "data")
}
_CONVOLUTIONS = [
    getattr(packet, overload)
    for rank in (1, 2, 3)
    for packet in (getattr(_aten, f"conv{rank}d"), getattr(_aten, f"conv_transpose{rank}d"))
    for overload in packet.overloads()
]
_RULES: dict[Any, Callable[[Call], Any]] = {
    _aten.scaled_dot_product_attention.default: attention.scaled_dot_product,
    _aten.einsum.default: products.einsum,
    _aten.tensordot.default: products.tensordot,
    _aten.linalg_vecdot.default: products.vecdot,
    **_RECURRENT,
    **{op: functools.partial(convolutions.of_complex_numbers, op) for op in _CONVOLUTIONS},
    **dict.fromkeys(compat.linear_cross_entropy_operators(), products.linear_cross_entropy),
}


def install(patches: Patches) -> None:
    for op in _RULES:
        patches.enter_context(compat.kernel_wrapped(op, functools.partial(call, op)))
    if "torch.nn.attention.bias" in sys.modules:
        for name in ("causal_lower_right", "causal_upper_left"):
            patches.intercept(f"torch.nn.attention.bias.{name}", _unseen)


def _unseen(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A causal bias is a tensor subclass that cannot be made under any dispatch mode."""
    with compat.modes_paused():
        return original(*args, **kwargs)


def handles(op: Any) -> bool:
    return op in _RULES


def call(op: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    session, rule = active.local.session, _RULES.get(op)
    run = functools.partial(original, *args, **kwargs)
    if session is None or rule is None:
        return run()
    operator = operator_of(op)
    declared = session.declared.operators.get(operator.qualified_name)
    if declared is not None and not session.declared.is_running(declared):
        return session.declared.call(declared, functools.partial(call, op, original), args, kwargs)
    arguments = operator.call(args, kwargs)
    try:
        cost = rule(arguments)
    except (IndexError, ValueError):
        return run()  # the arguments are wrong, and PyTorch says best how
    if cost is None:
        return run()
    tensors = nest.leaves(cost.operands, torch.Tensor)
    if session.planner is None or not any(map(session.values.form_of, tensors)):
        return session.ledger.run_fused(operator.name, cost, run)
    if op in _RECURRENT:  # unrolling would take a step at a time
        run = functools.partial(stand_in, _recurrent_outputs(arguments), cost.operands)
    with session.planner.frugal():
        return session.ledger.run_fused(operator.name, cost, run)


def _recurrent_outputs(arguments: Call) -> tuple[Form, ...]:
    source, states = arguments[0], recurrent.states_of(arguments)
    width = states[0].shape[-1] * (2 if arguments["bidirectional"] else 1)
    shapes = [(*source.shape[:-1], width), *(state.shape for state in states)]
    return tuple(Form.dense(shape, source.dtype, source.device) for shape in shapes)

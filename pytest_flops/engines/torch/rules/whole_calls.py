"""Operators that are counted whole, above the kernels that PyTorch picks for them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.forms import Form
from pytest_flops.engines.torch.rules import convolutions, linalg, products, recurrent
from pytest_flops.engines.torch.rules.registry import Call, Fused, Saved
from pytest_flops.model.operation import FREE

# A rule that returns None leaves the call to the rules of the kernels underneath.
WholeRule = Callable[[Call], Fused | None]

_aten = torch.ops.aten


def _one_hot(call: Call) -> Fused | None:
    """Only the CPU's kernel reads the indices back, to check their range."""
    return Fused(FREE, [call[0]], lambda *needs: FREE, Saved()) if call[1] > 0 else None


RECURRENT: dict[compat.OpOverload, WholeRule] = {
    getattr(getattr(_aten, name), overload): functools.partial(recurrent.layers, cell)
    for name, cell in {
        "lstm": "lstm_cell",
        "gru": "gru_cell",
        "rnn_tanh": "rnn_cell",
        "rnn_relu": "rnn_cell",
    }.items()
    for overload in ("input", "data")
}
ALWAYS: dict[compat.OpOverload, WholeRule] = {
    _aten.einsum.default: products.einsum,
    _aten.tensordot.default: products.tensordot,
    _aten.linalg_vecdot.default: products.vecdot,
    _aten.one_hot.default: _one_hot,
    _aten.linalg_svdvals.default: functools.partial(linalg.values_alone, "svd_values"),
    _aten.linalg_eigvalsh.default: functools.partial(linalg.values_alone, "eigh_values"),
    _aten.linalg_eigvals.default: functools.partial(linalg.values_alone, "eig_values"),
    **RECURRENT,
    **dict.fromkeys(compat.linear_cross_entropy_operators(), products.linear_cross_entropy),
}
# PyTorch spells these out for complex numbers. Other calls are left to the kernels' rules.
FOR_COMPLEX_NUMBERS: dict[compat.OpOverload, WholeRule] = {
    op: functools.partial(convolutions.of_complex_numbers, op)
    for rank in (1, 2, 3)
    for packet in (getattr(_aten, f"conv{rank}d"), getattr(_aten, f"conv_transpose{rank}d"))
    for op in (getattr(packet, overload) for overload in packet.overloads())
}


def recurrent_outputs(call: Call) -> tuple[Form, ...]:
    source, states = call[0], recurrent.states_of(call)
    width = states[0].shape[-1] * (2 if call["bidirectional"] else 1)
    shapes = [(*source.shape[:-1], width), *(state.shape for state in states)]
    return tuple(Form.dense(shape, source.dtype, source.device) for shape in shapes)

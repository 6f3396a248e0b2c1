"""RNN, GRU and LSTM layers, counted as if unrolled, whatever kernel runs them."""

from __future__ import annotations

import functools
import math
from typing import Any

from pytest_flops.costs import formulas
from pytest_flops.costs.formulas import FUSED
from pytest_flops.engines.torch.rules.elementwise import arithmetic_on
from pytest_flops.engines.torch.rules.registry import Call, Fused, Saved, rule
from pytest_flops.model.operation import FREE, Work

_GATES = {"lstm_cell": 4, "gru_cell": 3, "rnn_cell": 1}


def states_of(call: Call) -> list[Any]:
    return list(call["hx"]) if isinstance(call["hx"], list | tuple) else [call["hx"]]


def layers(cell: str, call: Call) -> Fused:
    source, states, weights = call[0], states_of(call), call["params"]
    tokens = math.prod(source.shape[:-1])  # Packed data holds no padding.
    sequences, units = states[0].shape[1], states[-1].shape[-1]
    directions = 2 if call["bidirectional"] else 1
    per_direction = len(weights) // (call["num_layers"] * directions)
    projects = states[0].shape[-1] != units

    def through(weight: Any, rows: int = tokens) -> Work:
        return formulas.product(rows, weight.numel(), weight.is_complex())

    def cells(each: int) -> Work:
        return formulas.elementwise(tokens * units, each)

    def backward(for_source: bool, *needs: bool) -> Work:
        for_states, for_weights = needs[: len(states)], needs[len(states) :]
        work, for_input = FREE, for_source
        for layer in range(0, len(weights), per_direction * directions):
            for_output = False
            for start in range(layer, layer + per_direction * directions, per_direction):
                own = weights[start : start + per_direction]
                wanted = for_weights[start : start + per_direction]
                if not (for_input or any(wanted) or any(for_states)):
                    continue
                for_output = True
                # The first step's state is the initial one, which seldom asks for a gradient.
                carried = tokens if for_states[0] else tokens - sequences
                work = work.plus(through(own[0]).times(for_input + wanted[0]))
                work = work.plus(through(own[1], carried + tokens * wanted[1]))
                work = work.plus(through(own[-1]).times(projects * (1 + wanted[-1])))
                work = work.plus(cells(FUSED[cell].backward))
            for_input = for_output
        return work

    forward = cells(FUSED[cell].forward * call["num_layers"] * directions)
    for weight in weights:
        forward = forward.plus(
            through(weight) if weight.ndim == 2 else Work(other=tokens * weight.numel())
        )
    # The kernel saves the gates, the cell's state and the next layer's input, for each token and
    # layer.
    each = _GATES[cell] + (cell != "rnn_cell")
    reserve = tokens * units * directions * (call["num_layers"] * (each + 1) - 1)
    saved = Saved([source, *states], (0,), reserve * source.element_size())
    return Fused(forward, [source, *states, *weights], backward, saved)


def _quantized_layers(cell: str, call: Call) -> Work:
    tokens, width = math.prod(call[0].shape[:-1]), call[0].shape[-1]
    units = states_of(call)[0].shape[-1]
    directions, depth = 2 if call["bidirectional"] else 1, call["num_layers"] or 1
    contracted = width + (depth - 1) * directions * units + depth * units
    cells = formulas.elementwise(tokens * units * depth * directions, FUSED[cell].forward)
    return formulas.product(tokens * directions * _GATES[cell] * units, contracted).plus(cells)


for _cell, _names in {
    "lstm_cell": "quantized_lstm quantized::quantized_lstm_cell_dynamic",
    "gru_cell": "quantized_gru quantized::quantized_gru_cell_dynamic",
    "rnn_cell": "quantized::quantized_rnn_tanh_cell_dynamic "
    "quantized::quantized_rnn_relu_cell_dynamic",
}.items():
    rule(_names)(functools.partial(_quantized_layers, _cell))


def _fused_cell(cell: str, call: Call) -> Fused:
    """A GPU runs everything after the products of the gates as one kernel."""
    forward, backward = (arithmetic_on(call.out, each) for each in FUSED[cell])
    biases = [bias for bias in (call["input_bias"], call["hidden_bias"]) if bias is not None]
    added = arithmetic_on(call["input_gates"])

    def gradients(*needs: bool) -> Work:
        return backward.plus(added.times(sum(needs[3:])))

    operands = [call[0], call[1], call[2], *biases]
    return Fused(forward.plus(added.times(len(biases))), operands, gradients)


rule("_thnn_fused_lstm_cell")(functools.partial(_fused_cell, "lstm_cell"))
rule("_thnn_fused_gru_cell")(functools.partial(_fused_cell, "gru_cell"))

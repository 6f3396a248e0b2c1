"""Each counter's figure as a multiple of the closed form for matrix products.

FlopCounterMode runs on real CPU tensors. fvcore counts multiply-adds, which are doubled here, and
has no backward pass. `tabulate` has no matmul class, so these cases do little other work.
"""

import contextlib
import io
import re
import warnings

import flax.linen as linen
import jax
import jax.numpy as jnp
import torch
from flax import nnx
from fvcore.nn import FlopCountAnalysis
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from pytest_flops import count

PASSES = "forward", "backward"


def row_pairs(case, expected, counters):
    """`counters` has a function for each tool, or None where the tool does not apply."""
    figures = []
    for counter in counters:
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                figures.append(counter() if counter else (None, None))
        except Exception:
            figures.append(("raises", "raises"))
    return [
        [case, which, f"{right:,}", *(cell(pair[index], right) for pair in figures)]
        for index, (which, right) in enumerate(zip(PASSES, expected, strict=False))
    ]


def cell(figure, right):
    if figure is None or isinstance(figure, str):
        return figure or ""
    return "exact" if figure == right else f"{figure / right:.2f}x"


def ours(model, x):
    report = count(model, x)
    return report.matmul.forward, report.matmul.backward


class Weighted(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.weights)


def flop_counter_mode(model, x):
    with FlopCounterMode(display=False) as counter:
        output = model(x)
        output = output[0] if isinstance(output, tuple) else output
        forward = counter.get_total_flops()
        if output.requires_grad:
            output.sum().backward()
    return forward, counter.get_total_flops() - forward


def fvcore(model, x):
    by_operator = FlopCountAnalysis(model, x).by_operator()
    return 2 * sum(macs for name, macs in by_operator.items() if "norm" not in name), None


def pytorch():
    attention = nn.functional.scaled_dot_product_attention
    depthwise = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1, groups=32) for _ in range(2)))
    encoder = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True).eval().requires_grad_(False)
    dense, pairs, taps = 2 * 8 * 64 * 64, 4 * 2 * 4 * 32 * 32 * 64, 2 * 2 * 64 * 32 * 9
    gates, first_state = 2 * 60 * 512, 2 * 3 * 512 * 128
    cases = {
        "two linear layers": (
            nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)),
            (8, 64),
            (2 * dense, 3 * dense),
        ),
        "fused attention": (
            Weighted(lambda x, *qkv: x + attention(*qkv), *[(2, 4, 32, 64)] * 3),
            (1,),
            (pairs, 2 * pairs),
        ),
        "encoder layer in eval mode": (
            encoder,
            (2, 64, 128),
            (2 * 128 * 128 * (4 * 128 + 2 * 256) + 4 * 2 * 64 * 64 * 128,),
        ),
        "LSTM": (nn.LSTM(64, 128), (20, 3, 64), (gates * 192, gates * (192 + 128) - first_state)),
        "depthwise convolutions": (depthwise, (2, 32, 8, 8), (2 * taps, 3 * taps)),
        "matrix times vector": (
            Weighted(lambda x, w: torch.mv(w, x), (64, 128)),
            (128,),
            (2 * 64 * 128,) * 2,
        ),
    }
    rows = []
    for case, (model, shape, expected) in cases.items():
        arguments = model, torch.randn(shape)
        counters = [lambda f=f, a=arguments: f(*a) for f in (ours, flop_counter_mode, fvcore)]
        rows += row_pairs(case, expected, [*counters, None])
    return rows


def tabulate(model, x):
    """The whole model's `flops`, which is the first number in the table's first row."""
    options = {"compute_flops": True, "console_kwargs": {"width": 300, "force_terminal": False}}
    if isinstance(model, linen.Module):
        table = model.tabulate(jax.random.key(0), x, **options)
    else:
        table = nnx.tabulate(model, x, **options)
    return int(re.search(r"│ +(\d+) +│", table)[1]), None


class Step(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(64, use_bias=False)(x), None


def flax():
    dense = 2 * 8 * 64 * 64
    scanned = linen.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=12)
    attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0))
    cases = {
        "linen Dense": (Step(), (8, 64), dense),
        "linen scan over 12 layers": (scanned(), (8, 64), 12 * dense),
        "linen LSTM": (linen.RNN(linen.LSTMCell(16)), (4, 32, 16), 2 * 4 * 32 * 4 * 16 * 32),
        "linen Conv, SAME padding": (linen.Conv(2, (2, 2)), (1, 4, 4, 1), 2 * 16 * 8),
        "NNX MultiHeadAttention": (attention, (1, 4, 16), 4 * 2 * 4 * 16 * 16 + 4 * 4 * 4 * 16),
    }
    rows = []
    for case, (model, shape, forward) in cases.items():
        mine, theirs = (lambda f=f, m=model, s=shape: f(m, jnp.ones(s)) for f in (ours, tabulate))
        rows += row_pairs(case, (forward,), [mine, None, None, theirs])
    return rows

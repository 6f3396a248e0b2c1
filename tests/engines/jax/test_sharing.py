"""Equal layers are differentiated once, which changes no figure. A count keeps nothing alive."""

import gc
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.extend.core import Jaxpr

from pytest_flops import count, spec
from pytest_flops.engines.jax.tracing import sharing

WIDTH = 16
X = spec(2, 8, WIDTH)


class Block(nn.Module):
    widening: int = 4

    @nn.compact
    def __call__(self, x):
        x = x + nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(self.widening * WIDTH)(nn.LayerNorm()(x))))


class Gated(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + nnx.silu(self.up(self.norm(x))) * nnx.relu(x)


def tied(w, x):
    for index in range(3):
        with jax.named_scope(f"layer{index}"):
            x = jax.nn.gelu(x @ w) + jnp.sin(x)
    return x


MODELS = {
    "linen": lambda: (nn.Sequential([Block(), Block(), Block(2), Block()]), X),
    "remat": lambda: (nn.Sequential([nn.remat(Block)() for _ in range(3)]), X),
    "nnx": lambda: (nnx.eval_shape(lambda: nnx.Sequential(*map(Gated, [nnx.Rngs(0)] * 3))), X),
    "tied": lambda: (tied, spec(WIDTH, WIDTH), X),
}


def figures(report):
    return {
        path: (n.forward, n.backward, n.recompute, n.calls, n.activation_bytes, n.moved_bytes)
        for path, n in report.modules.items()
    }


@pytest.mark.parametrize("name", MODELS)
def test_shared_and_unshared_tracing_agree_on_every_module(monkeypatch, name):
    shared = count(*MODELS[name]())
    monkeypatch.setattr(sharing, "FEWEST_EQUATIONS", sys.maxsize)
    unshared = count(*MODELS[name]())
    assert figures(shared) == figures(unshared)
    assert shared.peak_bytes == unshared.peak_bytes


def test_repeated_counts_keep_no_jaxprs():
    def jaxprs_after(counts):
        for _ in range(counts):
            count(nn.Sequential([Block(), Block()]), X)
        gc.collect()
        return sum(type(item) is Jaxpr for item in gc.get_objects())

    before = jaxprs_after(2)
    # A count makes over 60. Older versions of JAX keep a few tiny ones, in caches of a fixed size.
    assert jaxprs_after(3) < before + 3 * 10

"""A Flax language model before and after each change. `CHANGED=1` selects the later one."""

import os
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

from pytest_flops import spec

WIDTH, HEADS, LENGTH, WORDS, LAYERS = 128, 4, 128, 2048, 3


@dataclass(frozen=True)
class Config:
    dtype: str = "bfloat16"
    remat: str | None = None  # the policy's name
    upcast: bool = False
    logs: bool = False
    first_layer: int = 0
    jitted: bool = False

    @property
    def dtypes(self):
        return {"dtype": jnp.dtype(self.dtype), "param_dtype": jnp.dtype(self.dtype)}


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x):
        dtypes = self.config.dtypes
        x += nn.MultiHeadAttention(HEADS, name="attn", **dtypes)(nn.LayerNorm(**dtypes)(x))
        if self.config.logs:
            jax.debug.print("{}", x.max())
        hidden = nn.gelu(nn.Dense(4 * WIDTH, name="up", **dtypes)(x))
        return x + nn.Dense(WIDTH, name="down", **dtypes)(hidden)


class Head(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x):
        logits = nn.Dense(WORDS, **self.config.dtypes)(x)
        return nn.log_softmax(logits.astype("float32") if self.config.upcast else logits)


class Model(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, tokens):
        config = self.config
        block = nn.jit(Block) if config.jitted else Block
        if config.remat:
            block = nn.remat(block, policy=getattr(jax.checkpoint_policies, config.remat))
        x = nn.Embed(WORDS, WIDTH, name="embed", **config.dtypes)(tokens)
        for number in range(config.first_layer, config.first_layer + LAYERS):
            x = block(config, name=f"layers_{number}")(x)
        return Head(config, name="head")(x).mean()


# What the model is like at first, and what changes.
CHANGES = {
    "float32": ({}, {"dtype": "float32"}),
    "lost_checkpointing": ({"remat": "nothing_saveable"}, {"remat": None}),
    "saves_everything": ({"remat": "nothing_saveable"}, {"remat": "everything_saveable"}),
    "more_recomputation": ({"remat": "dots_saveable"}, {"remat": "nothing_saveable"}),
    "upcast_logits": ({}, {"upcast": True}),
    "new_sync": ({}, {"logs": True}),
    "renumbered": ({}, {"first_layer": 1}),
    "jit": ({}, {"jitted": True}),
    "lower_precision": ({"dtype": "float32"}, {"dtype": "bfloat16"}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_jax(flops, change):
    before, after = CHANGES[change]
    config = replace(Config(**before), **(after if os.environ["CHANGED"] == "1" else {}))
    flops(Model(config), spec(2, LENGTH, dtype="int32"))

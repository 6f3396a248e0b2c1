"""A PyTorch language model before and after each change. `CHANGED=1` selects the later one."""

import os
from contextlib import nullcontext
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from pytest_flops import spec

WIDTH, HEADS, LENGTH, WORDS, LAYERS, EXPERTS = 128, 4, 128, 2048, 3, 16


@dataclass(frozen=True)
class Config:
    dtype: torch.dtype = torch.bfloat16
    device: str = "meta"
    autocast: bool = False
    checkpointed: bool = False
    fused: bool = True
    upcast: bool = False
    logs: bool = False
    frozen: bool = False
    first_layer: int = 0
    reshapes: bool = False
    compiled: bool = False
    decodes: bool = False
    copies_cache: bool = False
    routing_seed: int | None = None
    accelerator: str | None = None
    masked: bool = False
    math_only: bool = False
    spelt_out_activation: bool = False
    words: int = WORDS
    keeps_logits: bool = False
    breaks_graph: bool = False
    batch: int = 2


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        if config.decodes:
            self.register_buffer("cache", torch.zeros(2, 2, HEADS, 4096, WIDTH // HEADS))

    def forward(self, x):
        split = torch.Tensor.reshape if self.config.reshapes else torch.Tensor.view
        q, k, v = split(self.qkv(x), *x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        if self.config.decodes:
            self.cache[0, :, :, -1:], self.cache[1, :, :, -1:] = k, v
            k, v = self.cache.clone() if self.config.copies_cache else self.cache
        if self.config.fused:
            mask = q.new_ones(LENGTH, LENGTH, dtype=torch.bool) if self.config.masked else None
            with sdpa_kernel(SDPBackend.MATH) if self.config.math_only else nullcontext():
                mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        else:
            mixed = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(mlp() for _ in range(EXPERTS))
        # The backward pass adds up a whole gradient of this for each expert that got a token.
        self.stacked = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(-1).max(-1)
        mixed = torch.zeros_like(tokens)
        for index in choices.unique().tolist():
            (rows,) = torch.where(choices == index)
            result = self.experts[index](tokens[rows]) @ self.stacked[index]
            mixed.index_add_(0, rows, result * weights[rows, None])
        return mixed.view_as(x)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.norm, self.attn = nn.LayerNorm(WIDTH), Attention(config)
        self.mlp = mlp() if config.routing_seed is None else Mixture()

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        if self.config.logs:
            self.largest = x.max().item()
        if self.config.breaks_graph:
            torch._dynamo.graph_break()
        if self.config.spelt_out_activation:
            hidden = self.mlp[0](x)
            return x + self.mlp[2](hidden * torch.sigmoid(1.7 * hidden))
        return x + self.mlp(x)


class Head(nn.Linear):
    def __init__(self, config):
        super().__init__(WIDTH, config.words)
        self.upcast, self.kept = config.upcast, [] if config.keeps_logits else None

    def forward(self, x):
        logits = super().forward(x)
        if self.kept is not None:
            self.kept.append(logits.detach())
        return (logits.float() if self.upcast else logits).log_softmax(-1)


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embed = nn.Embedding(WORDS, WIDTH)
        numbers = range(config.first_layer, config.first_layer + LAYERS)
        self.layers = nn.ModuleDict({str(number): Block(config) for number in numbers})
        self.head = Head(config)
        self.embed.requires_grad_(not config.frozen)
        self.layers.requires_grad_(not config.frozen)

    def forward(self, tokens):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.config.autocast):
            x = self.embed(tokens)
            for layer in self.layers.values():
                is_checkpointed = self.config.checkpointed
                x = checkpoint(layer, x, use_reentrant=False) if is_checkpointed else layer(x)
            return self.head(x).mean()


REAL = {"device": "cpu", "dtype": torch.float32}
A100 = {"accelerator": "a100", "batch": 256}
# What the model is like at first, and what changes.
CHANGES = {
    "float32": ({}, {"dtype": torch.float32}),
    "lost_autocast": ({**REAL, "autocast": True}, {"autocast": False}),
    "lost_checkpointing": ({"checkpointed": True}, {"checkpointed": False}),
    "more_recomputation": ({}, {"checkpointed": True}),
    "eager_attention": ({}, {"fused": False}),
    "math_attention": ({}, {"math_only": True}),
    "upcast_logits": ({}, {"upcast": True}),
    "copied_cache": ({"decodes": True}, {"copies_cache": True}),
    "new_sync": (REAL, {"logs": True}),
    "unfrozen": ({"frozen": True}, {"frozen": False}),
    "larger_activation": ({"fused": False}, {"spelt_out_activation": True}),
    "written_out_attention": (A100, {"fused": False}),
    "mask": (A100, {"masked": True}),
    "unaligned": (A100, {"words": WORDS - 1}),
    "leak": (A100, {"keeps_logits": True}),
    "graph_break": ({**A100, "compiled": True}, {"breaks_graph": True}),
    "lost_compilation": ({**A100, "compiled": True}, {"compiled": False}),
    "compilation": (A100, {"compiled": True}),
    "padding": ({**A100, "words": WORDS - 47}, {"words": WORDS}),
    "real_weights": ({}, {"device": "cpu"}),
    "renumbered": ({}, {"first_layer": 1}),
    "reshape": ({}, {"reshapes": True}),
    "jit": ({}, {"compiled": True}),
    "lower_precision": ({"dtype": torch.float32}, {"dtype": torch.bfloat16}),
    "autocast": (REAL, {"autocast": True}),
    "fused_attention": ({"fused": False}, {"fused": True}),
    "other_routing": ({**REAL, "routing_seed": 0}, {"routing_seed": 1}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_torch(flops, change):
    before, after = CHANGES[change]
    config = replace(Config(**before), **(after if os.environ["CHANGED"] == "1" else {}))
    torch.manual_seed(config.routing_seed or 0)
    with torch.device(config.device):
        model = Model(config).to(config.dtype)
    shape = config.batch, 1 if config.decodes else LENGTH if config.routing_seed is None else 6
    is_real = before.get("device") == "cpu"
    tokens = torch.randint(WORDS, shape) if is_real else spec(*shape, dtype="int64")
    with torch.set_grad_enabled(not config.decodes):
        model = torch.compile(model) if config.compiled else model
        flops.using(device=config.accelerator)(model, tokens)

"""A PyTorch GPT with a key-value cache, an optional sliding window and optional checkpointing."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


@dataclass
class Config:
    vocabulary: int = 8192
    width: int = 256
    heads: int = 4
    layers: int = 6
    hidden: int = 1024
    window: int | None = None
    checkpointed: bool = False


@dataclass
class Cache:
    """Keys and values of the tokens so far, by layer."""

    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer in self.layers:
            old_keys, old_values = self.layers[layer]
            keys, values = torch.cat([old_keys, keys], 2), torch.cat([old_values, values], 2)
        self.layers[layer] = keys, values
        return keys, values


class Attention(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.out = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.config.heads, -1)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            k, v = cache.extend(self.index, k, v)
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=x.device)
        past = k.shape[2] - q.shape[2]
        mask.tril_(past)
        if self.config.window is not None:
            mask.triu_(past - self.config.window + 1)
        return self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, config.hidden)
        self.down = nn.Linear(config.hidden, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.attn_norm, self.attn = nn.LayerNorm(config.width), Attention(config, index)
        self.mlp_norm, self.mlp = nn.LayerNorm(config.width), MLP(config)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.attn(self.attn_norm(x), cache)
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.checkpointed = config.checkpointed
        self.embed = nn.Embedding(config.vocabulary, config.width)
        self.layers = nn.ModuleList(Block(config, index) for index in range(config.layers))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            if self.checkpointed and self.training:
                x = checkpoint(layer, x, cache, use_reentrant=False)
            else:
                x = layer(x, cache)
        return self.head(self.norm(x))

"""A Flax linen vision transformer whose layers are scanned."""

import flax.linen as nn
import jax


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, None]:
        width = x.shape[-1]
        x = x + nn.MultiHeadAttention(self.heads, name="attn")(nn.LayerNorm()(x))
        hidden = nn.gelu(nn.Dense(4 * width, name="up")(nn.LayerNorm()(x)))
        return x + nn.Dense(width, name="down")(hidden), None


class ViT(nn.Module):
    width: int = 192
    heads: int = 3
    depth: int = 12
    patch: int = 16

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(self.width, (self.patch, self.patch), self.patch, name="patches")(images)
        x = x.reshape(len(x), -1, self.width)
        x = x + self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        layers = nn.scan(
            Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.depth
        )
        x, _ = layers(self.heads, name="layers")(x)
        return nn.Dense(1000, name="head")(nn.LayerNorm()(x).mean(1))

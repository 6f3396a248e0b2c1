"""Well-known architectures in Flax, with their published widths and fewer layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Encoder(nn.Module):
    """A layer of GPT-2, BERT or ViT."""

    heads: int
    is_causal: bool = False
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x, _=None):
        drop = nn.Dropout(self.dropout, deterministic=False)
        mask = nn.make_causal_mask(x[..., 0]) if self.is_causal else None
        x = x + drop(nn.MultiHeadAttention(self.heads)(nn.LayerNorm()(x), mask=mask))
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x)))
        return x + drop(nn.Dense(x.shape[-1])(hidden)), None


def rotated(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Llama(nn.Module):
    """A layer of Llama, or with `experts` one of Mixtral in which each token meets all experts."""

    heads: int
    experts: int = 0

    @nn.compact
    def __call__(self, x, _=None):
        width, normed = x.shape[-1], nn.RMSNorm()(x)
        q, k, v = (
            nn.DenseGeneral((heads, width // self.heads), use_bias=False)(normed)
            for heads in (self.heads, self.heads // 4, self.heads // 4)
        )
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + nn.DenseGeneral(width, (-2, -1), use_bias=False)(mixed)
        normed, shape = nn.RMSNorm()(x), (self.experts or 1, 11 * width // 4)
        gate, up = (nn.DenseGeneral(shape, use_bias=False)(normed) for _ in range(2))
        hidden = nn.silu(gate) * up
        if self.experts:
            hidden *= nn.softmax(nn.Dense(self.experts)(normed))[..., None]
        return x + nn.DenseGeneral(width, (-2, -1), use_bias=False)(hidden), None


class Mixer(nn.Module):
    """A layer of MLP-Mixer."""

    @nn.compact
    def __call__(self, x, _=None):
        def mlp(x):
            return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(4 * x.shape[-1])(x)))

        x = x + mlp(nn.LayerNorm()(x).mT).mT
        return x + mlp(nn.LayerNorm()(x)), None


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.RNN(nn.LSTMCell(x.shape[-1]))(x), None


class Stack(nn.Module):
    """Layers between an embedding of tokens or of patches, and a head."""

    layer: type
    settings: tuple
    depth: int
    width: int
    classes: int
    is_scanned: bool = False
    is_remat: bool = False

    @nn.compact
    def __call__(self, x):
        is_image = x.ndim == 4
        if is_image:
            x = nn.Conv(self.width, (16, 16), 16)(x).reshape(len(x), -1, self.width)
        else:
            x = nn.Embed(self.classes, self.width)(x)
        layer = (
            nn.remat(self.layer, prevent_cse=not self.is_scanned) if self.is_remat else self.layer
        )
        if self.is_scanned:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(layer, length=self.depth, **axes)(*self.settings)(x, None)
        else:
            for _ in range(self.depth):
                x, _ = layer(*self.settings)(x)
        x = nn.LayerNorm()(x)
        return nn.Dense(self.classes)(x.mean(1) if is_image else x)


class ResNet(nn.Module):
    """ResNet-18, which normalises with the statistics of each batch."""

    blocks: int = 2

    @nn.compact
    def __call__(self, x):
        def convolve(x, width, side, stride=1):
            x = nn.Conv(width, (side, side), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

        x = nn.max_pool(nn.relu(convolve(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for width in (64, 128, 256, 512):
            for _ in range(self.blocks):
                stride = width // x.shape[-1]
                y = convolve(nn.relu(convolve(x, width, 3, stride)), width, 3)
                x = nn.relu(y + (x if stride == 1 else convolve(x, width, 1, stride)))
        return nn.Dense(1000)(x.mean((1, 2)))


class UNet(nn.Module):
    """The U-Net of a diffusion model, with a class for each pixel."""

    widths: tuple = (64, 128, 256)

    @nn.compact
    def __call__(self, x):
        def block(x, width):
            for _ in range(2):
                x = nn.silu(nn.GroupNorm(8)(nn.Conv(width, (3, 3))(x)))
            return x

        skips = []
        for width in self.widths:
            skips.append(x := block(x, width))
            x = nn.avg_pool(x, (2, 2), (2, 2))
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2), (2, 2))(x)
            x = block(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return nn.Dense(8)(x)

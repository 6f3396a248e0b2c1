"""MaxText's published rates on TPUs, as the work of one chip with its collectives hidden."""

import re

from benchmarks.estimates.runs import Run, markdown_rows
from pytest_flops import Device, count, spec

_LENGTH, _VOCABULARY = 2048, 32000


def _sizes(scale):
    """MaxText doubles the heads and the MLP, then the width and then the layers, in turn."""
    doublings, rest = divmod(scale.bit_length() - 1, 3)
    wide = 2 ** (doublings + (rest > 0))
    return 2048 * 2 ** (doublings + (rest > 1)), 16 * wide, 7168 * wide, 16 * 2**doublings


def decoder(scale, batch, is_recomputed):
    import jax  # The fit needs no JAX once these steps are counted.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    width, heads, hidden, layers = _sizes(scale)

    def normed(x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True))

    def layer(x, weights):
        qkv = (normed(x) @ weights["qkv"]).reshape(batch, _LENGTH, 3, heads, 128)
        mixed = jax.vmap(attend)(*(qkv[:, :, index].swapaxes(1, 2) for index in range(3)))
        x = x + mixed.swapaxes(1, 2).reshape(batch, _LENGTH, -1) @ weights["out"]
        inner = jax.nn.silu(normed(x) @ weights["gate"]) * (normed(x) @ weights["up"])
        return x + inner @ weights["down"], None

    mask = splash.MultiHeadMask([splash.CausalMask((_LENGTH, _LENGTH))] * heads)
    blocks = splash.BlockSizes(*[512] * 8)
    attend = splash.make_splash_mha_single_device(mask, block_sizes=blocks)

    def model(weights, x):
        policy = None if is_recomputed else jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        x, _ = jax.lax.scan(jax.checkpoint(layer, policy=policy), x, weights["layers"])
        return jax.nn.log_softmax(normed(x) @ weights["head"]).mean()

    shapes = {"qkv": (width, 384 * heads), "out": (128 * heads, width), "down": (hidden, width)}
    shapes |= dict.fromkeys(("gate", "up"), (width, hidden))
    weights = {
        "layers": {name: spec(layers, *shape, dtype="bfloat16") for name, shape in shapes.items()},
        "head": spec(width, _VOCABULARY, dtype="bfloat16"),
    }
    counter = count.using(device="tpu-v5e", framework="jax")
    return counter(model, weights, spec(batch, _LENGTH, width, dtype="bfloat16"))


def _rates(folder):
    """Return the TFLOP/s of a chip by the model's size, on the smallest single slice."""
    text = (folder / "README.md").read_text()
    if folder.name == "v5e":
        row = next(row for row in markdown_rows(text) if row[0].startswith("1x"))
        return dict(zip((16, 32, 64, 128), map(float, row[1::2]), strict=True))
    found = re.findall(r"### (\d+)B model.*?\| 1x \S+ +\| (\d+)", text, re.DOTALL)
    return {int(size): float(rate) for size, rate in found}


def maxtext(location, cache):
    for chip in ("v5e", "v5p"):
        folder = location / "maxtext/src/maxtext/configs/tpu" / chip
        for scale, rate in _rates(folder).items():
            script = (folder / f"{scale}b.sh").read_text()
            batch = int(re.search(r"per_device_batch_size=(\d+)", script)[1])
            if step := cache.step(decoder, scale, batch, "remat_policy=minimal" not in script):
                width, heads, hidden, layers = _sizes(scale)
                # The published rate counts each weight, and attention without its mask.
                each = layers * (width * (512 * heads + 3 * hidden) + 256 * heads * _LENGTH)
                seconds = 6 * batch * _LENGTH * (each + width * _VOCABULARY) / (rate * 1e12)
                table, source = (
                    "language-model training, TPU v5e and v5p",
                    "MaxText's training runs",
                )
                name, device = f"maxtext-{scale}b", Device(f"tpu-{chip}")
                yield Run(
                    table, source, name, name, device, seconds, [(step.calls, 1)], is_xla=True
                )

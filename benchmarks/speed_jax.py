"""Unrolled transformers. Each tool first counts a tiny one, then the case's model once."""

import gc
import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.measure import footprint, growth, race, seconds
from pytest_flops import count, spec

TOKENS = 128
FLAGS = {"compute_flops": True, "compute_vjp_flops": True}


def attend(qkv, head_size=64):
    q, k, v = (part.reshape(*part.shape[:2], -1, head_size) for part in jnp.split(qkv, 3, -1))
    return nn.dot_product_attention(q, k, v).reshape(*qkv.shape[:2], -1)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        x = x + nn.Dense(width)(attend(nn.Dense(3 * width)(nn.LayerNorm()(x))))
        return x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))


class NnxBlock(nnx.Module):
    """Not with nnx.MultiHeadAttention, on which nnx.tabulate raises with both flags."""

    def __init__(self, width, rngs):
        self.norms = nnx.List(nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        x = x + self.out(attend(self.qkv(self.norms[0](x))))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


def linen_model(layers, width):
    return nn.Sequential([LinenBlock() for _ in range(layers)])


def nnx_model(layers, width):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(*(NnxBlock(width, rngs) for _ in range(layers)))


def ours(model, width):
    return seconds(lambda: count(model, spec(1, TOKENS, width)))


def tabulate(model, width):
    x = jnp.ones((1, TOKENS, width))
    if isinstance(model, nn.Module):
        return seconds(lambda: model.tabulate(jax.random.key(0), x, **FLAGS))
    return seconds(lambda: nnx.tabulate(model, x, **FLAGS))


def turn(build):
    tiny, model = build(1, 64), build(12, 768)
    _, taken = ours(tiny, 64), ours(model, 768)
    _, theirs = tabulate(tiny, 64), tabulate(model, 768)
    return taken, theirs


def compare(library, build, target):
    """The best of three turns for each tool. A new process has none of JAX's caches."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        taken, theirs = map(min, zip(*pool.map(turn, [build] * 3), strict=True))
    return [race(f"{library}, 12 layers of width 768", taken, "tabulate", theirs, target)]


def linen_12():
    return compare("linen", linen_model, 12)


def nnx_12():
    return compare("NNX", nnx_model, 20)


def layers():
    ours(linen_model(1, 64), 64)
    small, large = (ours(linen_model(size, 768), 768) for size in (12, 120))
    return [growth("layers of a linen transformer: 12 and 120", small, large)]


def repeated_counts(times=10):
    def alive_after_counts():
        for _ in range(times):
            count(model, spec(1, TOKENS, 64))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    model = linen_model(2, 64)
    count(model, spec(1, TOKENS, 64))
    tracemalloc.start()
    before, after = alive_after_counts(), alive_after_counts()
    kept = f"{(after - before) / times / 1e6:.3f} MB"
    return [["linen, 2 layers, Python memory that each further count keeps", kept, "", "", "none"]]


def long_scan():
    def recurrent(weight, steps):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ weight + x), None), steps[0], steps)[0]

    count(recurrent, spec(64, 64), spec(2, 8, 64))
    case = "a scan of 100,000 steps"
    return [footprint(case, lambda: count(recurrent, spec(64, 64), spec(100_000, 8, 64)))]


def seventy_billion(library, build):
    def build_and_count():
        report = count(build(88, 8192), spec(1, 4096, 8192))
        assert report.params > 70e9

    return [footprint(f"{library}, 70B parameters, built and counted", build_and_count)]


def linen_70b():
    return seventy_billion("linen", linen_model)


def nnx_70b():
    return seventy_billion("NNX", lambda *size: nnx.eval_shape(lambda: nnx_model(*size)))

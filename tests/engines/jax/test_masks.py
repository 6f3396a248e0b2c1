"""`attention="masked"`, against the pairs of a mask that NumPy spells out."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

from pytest_flops import count, spec
from tests.engines.sizes import matmul

masked = count.using(attention="masked", argnums=0, framework="jax")

BATCH, LENGTH, HEADS, DEPTH = 2, 12, 3, 8
X = spec(BATCH, LENGTH, HEADS, DEPTH)
QUERY, KEY = np.ogrid[:LENGTH, :LENGTH]
CAUSAL = KEY <= QUERY
PADDED = np.array([5, 9], "int32")[:, None, None, None] > KEY


def expected(live, shape=(BATCH, HEADS, LENGTH, LENGTH), depth=DEPTH):
    forward = 4 * depth * int(np.broadcast_to(live, shape).sum())
    return forward, 2 * forward


def attend(x, *args, **kwargs):
    return jax.nn.dot_product_attention(x, x, x, *args, **kwargs)


CALLS = {
    "no mask": (attend, True),
    "causal": (functools.partial(attend, is_causal=True), CAUSAL),
    "window": (
        functools.partial(attend, local_window_size=(3, 1)),
        (KEY >= QUERY - 3) & (KEY <= QUERY + 1),
    ),
    "causal window": (
        functools.partial(attend, is_causal=True, local_window_size=2),
        CAUSAL & (KEY >= QUERY - 2),
    ),
    "constant and causal": (
        functools.partial(attend, mask=PADDED, is_causal=True),
        PADDED & CAUSAL,
    ),
    "lengths": (functools.partial(attend, key_value_seq_lengths=np.int32([5, 9])), PADDED),
    "computed": (lambda x: attend(x, mask=jnp.tril(jnp.ones((LENGTH, LENGTH), bool))), CAUSAL),
    "additive": (lambda x: attend(x, jnp.where(CAUSAL, -3.0, -1e4)), CAUSAL),
    "linen": (
        lambda x: nn.dot_product_attention(x, x, x, mask=nn.make_causal_mask(x[..., 0, 0])),
        CAUSAL,
    ),
    "nnx": (lambda x: nnx.dot_product_attention(x, x, x, mask=PADDED), PADDED),
    "jit": (lambda x: jax.jit(lambda x, mask: attend(x, mask=mask))(x, PADDED), PADDED),
    "vmap": (lambda x: jax.vmap(lambda x, mask: attend(x, mask=mask))(x, PADDED), PADDED),
}


@pytest.mark.parametrize("name", CALLS)
def test_attention_pays_for_the_pairs_that_its_mask_leaves(name):
    function, live = CALLS[name]
    assert matmul(masked(function, X)) == expected(live)


def test_softmax_pays_for_the_same_pairs():
    dense, causal = (masked(CALLS[name][0], X) for name in ("no mask", "causal"))
    per_pair = 6  # scale, max, subtract, exp, sum, divide
    saved = (dense.forward - dense.matmul.forward) - (causal.forward - causal.matmul.forward)
    assert saved == per_pair * BATCH * HEADS * int((~CAUSAL).sum())


def test_cudnn():
    function = functools.partial(attend, is_causal=True, implementation="cudnn")
    assert matmul(masked(function, spec(X.shape, dtype="bfloat16"))) == expected(CAUSAL)


def test_a_mask_that_is_an_input_has_its_values():
    def function(x, mask):
        return attend(x, mask=mask, is_causal=True)

    assert matmul(masked(function, X, PADDED)) == expected(PADDED & CAUSAL)
    ones = spec(PADDED.shape, dtype="bool", fill=1)
    assert matmul(masked(function, X, ones)) == expected(CAUSAL)


def test_a_learnt_bias_hides_nothing():
    def function(bias, x):
        return attend(x, bias, is_causal=True)

    report = masked(function, jnp.full((LENGTH, LENGTH), -1e9), X)
    assert report.matmul.forward == expected(CAUSAL)[0]


def test_each_step_of_a_scan_has_its_own_mask():
    def layers(x):
        def layer(x, width):
            return attend(x, mask=abs(jnp.asarray(QUERY) - KEY) < width), None

        return jax.lax.scan(jax.checkpoint(layer), x, jnp.array([1, 4]))[0]

    forward = sum(expected(abs(QUERY - KEY) < width)[0] for width in (1, 4))
    assert masked(layers, X).matmul.forward == forward


def test_a_gradient_that_the_model_takes_is_masked_too():
    def loss(x):
        return jax.jit(lambda x: attend(x, mask=jnp.tri(LENGTH, dtype=bool)))(x).sum()

    report = masked.using(backward=False)(jax.value_and_grad(loss), X)
    assert report.matmul.forward == sum(expected(CAUSAL))


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_flax_layers_keep_their_projections_whole(library):
    width = HEADS * DEPTH
    if library == "linen":
        layer = nn.MultiHeadAttention(HEADS)
    else:
        layer = nnx.MultiHeadAttention(HEADS, width, decode=False, rngs=nnx.Rngs(0))
    report = masked(layer, spec(BATCH, LENGTH, width), mask=CAUSAL[None, None])
    assert report.matmul.forward == expected(CAUSAL)[0] + 4 * 2 * BATCH * LENGTH * width**2


LONG = 512
ROW, COLUMN = np.ogrid[:LONG, :LONG]
SEGMENTS = np.arange(LONG, dtype="int32") // 200
SAME_SEGMENT = SEGMENTS[:, None] == SEGMENTS
HEADS_FIRST = spec(2, LONG, 128, dtype="bfloat16")


def splash_kernel(masks, shards=1):
    return splash.make_splash_mha(splash.MultiHeadMask(masks), head_shards=shards, q_seq_shards=1)


@pytest.mark.parametrize(
    ("masks", "segments"),
    [
        ([splash.CausalMask((LONG, LONG))] * 2, False),
        ([splash.FullMask((LONG, LONG))] * 2, True),
        ([splash.LocalMask((LONG, LONG), (70, 0), 0), splash.CausalMask((LONG, LONG))], True),
    ],
    ids=["causal", "segments", "a mask for each head"],
)
def test_splash(masks, segments):
    kernel = splash_kernel(masks)
    ids = splash.SegmentIds(SEGMENTS, SEGMENTS) if segments else None
    live = np.stack([mask[:, :] for mask in masks]) & (SAME_SEGMENT if segments else True)
    report = masked(lambda x: kernel(x, x, x, ids), HEADS_FIRST)
    assert matmul(report) == expected(live, live.shape, 128)


def test_splash_with_its_heads_spread_over_a_mesh():
    masks = [splash.LocalMask((LONG, LONG), (70, 0), 0), splash.CausalMask((LONG, LONG))]
    kernel, mesh = splash_kernel(masks, shards=2), AbstractMesh((2,), ("heads",), (AxisType.Auto,))
    specs = kernel.manual_sharding_spec(jax.NamedSharding(mesh, P("heads", None))), P("heads")
    sharded = jax.shard_map(
        lambda kernel, x: kernel(x, x, x),
        mesh=mesh,
        in_specs=specs,
        out_specs=P("heads"),
        check_vma=False,
    )
    live = np.stack([mask[:, :] for mask in masks])
    report = masked.using(backward=False)(lambda x: sharded(kernel, x), HEADS_FIRST)
    assert report.matmul.forward == expected(live, live.shape, 128)[0]


def test_flash():
    ids = flash.SegmentIds(SEGMENTS[None], SEGMENTS[None])
    report = masked(
        lambda x: flash.flash_attention(x, x, x, segment_ids=ids, causal=True),
        spec(1, *HEADS_FIRST.shape, dtype="bfloat16"),
    )
    assert matmul(report) == expected(SAME_SEGMENT & (COLUMN <= ROW), (2, LONG, LONG), 128)

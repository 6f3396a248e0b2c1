"""The precision of products and the kernels of attention on a named device."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from pytest_flops import count, spec


@pytest.mark.parametrize(
    ("device", "dtype", "precision", "expected"),
    [
        (None, "float32", None, "float32"),
        ("h100", "float32", None, "tf32"),
        ("h100", "float32", "high", "tf32"),
        ("h100", "float32", "highest", "float32"),
        ("h100", "float32", "F32_F32_F32", "float32"),
        ("h100", "float32", "BF16_BF16_F32_X3", "bfloat16"),
        ("h100", "float32", "TF32_TF32_F32", "tf32"),
        ("h100", "bfloat16", "highest", "bfloat16"),
        ("tpu-v5p", "float32", None, "bfloat16"),
        ("tpu-v5p", "float32", "highest", "float32"),
    ],
)
def test_products_run_in_the_precision_of_the_device(device, dtype, precision, expected):
    def model(weight, x):
        return jnp.dot(x, weight, precision=precision)

    report = count.using(device=device)(model, spec(8, 8, dtype=dtype), spec(4, 8, dtype=dtype))
    assert report.matmul_by_dtype == {expected: 2 * 2 * 4 * 8 * 8}


def test_convolutions_follow_the_default_precision():
    on_gpu, layer, image = count.using(device="a100"), nn.Conv(4, (3, 3)), spec(1, 8, 8, 4)
    assert set(on_gpu(layer, image).matmul_by_dtype) == {"tf32"}
    with jax.default_matmul_precision("highest"):
        assert set(on_gpu(layer, image).matmul_by_dtype) == {"float32"}


def test_each_pass_of_a_tpu_takes_its_time():
    def seconds(precision):
        counter = count.using(device="tpu-v5e", backward=False)
        return counter(lambda w: jnp.dot(w, w, precision=precision), spec(16384, 16384)).seconds

    assert seconds("high") / seconds(None) == pytest.approx(3, rel=0.2)
    assert seconds("highest") / seconds(None) == pytest.approx(6, rel=0.2)


def by_hand(x):
    scores = jnp.einsum("bqhd,bkhd->bhqk", x, x) / 8
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9).astype("float32")
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(x.dtype), x)


def splash_attention(x, window=None):
    shape = (x.shape[1],) * 2
    mask = splash.LocalMask(shape, (window, 0), 0) if window else splash.CausalMask(shape)
    heads = splash.MultiHeadMask([mask] * x.shape[2])
    kernel = splash.make_splash_mha(heads, head_shards=1, q_seq_shards=1)
    return jax.vmap(kernel)(*[x.swapaxes(1, 2)] * 3).swapaxes(1, 2)


@pytest.mark.parametrize(
    ("device", "attend", "kernel"),
    [
        ("h100", by_hand, "math"),
        ("h100", lambda x: nn.dot_product_attention(x, x, x), "math"),
        ("h100", lambda x: jax.nn.dot_product_attention(x, x[:, :, :1], x[:, :, :1]), "math"),
        ("h100", lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn"), "cudnn"),
        ("tpu-v6e", splash_attention, "flash"),
    ],
)
def test_each_call_of_attention_is_counted_once_by_its_kernel(device, attend, kernel):
    def layers(x):
        return jax.lax.scan(jax.checkpoint(lambda x, _: (attend(x), None)), x, length=3)[0]

    x = spec(2, 256, 2, 128, dtype="bfloat16")
    counter = count.using(device=device)
    assert counter(layers, x).attention_kernels == {kernel: 3}
    step = jax.value_and_grad(lambda x: layers(x).sum())
    assert counter.using(step=True)(step, x).attention_kernels == {kernel: 3}


def test_the_softmax_of_a_router_is_no_attention():
    def mixture(router, x, outputs):
        return jnp.einsum("te,ted->td", jax.nn.softmax(x @ router), outputs)

    report = count.using(device="h100")(mixture, spec(8, 4), spec(16, 8), spec(16, 4, 8))
    assert not report.attention_kernels


def cudnn_attention(x, window=None):
    sides = window and (window, 0)
    return jax.nn.dot_product_attention(
        x, x, x, is_causal=True, local_window_size=sides, implementation="cudnn"
    )


@pytest.mark.parametrize(
    ("device", "attend"), [("tpu-v5p", splash_attention), ("h100", cudnn_attention)]
)
def test_a_window_shortens_the_time_and_leaves_the_flops(device, attend):
    counter, x = count.using(device=device), spec(4, 8192, 8, 128, dtype="bfloat16")
    causal, local = counter(attend, x), counter(lambda x: attend(x, 128), x)
    assert local.matmul.forward == causal.matmul.forward == 4 * 4 * 8 * 8192**2 * 128
    assert local.seconds < causal.seconds / 2

"""Branches, grids and backward passes of kernels, in the spellings that real code has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from pytest_flops import count, spec

forward_only = count.using(backward=False)
PRODUCT = 2 * 16**3
SQUARE = jax.ShapeDtypeStruct((16, 16), "float32")


@pytest.mark.parametrize(
    ("conditions", "products"),
    [
        (lambda s: [s[0] > 0, jnp.logical_not(s[0] > 0)], 2),
        (lambda s: [s[0] > 0, s[0] <= 0], 2),
        (lambda s: [s[0] == 1, s[0] == 2, s[0] > 2], 3),
        (lambda s: [s[0] < s[1], s[0] >= s[1]], 2),
        (lambda s: [(s[0] > 0) & (s[1] > 0), ~((s[0] > 0) & (s[1] > 0))], 2),
        (lambda s: [(s[0] > 0) & (s[1] > 0), (s[0] > 0) & (s[1] == 0)], 2),
        (lambda s: [s[0] > 0, s[1] <= 0], 1 + 2),
        (lambda s: [s[0] > 0, s[0] < 5], 1 + 2),
        (lambda s: [s[0] > 0, (s[0] <= 0) | (s[1] > 0)], 1 + 2),
        (lambda s: [s[0] > 0, s[0] <= 0, s[1] > 0], 2 + 3),
    ],
)
def test_of_branches_that_exclude_each_other_the_dearest_is_charged(conditions, products):
    def kernel(x, scalars, out):
        for number, condition in enumerate(conditions(scalars), 1):

            @pl.when(condition)
            def _(number=number):  # The first branch has one product, the next two, and so on.
                for _ in range(number):
                    out[...] = x[...] @ out[...]

    call = pl.pallas_call(kernel, out_shape=SQUARE)
    report = forward_only(call, spec(16, 16), spec(2, dtype="int32"))
    assert report.matmul.forward == products * PRODUCT


def test_a_branch_may_change_what_the_next_one_tests():
    def kernel(x, out, state):
        for stage in (0, 1):

            @pl.when(state[0] == stage)
            def _():
                out[...] = x[...] @ out[...]
                state[0] += 1

    call = pl.pallas_call(kernel, out_shape=(SQUARE, jax.ShapeDtypeStruct((1,), "int32")))
    assert forward_only(call, spec(16, 16)).matmul.forward == 2 * PRODUCT


@pytest.mark.parametrize("number", [int, np.int64, np.asarray, jnp.int32])
def test_a_grid_of_constants_has_a_known_size(number):
    def kernel(x, out):
        @pl.when(pl.program_id(1) < pl.num_programs(1) - 1)
        def _():
            out[...] = x[...] @ x[...]

    def model(x):
        return pl.pallas_call(kernel, grid=(2, number(5)), out_shape=SQUARE)(x)

    report = forward_only(model, spec(16, 16))
    assert (report.matmul.forward, report.uncounted) == (2 * 4 * PRODUCT, [])


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("has_own_mask", [False, True])
def test_splash_attention_has_four_products_backward_under_vmap(batch, has_own_mask):
    names = ["block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"]
    sizes = splash.BlockSizes(**dict.fromkeys(names, 128))

    def attend(qkv, given):
        mask = given if has_own_mask else splash.MultiHeadMask([splash.CausalMask((256, 256))] * 2)
        return splash.make_splash_mha(mask, block_sizes=sizes, head_shards=1, q_seq_shards=1)(*qkv)

    qkv, masks = (spec(batch, 2, 256, 128),) * 3, spec(batch, 2, 256, 256, dtype="bool")
    report = count(jax.vmap(attend), qkv, masks)
    assert report.matmul.forward == 4 * batch * 2 * 256**2 * 128
    assert report.matmul.backward == 2 * report.matmul.forward


def test_an_error_check_of_equinox_is_neither_uncounted_nor_a_sync():
    eqx = pytest.importorskip("equinox")

    def checked(weight, x):
        return eqx.error_if(x @ weight, jnp.isnan(x).any(), "x has a NaN")

    report = count(jax.vmap(checked, (None, 0)), spec(16, 16), spec(16, 16))
    assert (report.matmul.total, report.uncounted, report.host_syncs) == (2 * PRODUCT, [], 0)


def test_the_scales_of_a_quantized_product_are_not_its_factors():
    def kernel(scale, codes, out):
        out[...] = scale[...] * jnp.dot(codes[...], codes[...], preferred_element_type="int32")

    call = pl.pallas_call(kernel, out_shape=SQUARE)
    report = forward_only(call, spec(16, 1), spec(16, 16, dtype="int8"))
    assert report.matmul_by_dtype == {"int8": PRODUCT}
    values, scales = spec(1, 128, 64, dtype="float8_e4m3fn"), spec(1, 128, 2)
    report = forward_only(jax.nn.scaled_matmul, values, values, scales, scales)
    assert report.matmul_by_dtype == {"float8_e4m3fn": 2 * 128 * 128 * 64}


@pytest.mark.parametrize(
    ("device", "implementation"),
    [("tpu-v6e", "mosaic"), ("h100", "mosaic"), ("b200", "mosaic"), ("a100", "triton")],
)
def test_the_kernels_of_tokamax_have_their_formulas(device, implementation):
    tokamax = pytest.importorskip("tokamax")
    pytest.importorskip("absl.flags").FLAGS.mark_as_parsed()  # It would parse pytest's arguments.
    counter = count.using(device=device)

    def attend(qkv):
        return tokamax.dot_product_attention(*qkv, is_causal=True, implementation=implementation)

    qkv = [spec(3, 1024, heads, 128, dtype="bfloat16") for heads in (4, 2, 2)]
    report = counter(attend, qkv)
    assert report.matmul.backward == 2 * report.matmul.forward == 8 * 3 * 4 * 1024**2 * 128
    assert report.attention_kernels == {"flash": 1}

    def experts(factors, sizes):
        return tokamax.ragged_dot(*factors, sizes, implementation=implementation)

    factors = spec(1024, 256, dtype="bfloat16"), spec(8, 256, 512, dtype="bfloat16")
    has_gradient = device != "b200"
    report = counter.using(backward=has_gradient)(experts, factors, spec(8, dtype="int32"))
    assert report.matmul.total == (1 + 2 * has_gradient) * 2 * 1024 * 256 * 512


@pytest.mark.parametrize("kind", ["causal", "array"])
def test_the_mask_of_the_splash_attention_of_tokamax_is_read(kind):
    package = "tokamax._src.ops.experimental.tpu.splash_attention.splash_attention"
    kernels, masks = (pytest.importorskip(f"{package}_{part}") for part in ("kernel", "mask"))
    pairs = np.tri(512, dtype=bool) if kind == "causal" else np.tri(512, k=-100, dtype=bool)
    mask = masks.CausalMask(pairs.shape) if kind == "causal" else masks.NumpyMask(pairs)

    def attend(qkv):
        return kernels.make_splash_mha_single_device(mask)(*qkv)

    report = count.using(attention="masked")(attend, [spec(2, 512, 128)] * 3)
    assert report.matmul.backward == 2 * report.matmul.forward == 8 * 2 * 128 * pairs.sum()


def test_the_mask_of_a_direct_call_of_cudnn_is_read():
    cudnn = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")

    def attend(x):
        causal = cudnn.MaskType.CAUSAL
        return cudnn.dot_product_attention(x, x, x, mask_type=causal, sliding_window_length=8)

    report = count.using(attention="masked")(attend, spec(1, 64, 2, 32, dtype="bfloat16"))
    assert report.matmul.forward == 4 * 2 * 32 * sum(min(row, 8) for row in range(1, 65))

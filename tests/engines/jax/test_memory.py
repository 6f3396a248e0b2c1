"""Bytes, callbacks and dtypes, against closed forms and JAX's own list of residuals."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals

from pytest_flops import count, spec

forward_only = count.using(backward=False)
policies = jax.checkpoint_policies
ROWS, WIDTH, LAYERS = 24, 16, 3
X, W = spec(ROWS, WIDTH), spec(WIDTH, WIDTH)


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.fixture
def residual_bytes(capsys):
    """What JAX lists for a function of (params, x), without the parameters."""

    def measure(function, params, x):
        def listing(params, x):
            print_saved_residuals(lambda params: function(params, x), params)

        jax.eval_shape(listing, params, x)
        total = 0
        for line in capsys.readouterr().out.splitlines():
            dtype, dims, origin = re.match(r"(\w+)\[([\d,]*)\] (.*)", line).groups()
            if not origin.startswith(("from the argument params", "from a literal")):
                bits = 8 if dtype == "bool" else int(re.search(r"\d+", dtype)[0])
                total += int(np.prod([int(n) for n in dims.split(",") if n])) * bits // 8
        return total

    return measure


def block(w, x):
    return jnp.sin(checkpoint_name(x @ w, "product"))


def unrolled(layer):
    return lambda weights, x: functools.reduce(lambda x, w: layer(w, x), weights, x)


def scanned(layer):
    return lambda weights, x: lax.scan(lambda x, w: (layer(w, x), None), x, weights)[0]


LAYER_KINDS = {
    "plain": block,
    "jit": jax.jit(block),
    "remat": jax.checkpoint(block),
    "dots": jax.checkpoint(block, policy=policies.dots_saveable),
    "names": jax.checkpoint(block, policy=policies.save_only_these_names("product")),
    "everything": jax.checkpoint(block, policy=policies.everything_saveable),
    "relu": lambda w, x: jax.nn.relu(x @ w),
    "gelu": lambda w, x: jax.nn.gelu(x @ w),
    "softmax": lambda w, x: jax.nn.softmax(x @ w),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.tanh, x @ w),
}


@pytest.mark.parametrize("kind", LAYER_KINDS)
@pytest.mark.parametrize("stack", [unrolled, scanned])
def test_activations_are_the_residuals_that_jax_lists(residual_bytes, stack, kind):
    function, x = stack(LAYER_KINDS[kind]), array(ROWS, WIDTH)
    weights = array(LAYERS, WIDTH, WIDTH) if stack is scanned else [array(WIDTH, WIDTH)] * LAYERS
    expected = residual_bytes(function, weights, x)
    assert count(function, weights, x).activation_bytes == expected


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = x + nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))), None


class Transformer(nn.Module):
    is_scanned: bool
    is_remat: bool

    @nn.compact
    def __call__(self, x):
        layer = nn.remat(Block) if self.is_remat else Block
        if self.is_scanned:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            return nn.scan(layer, length=LAYERS, **axes)()(x, None)[0]
        for _ in range(LAYERS):
            x, _ = layer()(x)
        return x


@pytest.mark.parametrize("is_remat", [False, True])
@pytest.mark.parametrize("is_scanned", [False, True])
def test_a_transformer_keeps_the_residuals_that_jax_lists(residual_bytes, is_scanned, is_remat):
    model, x = Transformer(is_scanned, is_remat), array(2, 64, WIDTH)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    report = count(model, x)
    assert report.activation_bytes == residual_bytes(model.apply, variables, x)
    assert report.weight_bytes == sum(4 * leaf.size for leaf in jax.tree.leaves(variables))


@pytest.mark.parametrize(("dtype", "width"), [("float32", 4), ("bfloat16", 2)])
def test_an_activation_belongs_to_the_module_that_saves_it(dtype, width):
    layers = [nn.Dense(256, param_dtype=dtype), nn.Dense(64, param_dtype=dtype)]
    report = count(nn.Sequential(layers), spec(32, 64, dtype=dtype))
    assert report.weight_bytes == width * (2 * 64 * 256 + 256 + 64)
    assert report["layers_0"].activation_bytes == width * 32 * 64
    assert report["layers_1"].activation_bytes == width * 32 * 256
    assert report.matmul_by_dtype == {dtype: report.matmul.total}


def test_buffers_are_weights_and_tied_weights_count_once():
    norm = count(nn.BatchNorm(use_running_average=False), X)
    assert (norm.params, norm.weight_bytes) == (2 * WIDTH, 4 * 4 * WIDTH)
    layer = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=nnx.Rngs(0))
    assert count(nnx.Sequential(layer, layer), X).weight_bytes == W.nbytes


def test_there_are_no_activations_without_a_backward_pass():
    assert forward_only(block, W, X).activation_bytes is None


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "jit"])
def test_the_peak_of_a_chain_is_its_weights_its_input_and_two_results(wrap):
    chain = wrap(unrolled(lambda w, x: x @ w))
    report = forward_only(chain, [spec(48, 48)] * 6, spec(1000, 48))
    assert report.peak_bytes == 4 * (6 * 48**2 + 3 * 1000 * 48)
    assert sum(report.peak.by_kind.values()) == report.peak_bytes


def test_the_peak_of_one_product_holds_the_gradients():
    report = count(lambda w, x: x @ w, W, X)
    assert report.peak.phase == "backward"
    # The input, the output and its gradient; the weight, and its gradient in two layouts.
    assert report.peak_bytes == 3 * X.nbytes + 3 * W.nbytes


@pytest.mark.parametrize("stack", [unrolled, scanned])
def test_checkpointing_lowers_the_peak(stack):
    weights = spec(8, WIDTH, WIDTH) if stack is scanned else [W] * 8
    layer = LAYER_KINDS["gelu"]
    plain, saved = (count(stack(one), weights, X) for one in (layer, jax.checkpoint(layer)))
    assert saved.activation_bytes == 8 * X.nbytes
    assert saved.activation_bytes < saved.peak_bytes < plain.activation_bytes < plain.peak_bytes


@pytest.mark.parametrize(
    ("function", "moved"),
    [
        (lambda w, x: x @ w, W.nbytes + 2 * X.nbytes),
        (lambda w, x: x.reshape(2, -1, WIDTH) @ w.T, W.nbytes + 2 * X.nbytes),
        (lambda w, x: x + w[0], 2 * X.nbytes + 4 * WIDTH),
        (lambda w, x: x.astype("bfloat16"), X.nbytes + X.nbytes // 2),
        (lambda w, x: lax.scan(lambda c, _: (c @ w, None), x, length=5)[0], 5 * (1024 + 2 * 1536)),
    ],
)
def test_moved_bytes(function, moved):
    assert forward_only(function, W, X).moved_bytes == moved


def test_a_look_up_moves_only_its_rows():
    moved = [
        forward_only(nn.Embed(size, WIDTH), spec(ROWS, dtype="int32")).moved_bytes
        for size in (100, 100_000)
    ]
    assert 2 * X.nbytes <= moved[0] == moved[1] < 4 * X.nbytes


def test_each_callback_is_a_host_sync():
    def logged(w, x):
        jax.debug.print("{}", x.sum())
        return block(w, x)

    assert count(block, W, X).host_syncs == 0
    assert count(logged, W, X).host_syncs == 1
    assert count(scanned(logged), spec(LAYERS, WIDTH, WIDTH), X).host_syncs == LAYERS


def test_a_product_has_the_dtype_of_its_widest_factor():
    def mixed(w, x):
        narrow = jnp.matmul(x, w, preferred_element_type=jnp.float32)
        return narrow @ w

    product = 2 * ROWS * WIDTH * WIDTH
    w, x = spec(WIDTH, WIDTH, dtype="bfloat16"), spec(ROWS, WIDTH, dtype="bfloat16")
    assert forward_only(mixed, w, x).matmul_by_dtype == {"bfloat16": product, "float32": product}

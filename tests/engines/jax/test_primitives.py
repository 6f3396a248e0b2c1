"""Each family of primitives, and that none which JAX or Flax produces lacks a rule."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

from pytest_flops import count, spec
from tests.engines.sizes import ROWS, WIDTH, U, X, matmul

PRODUCTS = {
    "batched": (jnp.matmul, [(2, 1, 3, 4), (7, 4, 5)], 840),
    "contracted length 1": (jnp.matmul, [(3, 1), (1, 5)], 15),
    "matrix by vector": (jnp.matmul, [(3, 4), (4,)], 12),
    "vectors": (jnp.dot, [(4,), (4,)], 4),
    "mapped vectors": (jax.vmap(jnp.dot), [(3, 4), (3, 4)], 12),
    "einsum": (lambda a, b: jnp.einsum("bik,bjk->bij", a, b), [(2, 3, 4), (2, 5, 4)], 120),
    "outer": (lambda a, b: jnp.einsum("i,j->ij", a, b), [(3,), (5,)], 0),
    "strided": (lambda x, w: lax.conv(x, w, (3,), "VALID"), [(2, 3, 11), (5, 3, 4)], 2 * 3 * 60),
    "mapped convolution": (
        jax.vmap(lambda x, w: lax.conv(x, w, (2,), "SAME")),
        [(7, 2, 3, 8), (7, 5, 3, 3)],
        7 * 2 * 4 * 45,
    ),
    "transposed": (
        lambda x, w: lax.conv_transpose(x, w, (2,), "SAME"),
        [(2, 6, 3), (4, 3, 5)],
        720,
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_product(name):
    function, shapes, multiply_adds = PRODUCTS[name]
    report = count.using(input_grads=True)(function, *map(spec, shapes))
    assert matmul(report) == (2 * multiply_adds, 4 * multiply_adds)
    assert report.forward > 0


def test_ragged_product_meets_one_expert():
    experts, sizes = spec(8, WIDTH, WIDTH), spec(8, dtype="int32")
    assert matmul(count.using(input_grads=True)(lax.ragged_dot, X, experts, sizes)) == (U, 2 * U)


@pytest.mark.parametrize(("dtype", "each"), [("complex64", 8), ("int8", 2), ("bfloat16", 2)])
def test_dtypes(dtype, each):
    assert (
        count(jnp.matmul, spec(3, 4, dtype=dtype), spec(4, 5, dtype=dtype)).matmul.forward
        == 60 * each
    )


def test_sparse_counts_stored_values():
    pytest.importorskip("scipy")  # newer versions of JAX no longer install it
    sparse = pytest.importorskip("jax.experimental.sparse")
    report = count(lambda w, a: a @ w, spec(6, 5), sparse.BCOO.fromdense(jnp.eye(6)))
    assert matmul(report) == (60, 60)


N = ROWS * WIDTH
FORWARD = {
    "elementwise": (lambda x: jnp.exp(x) + 1, 2 * N),
    "reduction": (lambda x: x.max(0), N),
    "cumulative": (lambda x: x.cumsum(0), N),
    "window": (lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 2), "VALID"), 3 * 8 * 4),
    "real fft": (jnp.fft.rfft, ROWS * 160),
    "cholesky": (lambda x: lax.linalg.cholesky(x[:3, :3], symmetrize_input=False), 9),
    "solve": (lambda x: jnp.linalg.solve(x[:3, :3], x[:3]), 18 + 2 * 9 * WIDTH),
    "copies": (lambda x: jnp.concatenate([x.T.reshape(x.shape), x])[1:].astype("bfloat16"), 0),
    "integers": (lambda x: (x.astype(int) + 1).sum() > 0, 0),
    "random numbers": (lambda x: jax.random.normal(jax.random.key(0), x.shape), 0),
}


@pytest.mark.parametrize("name", FORWARD)
def test_documented_constant(name):
    function, flops = FORWARD[name]
    report = count.using(framework="jax")(function, X)
    assert (report.forward, report.uncounted) == (flops, [])


def _takes_one_array(function):
    try:
        jax.eval_shape(function, jax.ShapeDtypeStruct((4, 4), "float32")).shape  # noqa: B018
    except Exception:
        return False
    return True


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("module", [jax.nn, jnp.linalg, jnp.fft, lax], ids=lambda m: m.__name__)
def test_functions_of_one_array_are_counted_whole(module):
    names = [name for name in dir(module) if name[0] != "_"]
    functions = [getattr(module, name) for name in names]
    functions = [
        f for f in functions if callable(f) and not inspect.isclass(f) and _takes_one_array(f)
    ]
    counter = count.using(framework="jax", backward=module is jax.nn)
    assert len(functions) > 10
    assert [
        item for function in functions for item in counter(function, spec(4, 4)).uncounted
    ] == []


LAYERS = {
    "DenseGeneral": nn.DenseGeneral((2, 3)),
    "Einsum": nn.Einsum((8, 3), "...a,ab->...b"),
    "Conv": nn.Conv(4, (3,), padding="CIRCULAR", feature_group_count=2),
    "ConvLocal": nn.ConvLocal(4, (3,)),
    "ConvTranspose": nn.ConvTranspose(4, (3,), (2,)),
    "BatchNorm": nn.BatchNorm(False),
    "LayerNorm": nn.LayerNorm(),
    "GroupNorm": nn.GroupNorm(2),
    "RMSNorm": nn.RMSNorm(),
    "InstanceNorm": nn.InstanceNorm(),
    "PReLU": nn.PReLU(),
    "Dropout": nn.Dropout(0.1, deterministic=False),
    "attention": nn.MultiHeadAttention(2, dropout_rate=0.1, deterministic=False, normalize_qk=True),
    "GRU": nn.Bidirectional(nn.RNN(nn.GRUCell(4)), nn.RNN(nn.MGUCell(4))),
    "LSTM": nn.RNN(nn.OptimizedLSTMCell(4)),
    "pools": nn.Sequential([lambda x: nn.max_pool(x, (2,)), lambda x: nn.avg_pool(x, (2,))]),
    "embedding": nn.Sequential([lambda x: x.argmax(-1), nn.Embed(8, 4), jnp.sin]),
    "fused attention": lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True),
    "sorting": lambda x: lax.top_k(jnp.sort(x), 2)[0] + jnp.searchsorted(x[0, 0], x[..., :2]),
    "scatters": lambda x: x.at[x.argmax(-1)].add(1).at[0].max(x[1]),
    "resize": lambda x: jax.image.resize(x, (2, 3, 4), "cubic"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_stock_layers_are_counted_whole(name):
    report = count.using(input_grads=True)(LAYERS[name], spec(2, 6, 8))
    assert report.uncounted == []
    assert min(report.forward, report.backward) > 0

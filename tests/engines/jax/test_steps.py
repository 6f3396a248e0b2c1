"""Functions that take their own gradient, and the options for axes, values and loops."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import lax

from pytest_flops import FlopsError, count, spec

as_step, forward_only = count.using(step=True), count.using(backward=False)
ROWS, WIDTH = 24, 16
X, W = spec(ROWS, WIDTH), spec(WIDTH, WIDTH)
PRODUCT = 2 * ROWS * WIDTH * WIDTH


def loss(weights, x):
    for w in weights:
        x = jnp.sin(x @ w)
    return x.sum()


def sgd(loss):
    def step(weights, x):
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights, x))

    return step


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "jit"])
def test_a_step_is_split_into_its_passes_and_its_optimizer(wrap):
    report = as_step(wrap(sgd(loss)), [W, W], X)
    assert (report.matmul.forward, report.matmul.backward) == (2 * PRODUCT, 3 * PRODUCT)
    assert report["optimizer"].total == 2 * 2 * W.size
    assert report.activation_bytes == 4 * X.nbytes  # each layer's input and cosine
    assert report.trainable_params == 2 * W.size


def test_recomputation_in_a_step():
    report = as_step(sgd(jax.checkpoint(loss)), [W, W], X)
    assert report.matmul.recompute == 2 * PRODUCT
    assert report.activation_bytes == X.nbytes


def test_microbatches_repeat_the_work_and_not_the_activations():
    def step(weights, batches):
        def add(total, x):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(weights, x)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batches)[0]

    report = as_step(step, [W, W], spec(5, ROWS, WIDTH))
    assert (report.matmul.forward, report.matmul.backward) == (10 * PRODUCT, 15 * PRODUCT)
    assert report.activation_bytes == (3 + 5) * X.nbytes  # the first layer saves the whole input


def test_donated_weights_make_room_for_their_updates():
    def decay(weights):
        return [0.9 * w for w in weights]

    kept, donated = jax.jit(decay), jax.jit(decay, donate_argnums=0)
    assert forward_only(kept, [W] * 8).peak_bytes == 16 * W.nbytes
    assert forward_only(donated, [W] * 8).peak_bytes == 9 * W.nbytes


def test_a_train_state():
    model = nn.Sequential([nn.Dense(WIDTH), nn.Dense(WIDTH)])

    def create():
        params = model.init(jax.random.key(0), jnp.ones(X.shape))["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-3))

    def step(state, x):
        grads = jax.grad(lambda p: (state.apply_fn({"params": p}, x) ** 2).sum())(state.params)
        return state.apply_gradients(grads=grads)

    report = as_step(step, jax.eval_shape(create), X)
    assert report["layers_0"].params == WIDTH * WIDTH + WIDTH
    assert report["layers_1"].matmul.backward == 2 * PRODUCT
    assert report["optimizer"].total > report.params


def test_an_nnx_step_trains_what_it_differentiates():
    model = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=4, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.LoRAParam)

    def step(model, optimizer, x):
        grad = nnx.grad(lambda m: (m(x) ** 2).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
        optimizer.update(model, grad(model))

    report = as_step(step, model, optimizer, X)
    assert report.trainable_params == 2 * WIDTH * 4
    assert report.matmul.backward == 3 * 2 * ROWS * WIDTH * 4


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (loss, {}, "takes none"),
        (lambda w, x: jax.value_and_grad(loss)(w, x)[0], {}, "Return the gradient"),
        (sgd(loss), {"input_grads": True}, "input_grads= has no meaning"),
    ],
)
def test_what_is_no_step_gets_an_error(function, options, message):
    with pytest.raises(FlopsError, match=message):
        as_step.using(**options)(function, [W], X)


def test_named_axes():
    def mean(w, x):
        return lax.pmean(x @ w, "batch")

    with pytest.raises(FlopsError, match="axes="):
        count(mean, W, X)
    report = forward_only.using(axes={"batch": 8})(mean, W, X)
    assert report.matmul.forward == PRODUCT
    assert (report.collectives, report.collective_bytes) == ({"all_reduce": 1}, 2 * X.nbytes)


def test_batch_norm_across_a_named_axis():
    norm = nn.BatchNorm(use_running_average=False, axis_name="batch")
    assert count.using(axes={"batch": 8})(norm, X).collectives["all_reduce"] >= 1


def test_a_models_own_name_error_is_left_alone():
    with pytest.raises(NameError, match="missing"):
        count(lambda w, x: missing, W, X)  # noqa: F821


def test_nested_loops_have_trips_of_their_own():
    def repeat(body, x):
        return lax.while_loop(lambda x: x[0, 0] > 0, body, x)

    def nested(w, x):
        return repeat(lambda x: repeat(lambda x: x @ w, x @ w), x)

    assert forward_only.using(while_trips=(3, 5))(nested, W, X).matmul.forward == 3 * 6 * PRODUCT


@pytest.mark.parametrize("fill", [0, 1])
def test_python_may_branch_on_a_filled_input(fill):
    class Optional(nn.Module):
        @nn.compact
        def __call__(self, x, mask):
            return nn.Dense(WIDTH)(x) if mask.all() else x + 1

    report = count(Optional(), X, spec(ROWS, dtype="bool", fill=fill))
    assert report.matmul.forward == fill * PRODUCT


@pytest.mark.parametrize("steps", [spec(dtype="int32", fill=4), jnp.int32(4)], ids=["spec", "real"])
def test_python_may_loop_over_an_input(steps):
    report = count(lambda w, x, steps: loss([w] * int(steps + 1), x), W, X, steps)
    assert report.matmul.forward == 5 * PRODUCT


def test_a_value_that_follows_from_weights_cannot_be_read():
    with pytest.raises(jax.errors.TracerBoolConversionError, match="lax.cond"):
        count(lambda w, x: x if w.sum() > 0 else -x, jnp.ones(W.shape), X)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "jit"])
def test_a_filled_input_gives_a_loop_its_trips(wrap):
    repeated = wrap(lambda w, x, n: lax.fori_loop(2, n, lambda _, x: x @ w, x))
    arguments = W, X, spec(dtype="int32", fill=9)
    assert forward_only(repeated, *arguments).matmul.forward == 7 * PRODUCT
    assert forward_only.using(while_trips=3)(repeated, *arguments).matmul.forward == 3 * PRODUCT

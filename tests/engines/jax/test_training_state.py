import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

from pytest_flops import FlopsError, count, spec
from tests.engines.sizes import ROWS, WIDTH, U, W, X, matmul

SIZE = WIDTH**2
ONES = jnp.ones((ROWS, WIDTH))
as_step = count.using(step=True)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.Dense(WIDTH, use_bias=False, name="up")(x)
        self.sow("diagnostics", "gram", y.T @ y)
        return nn.Dense(WIDTH, use_bias=False, name="down")(y)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.down(self.up(x))

    def encode(self, x):
        return self.up(x)


def check_layers(report, prefix=""):
    up, down = report[f"{prefix}up"], report[f"{prefix}down"]
    assert (matmul(up), matmul(down)) == ((U, U), (U, 2 * U))
    assert (up.params, down.params, up.calls) == (SIZE, SIZE, 1)
    assert report.params == report.trainable_params == 2 * SIZE


def check_step(report):
    check_layers(report)
    assert report.weight_bytes == 2 * SIZE * 4
    assert report["optimizer"].forward > 2 * SIZE


def nnx_step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).sum())(model))


def nnx_pair():
    model = Nnx(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)


def test_train_state():
    params = Linen().init(jax.random.key(0), ONES)["params"]
    state = TrainState.create(apply_fn=Linen().apply, params=params, tx=optax.adam(1e-3))

    def step(state, x):
        grads = jax.grad(lambda p: (state.apply_fn({"params": p}, x) ** 2).sum())(state.params)
        return state.apply_gradients(grads=grads)

    check_step(as_step(step, state, X))
    check_step(as_step(lambda x, state: step(state, x), X, state))


def test_optax_state_is_no_parameter():
    params, adam = Linen().init(jax.random.key(0), ONES)["params"], optax.adam(1e-3)

    def step(params, state, x):
        grads = jax.grad(lambda p: (Linen().apply({"params": p}, x) ** 2).sum())(params)
        updates, state = adam.update(grads, state)
        return optax.apply_updates(params, updates), state

    check_step(as_step(step, params, adam.init(params), X))
    report = as_step(lambda both, x: step(*both, x), (params, adam.init(params)), X)
    assert report.params == report.trainable_params == 2 * SIZE


def test_nnx_optimizer():
    model, optimizer = nnx_pair()
    check_step(as_step(nnx_step, model, optimizer, X))
    check_step(as_step(lambda o, m, x: nnx_step(m, o, x), optimizer, model, X))


def test_split_state():
    graphdef, state = nnx.split(nnx_pair())

    def step(graphdef, state, x):
        pair = nnx.merge(graphdef, state)
        nnx_step(*pair, x)
        return nnx.state(pair)

    check_step(as_step(step, graphdef, state, X))
    check_step(as_step(lambda state, x: step(graphdef, state, x), state, X))
    check_layers(count(lambda g, s, x: nnx.merge(g, s)(x), *nnx.split(Nnx(nnx.Rngs(0))), X))


def test_refs():
    model = Nnx(nnx.Rngs(0))
    model = nnx.with_vars(model, ref=True) if hasattr(nnx, "with_vars") else nnx.to_refs(model)
    check_layers(count(model, X))
    graphdef, state = nnx.split(model)
    check_layers(count(lambda state, x: nnx.merge(graphdef, state)(x), state, X))


def test_nnx_inside_linen():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nnx.bridge.ToLinen(Nnx, name="inner")(x)

    check_layers(count(nnx.bridge.ToLinen(Nnx), X))
    report = count(Outer(), X)
    check_layers(report, "inner.")
    assert report["inner"].calls == 1


def test_linen_inside_nnx():
    class Plain(nn.Module):
        @nn.compact
        def __call__(self, x):
            up, down = (nn.Dense(WIDTH, use_bias=False, name=name) for name in ("up", "down"))
            return down(up(x))

    inner = nnx.bridge.ToNNX(Plain(), rngs=nnx.Rngs(0)).lazy_init(ONES)
    check_layers(count(inner, X))
    report = count(nnx.Sequential(inner), X)
    check_layers(report, "layers.0.")
    assert report["layers.0"].calls == 1


@pytest.mark.parametrize("trainable", ["down", ["**.down.kernel"], nnx.PathContains("down")])
@pytest.mark.parametrize("make", [Linen, lambda: Nnx(nnx.Rngs(0))], ids=["linen", "nnx"])
def test_trainable_freezes_the_rest(make, trainable):
    report = count.using(trainable=trainable)(make(), X)
    assert (matmul(report), report.params, report.trainable_params) == ((2 * U, U), 2 * SIZE, SIZE)


def test_trainable_by_type_of_variable():
    model = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=2, rngs=nnx.Rngs(0))
    report = count.using(trainable=nnx.LoRAParam)(model, X)
    assert (report.trainable_params, report.matmul.backward) == (
        4 * WIDTH,
        3 * 2 * ROWS * WIDTH * 2,
    )


def test_trainable_that_selects_nothing():
    with pytest.raises(FlopsError, match=r"'head' selects no parameter.*'down\.kernel'"):
        count.using(trainable=["up", "head"])(Linen(), X)


@pytest.mark.parametrize(
    ("mutable", "products"), [(None, 2), (False, 2), (["diagnostics"], 3), (True, 3)]
)
def test_sown_values_cost_what_they_do_in_apply(mutable, products):
    report = count.using(mutable=mutable)(Linen(), X)
    assert (matmul(report), report.weight_bytes) == ((products * U, 3 * U), 2 * SIZE * 4)


def test_mutable_is_for_linen():
    with pytest.raises(FlopsError, match="mutable= is for a linen module"):
        count.using(mutable=True)(Nnx(nnx.Rngs(0)), X)


@pytest.mark.parametrize("method", [Nnx.encode, lambda model, x: model.up(x)])
def test_method_as_a_function(method):
    assert matmul(count.using(method=method)(Nnx(nnx.Rngs(0)), X)["up"]) == (U, U)


class Homemade:
    def __init__(self, ones):
        self.weight = ones((WIDTH, WIDTH), "float32")

    def __call__(self, x):
        return x @ self.weight


@pytest.mark.parametrize("ones", [jnp.ones, np.ones])
def test_a_callable_that_holds_weights(ones):
    model, in_jax = Homemade(ones), count.using(framework="jax")
    for function in (model, jax.jit(model), lambda x: model(x).sum()):
        with pytest.raises(FlopsError, match="holds or closes over weights"):
            in_jax(function, X)
    assert in_jax.using(backward=False)(model, X).params == SIZE
    assert matmul(in_jax.using(argnums=(0,))(model, X)) == (U, U)


def test_a_function_that_closes_over_a_module():
    model, table = Nnx(nnx.Rngs(0)), nnx.Embed(8, WIDTH, rngs=nnx.Rngs(0))
    with pytest.raises(FlopsError, match="holds or closes over weights"):
        count(lambda batch: model(batch["x"]), {"x": X})
    with pytest.raises(FlopsError, match="holds or closes over weights"):
        count(lambda tokens: table(tokens).sum(), spec(ROWS, dtype="int32"))


def test_constants_beside_parameters_are_no_weights():
    table = jnp.ones((WIDTH, WIDTH))
    assert matmul(count(lambda w, x: x @ w @ table, W, X)) == (2 * U, 2 * U)
    assert matmul(count(lambda params: ONES @ params["w"], {"w": W})) == (U, U)
    assert count(lambda x: x * ONES, X).forward == X.size


def test_held_weights_are_found_behind_arithmetic_and_beside_other_inputs():
    class Scorer(Homemade):
        def __call__(self, a, b):
            return (a @ (2 * self.weight)) @ b.T + a @ b.T

    class OfBatch(Homemade):
        def __call__(self, batch):
            return batch["x"] @ self.weight

    for call in ((Scorer(jnp.ones), X, X), (OfBatch(jnp.ones), {"x": X})):
        with pytest.raises(FlopsError, match="holds or closes over weights"):
            count(*call)


def test_a_function_that_closes_over_an_abstract_module():
    model = nnx.eval_shape(lambda: Nnx(nnx.Rngs(0)))
    with pytest.raises((TypeError, FlopsError), match="count.lambda model, x"):
        count(lambda x: model(x), X)


def test_statistics_that_are_split_off_are_weights():
    graphdef, params, rest = nnx.split(nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0)), nnx.Param, ...)
    report = count(lambda params, rest, x: nnx.merge(graphdef, params, rest)(x), params, rest, X)
    assert (report.params, report.weight_bytes) == (2 * WIDTH, 4 * WIDTH * 4)

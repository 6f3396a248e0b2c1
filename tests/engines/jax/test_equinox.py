from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

from pytest_flops import count, spec
from tests.engines.sizes import WIDTH, U, X, matmul

KEY = jax.random.key(0)


def linear(key=KEY):
    return eqx.nn.Linear(WIDTH, WIDTH, use_bias=False, key=key)


class Call(eqx.Module):
    function: Any = eqx.field(static=True)
    parts: Any

    def __call__(self, x):
        return jax.vmap(lambda row: self.function(self.parts, row))(x)

    def first(self, x):
        return jax.vmap(self.parts[0])(x)


def in_turn(layers, x, wrap=lambda layer: layer):
    for layer in layers:
        x = jnp.tanh(wrap(layer)(x))
    return x


@pytest.mark.parametrize(
    "make",
    [lambda f: f(), eqx.filter_eval_shape, lambda f: eqx.filter_jit(f())],
    ids=["real", "abstract", "jit"],
)
def test_paths_and_parameters(make):
    report = count(make(lambda: Call(in_turn, [linear(), linear()])), X)
    assert [matmul(report[path]) for path in ("parts.0", "parts.1")] == [(U, U), (U, 2 * U)]
    assert (report.params, report["parts.1"].params, report["parts.1"].calls) == (512, 256, 1)


def test_a_mapped_module_keeps_its_weights():
    report = count(jax.jit(jax.vmap(eqx.nn.Sequential([linear(), linear()]))), X)
    assert [matmul(report[path]) for path in ("layers.0", "layers.1")] == [(U, U), (U, 2 * U)]


def test_a_bound_method():
    assert matmul(count(Call(in_turn, [linear(), linear()]).first, X)["parts.0"]) == (U, U)


@pytest.mark.parametrize("wrap", [eqx.filter_jit, eqx.filter_checkpoint])
def test_transforms_keep_siblings_apart(wrap):
    report = count(Call(lambda layers, x: in_turn(layers, x, wrap), [linear(), linear()]), X)
    assert [matmul(report[path]) for path in ("parts.0", "parts.1")] == [(U, U), (U, 2 * U)]


def test_scanned_layers():
    def forward(layers, x):
        arrays, static = eqx.partition(layers, eqx.is_array)
        return jax.lax.scan(lambda x, part: (eqx.combine(part, static)(x), None), x, arrays)[0]

    report = count(Call(forward, eqx.filter_vmap(linear)(jax.random.split(KEY, 12))), X)
    assert (matmul(report["parts"]), report["parts"].calls) == ((12 * U, 24 * U), 12)


def test_a_shared_module():
    report = count(Call(in_turn, [linear()] * 2), X)
    assert (matmul(report["parts.0"]), report["parts.0"].calls, report.params) == (
        (2 * U, 3 * U),
        2,
        256,
    )


def test_attention_and_state():
    attention = eqx.nn.MultiheadAttention(2, 16, key=KEY)
    x = spec(4, 16)
    assert matmul(count.using(input_grads=True)(attention, x, x, x)) == (9_216, 18_432)
    norm, state = eqx.nn.make_with_state(eqx.nn.SpectralNorm)(linear(), "weight", key=KEY)
    report = count(norm, spec(WIDTH), state)
    assert (report.params, report["layer"].matmul.forward, report.uncounted) == (256, 512, [])


def test_a_training_step():
    model, optimizer = Call(in_turn, [linear(), linear()]), optax.adam(0.1)

    @eqx.filter_jit
    def step(model, state, x):
        updates, state = optimizer.update(eqx.filter_grad(lambda m: m(x).sum())(model), state)
        return eqx.apply_updates(model, updates), state

    report = count.using(backward=False)(step, model, optimizer.init(model), X)
    assert [report[path].matmul.forward for path in ("parts.0", "parts.1")] == [2 * U, 3 * U]
    assert "__doc__" not in vars(model)

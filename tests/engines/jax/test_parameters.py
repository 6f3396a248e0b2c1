"""Which of a function's arrays are weights, and whose."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax.training.train_state import TrainState

from pytest_flops import count, spec

forward_only = count.using(backward=False)
X = spec(8, 32)


@pytest.mark.parametrize(("dtype", "bits"), [("int8", 8), ("uint8", 8), ("int4", 4)])
def test_quantized_weights_are_parameters(dtype, bits):
    def scaled(weights, x):
        return x @ weights["codes"].astype(x.dtype) * weights["scale"]

    codes = spec(32, 16, dtype=dtype)
    report = count(scaled, {"codes": codes, "scale": spec(16)}, X)
    assert (report.params, report.trainable_params) == (32 * 16 + 16, 16)
    assert report.weight_bytes == 32 * 16 * bits // 8 + 4 * 16
    assert forward_only(lambda w, x: x @ w.astype(x.dtype), codes, X).params == 32 * 16


def test_packed_weights_take_memory_and_token_ids_are_an_input():
    def unpacked(weights, x):
        return x @ (weights["packed"] & 15).astype(x.dtype) * weights["scale"]

    report = forward_only(unpacked, {"packed": spec(32, 16, dtype="uint32"), "scale": spec(16)}, X)
    assert (report.params, report.weight_bytes) == (16, 4 * (32 * 16 + 16))
    assert forward_only(lambda ids, table: table[ids], spec(4, dtype="int32"), X).weight_bytes == 0
    assert forward_only(lambda pixels: pixels / 255, spec(4, 4, dtype="uint8")).weight_bytes == 0


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=True)(nn.Dense(16)(x))


@pytest.mark.parametrize("holder", [lambda state: state, lambda state: {"actor": state}])
def test_a_training_state_with_whole_variables_gives_modules_their_parameters(holder):
    optax = pytest.importorskip("optax")

    def new_state():
        variables = Normed().init(jax.random.key(0), jnp.ones((1, 32)))
        return holder(TrainState.create(apply_fn=None, params=variables, tx=optax.sgd(1.0)))

    def step(held, x):
        state = held["actor"] if isinstance(held, dict) else held
        gradient = jax.grad(lambda variables: Normed().apply(variables, x).sum())(state.params)
        return state.apply_gradients(grads=gradient)

    report = count.using(step=True)(step, jax.eval_shape(new_state), X)
    assert (report["Dense_0"].params, report["BatchNorm_0"].params) == (32 * 16 + 16, 2 * 16)
    assert report["BatchNorm_0"].weight_bytes == 4 * 4 * 16


def test_naming_the_arguments_changes_nothing():
    def model(weights, x, scale):
        return jnp.tanh(x @ weights["up"]) * scale

    weights = {"up": spec(32, 16)}
    plain = count(model, weights, X, spec(16))
    named = count(model, scale=spec(16), x=X, weights=weights)
    assert named.params == 32 * 16
    assert named.to_dict()["modules"][""]["matmul"] == plain.to_dict()["modules"][""]["matmul"]
    assert named.peak_bytes == plain.peak_bytes


def test_a_dropped_sown_value_gets_a_remark_that_works():
    class Balanced(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("losses", "balance", nn.Dense(4)(x).mean())
            return Normed()(x)

    assert "mutable=['batch_stats', 'losses']" in str(count(Balanced(), X).remarks)
    kept = count.using(mutable=["batch_stats", "losses"])(Balanced(), X)
    assert kept.matmul.forward == 2 * 8 * 32 * (16 + 4)
    assert "mutable" not in str(kept.remarks)

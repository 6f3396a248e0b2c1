"""What is particular to Keras on its JAX back end."""

import jax
import pytest

from pytest_flops import FlopsError, count
from tests.engines.sizes import WIDTH, U, X, matmul
from tests.engines.test_keras import SIZE, dense, keras, sequential

pytestmark = pytest.mark.skipif(keras.config.backend() != "jax", reason="another back end")


def test_a_function_around_a_model_is_refused():
    model = sequential(dense())
    with pytest.raises(FlopsError, match="holds or closes over weights"):
        count(lambda x: model(x).sum(), X)


def test_a_stateless_training_step():
    model = sequential(dense(), keras.layers.BatchNormalization(), dense(name="head"))
    adam = keras.optimizers.Adam()
    adam.build(model.trainable_variables)

    def loss(weights, rest, x):
        output, rest = model.stateless_call(weights, rest, x, training=True)
        return (output**2).sum(), rest

    def step(state, x):
        weights, rest, moments = state
        grads, rest = jax.grad(loss, has_aux=True)(weights, rest, x)
        return adam.stateless_apply(moments, grads, weights), rest

    lists = model.trainable_variables, model.non_trainable_variables, adam.variables
    state = tuple([variable.value for variable in variables] for variables in lists)
    report = count.using(step=True)(jax.jit(step), state, X)
    assert report.params == report.trainable_params == 2 * SIZE + 2 * WIDTH
    assert (matmul(report["head"]), report["head"].params) == ((U, 2 * U), SIZE)

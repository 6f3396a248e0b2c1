import os

import jax
import pytest

from pytest_flops import FlopsError, count, spec
from tests.engines.sizes import ROWS, WIDTH, U, X, matmul

os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")
pytestmark = pytest.mark.skipif(keras.config.backend() != "jax", reason="another back end")
SIZE = WIDTH**2


def dense(**options):
    return keras.layers.Dense(WIDTH, use_bias=False, **options)


def sequential(*layers):
    return keras.Sequential([keras.Input((WIDTH,)), *layers])


class Stack(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [dense(), dense()]

    def call(self, x):
        return self.blocks[1](self.blocks[0](x))


def test_paths_do_not_depend_on_earlier_models():
    for _ in range(2):
        report = count(sequential(dense(), dense(), dense(name="head")), X)
        assert list(report.modules) == ["", "dense", "dense_1", "head"]
        assert (matmul(report["dense"]), matmul(report["head"])) == ((U, U), (U, 2 * U))
        assert (report["head"].params, report["head"].calls, report.params) == (SIZE, 1, 3 * SIZE)


@pytest.mark.parametrize("make", [Stack, lambda: keras.Sequential([dense(), dense()])])
def test_an_unbuilt_model_is_left_unbuilt(make):
    model = make()
    report = count(model, X)
    assert (matmul(report), report.params) == ((2 * U, 3 * U), 2 * SIZE)
    assert (model.built, model.weights) == (False, [])
    assert model(keras.ops.ones((1, 3))).shape == (1, WIDTH)


def test_layers_are_named_by_their_attributes():
    report = count.using(method="call")(Stack(), X)
    assert (matmul(report["blocks.1"]), report["blocks.1"].params) == ((U, 2 * U), SIZE)


def test_frozen_layers():
    model = sequential(dense(trainable=False), dense(), dense())
    model.layers[1].trainable = False
    report = count(model, X)
    assert (matmul(report), report.params, report.trainable_params) == ((3 * U, U), 3 * SIZE, SIZE)


def test_a_shared_layer():
    layer, source = dense(name="shared"), keras.Input((WIDTH,))
    report = count(keras.Model(source, layer(layer(source))), X)
    assert (matmul(report), report.params, report["shared"].calls) == ((2 * U, 3 * U), SIZE, 2)


def test_training_leaves_the_state_alone():
    model = sequential(keras.layers.BatchNormalization(), keras.layers.Dropout(0.5))
    before = [variable.value for variable in model.variables]
    report = count(model, X, training=True)
    assert (report.params, report.weight_bytes) == (2 * WIDTH, 4 * WIDTH * 4)
    assert report["dropout"].forward > count(model, X)["dropout"].forward
    assert all(variable.value is old for variable, old in zip(model.variables, before, strict=True))


def test_recurrent_and_attention_layers():
    x = spec(1, ROWS, WIDTH)
    assert count(keras.layers.LSTM(WIDTH), x).matmul.forward == 8 * U
    report = count(keras.layers.MultiHeadAttention(2, WIDTH // 2), x, x)
    assert report.matmul.forward == 4 * U + 4 * ROWS * ROWS * WIDTH
    assert report["query"].params == SIZE + WIDTH


def test_stateless_call():
    model = sequential(dense(), dense(name="head"))
    weights = [variable.value for variable in model.trainable_variables]
    report = count(model.stateless_call, weights, [], X)
    assert (matmul(report["head"]), report.params) == ((U, 2 * U), 2 * SIZE)


def test_a_function_around_a_model_is_refused():
    model = sequential(dense())
    with pytest.raises(FlopsError, match="holds or closes over weights"):
        count(lambda x: model(x).sum(), X)


def test_a_function_that_takes_the_model():
    report = count(lambda model, x: model(x).sum(), Stack(), X)
    assert (matmul(report["blocks.1"]), report.params) == ((U, 2 * U), 2 * SIZE)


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


def test_quantized_weights_are_parameters():
    model = sequential(dense())
    model.quantize("int8")
    report = count(model, X)
    assert (report.matmul.forward, report.trainable_params) == (U, 0)
    assert (report.params, report.weight_bytes) == (SIZE + WIDTH, SIZE + 4 * WIDTH)

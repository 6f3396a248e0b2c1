"""Keras on either back end. A process has only one, so the last test starts another."""

import os
import subprocess
import sys

import pytest

from pytest_flops import count, spec
from tests.engines.sizes import ROWS, WIDTH, U, X, matmul

os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")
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


def test_a_function_that_takes_the_model():
    report = count(lambda model, x: model(x).sum(), Stack(), X)
    assert (matmul(report["blocks.1"]), report.params) == ((U, 2 * U), 2 * SIZE)


def test_quantized_weights_are_parameters():
    model = sequential(dense())
    model.quantize("int8")
    report = count(model, X)
    assert (report.matmul.forward, report.trainable_params) == (U, 0)
    assert (report.params, report.weight_bytes) == (SIZE + WIDTH, SIZE + 4 * WIDTH)


def test_the_other_back_end(request):
    other = "torch" if keras.config.backend() == "jax" else "jax"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", f"not {request.node.name}"]
    env = {**os.environ, "KERAS_BACKEND": other}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout

import jax
import jax.numpy as jnp
import pytest

from pytest_flops import FlopsError, count
from tests.engines.sizes import ROWS, WIDTH, U, X, matmul

hk = pytest.importorskip("haiku")
SIZE = WIDTH**2


def mlp(x):
    return hk.nets.MLP([WIDTH, WIDTH], with_bias=False)(x)


def check_mlp(report):
    assert list(report.modules) == ["", "mlp", "mlp.linear_0", "mlp.linear_1"]
    first, second = report["mlp.linear_0"], report["mlp.linear_1"]
    assert (matmul(first), matmul(second)) == ((U, U), (U, 2 * U))
    assert (first.params, first.calls, report["mlp"].calls) == (SIZE, 1, 1)


@pytest.mark.parametrize("wrap", [lambda f: f, hk.without_apply_rng])
@pytest.mark.parametrize("transform", [hk.transform, hk.transform_with_state])
def test_transformed(transform, wrap):
    check_mlp(count(wrap(transform(mlp)), X))


def test_apply_as_a_function():
    model = hk.transform(mlp)
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.ones((ROWS, WIDTH)))
    check_mlp(count(model.apply, params, None, X))


def test_state_and_random_keys():
    def forward(x, train):
        x = hk.BatchNorm(True, True, 0.9)(mlp(x), train)
        return hk.dropout(hk.next_rng_key(), 0.5, x)

    report = count(hk.transform_with_state(forward), X, train=True)
    assert (matmul(report), report["batch_norm"].params) == ((2 * U, 3 * U), 2 * WIDTH)
    assert report["batch_norm"].weight_bytes > 2 * WIDTH * 4


def test_frozen_layers():
    report = count.using(trainable="mlp.linear_1")(hk.transform(mlp), X)
    assert (matmul(report), report.trainable_params) == ((2 * U, U), SIZE)


def test_stacked_layers():
    report = count(hk.transform(lambda x: hk.layer_stack(3)(mlp)(x)), X)
    assert (report.matmul.forward, report.params) == (6 * U, 6 * SIZE)
    layers = [row for path, row in report.modules.items() if path.endswith("linear_0")]
    assert [(row.calls, row.params) for row in layers] == [(3, 3 * SIZE)]


def test_several_functions_are_refused():
    with pytest.raises(FlopsError, match="Count one of them"):
        count(hk.multi_transform(lambda: (mlp, (mlp,))), X)

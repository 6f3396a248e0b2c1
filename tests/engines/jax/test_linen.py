import functools
import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from pytest_flops import count, spec
from tests.engines.sizes import ROWS, WIDTH, U, X, matmul

dense = functools.partial(nn.Dense, WIDTH, use_bias=False)


class Call(nn.Module):
    function: Any

    @nn.compact
    def __call__(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.tanh(dense(name="dense")(x))


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dropout(0.0, deterministic=True)(Block(name="block")(x)), None


def stack(step=Step, length=12):
    return nn.scan(step, variable_axes={"params": 0}, split_rngs={"params": True}, length=length)


def test_scanned_layers():
    report = count(Call(lambda m, x: stack()(name="layers")(x, None)[0]), X)
    assert matmul(report) == matmul(report["layers.block.dense"]) == (12 * U, 24 * U)
    assert [report[p].calls for p in ("", "layers", "layers.block", "layers.Dropout_0")] == [
        1,
        12,
        12,
        12,
    ]
    assert report["layers.block.dense"].params == report.params == 12 * WIDTH**2


def over_rows(step):
    return nn.vmap(step, variable_axes={"params": None}, split_rngs={"params": False})


@pytest.mark.parametrize("lifts", [*itertools.product([nn.jit, nn.remat, over_rows], repeat=2)])
def test_lifts_within_scan_add_no_calls(lifts):
    step, rows = lifts[0](lifts[1](Step)), spec(1, ROWS, WIDTH)
    report = count(Call(lambda m, x: stack(step)(name="layers")(x, None)[0]), rows)
    assert [report[path].calls for path in ("layers", "layers.block.dense")] == [12, 12]
    assert report.matmul.forward == 12 * U


def test_remat_within_scan_and_remat_scan():
    inside = count(Call(lambda m, x: stack(nn.remat(Step))(name="layers")(x, None)[0]), X)
    assert (*matmul(inside), inside.matmul.recompute) == (12 * U, 36 * U, 12 * U)
    nested = count(Call(lambda m, x: nn.remat_scan(Block, lengths=(3, 4))(name="layers")(x)), X)
    assert (nested["layers.dense"].matmul.forward, nested["layers.dense"].calls) == (12 * U, 12)
    assert nested.matmul.backward - nested.matmul.recompute == 24 * U


def test_a_child_called_three_times():
    def forward(self, x):
        child = dense(name="child")
        return child(child(child(x)))

    child = count(Call(forward), X)["child"]
    assert (matmul(child), child.calls, child.params) == ((3 * U, 5 * U), 3, WIDTH**2)
    assert child.inputs == child.outputs == (X,)


def test_a_child_mapped_over_three():
    mapped = nn.vmap(Block, variable_axes={"params": 0}, split_rngs={"params": True})
    child = count(Call(lambda m, x: mapped(name="child")(x)), spec(3, ROWS, WIDTH))["child"]
    assert (matmul(child), child.calls, child.params) == ((3 * U, 3 * U), 1, 3 * WIDTH**2)


def test_calls_in_lifted_control_flow():
    def forward(self, x):
        block = Block(name="block")
        if self.is_initializing():
            return block(x)
        x = nn.cond(x.sum() > 0, lambda b, x: b(b(x)), lambda b, x: b(x), block, x)
        return nn.while_loop(lambda b, x: x.sum() > 0, lambda b, x: b(x), block, x)

    block = count.using(backward=False, while_trips=5)(Call(forward), X)["block"]
    assert (block.calls, block.matmul.forward) == (7, 7 * U)


def test_rnn():
    report = count(nn.RNN(nn.LSTMCell(16)), spec(4, 32, 16))
    assert (report.matmul.forward, report["cell"].calls) == (524_288, 32)


def test_same_padding():
    assert matmul(count(nn.Conv(2, (2, 2)), spec(1, 4, 4, 1))) == (256, 256)


def test_jitted_siblings_stay_apart_and_warm_caches_change_nothing():
    jitted = nn.jit(Block)
    model = Call(lambda m, x: jitted(name="b")(jitted(name="a")(x)))
    x = jnp.ones((ROWS, WIDTH))
    for _ in range(2):
        report = count(model, X)
        assert [matmul(report[p]) for p in ("a.dense", "b.dense")] == [(U, U), (U, 2 * U)]
        assert (report["a"].calls, report["b.dense"].calls) == (1, 1)
        assert model.apply(model.init(jax.random.key(0), x), x).shape == x.shape


class Coder(nn.Module):
    def setup(self):
        self.layers = [dense(), dense()]
        self.table = nn.Embed(WIDTH, WIDTH)

    def encode(self, x):
        return self._first(x)

    def _first(self, x):
        return self.layers[0](x)

    def __call__(self, x):
        return self.table.attend(self.layers[1](self.encode(x)))


def test_setup_modules_and_other_methods():
    report = count(Coder(), X)
    assert [matmul(report[p]) for p in ("layers_0", "layers_1", "table")] == [
        (U, U),
        (U, 2 * U),
        (U, 2 * U),
    ]
    assert (report.calls, report["table"].calls) == (1, 1)
    for encoded in (count.using(method="encode")(Coder(), X), count(Coder().encode, X)):
        assert (matmul(encoded), matmul(encoded["layers_0"])) == ((U, U), (U, U))


def test_a_shared_module_sums_under_its_own_path():
    def forward(self, x):
        shared = dense(name="shared")
        return nn.Sequential([shared], name="b")(nn.Sequential([shared], name="a")(x))

    report = count(Call(forward), X)
    assert (matmul(report["shared"]), report["shared"].calls) == ((2 * U, 3 * U), 2)
    assert (report["a"].forward, report.params) == (0, WIDTH**2)


def test_a_model_applied_inside_belongs_to_its_caller():
    weights = {"params": {"dense": {"kernel": jnp.ones((WIDTH, WIDTH))}}}
    inner = Call(lambda m, x: Block(parent=None).apply(weights, x))
    report = count(nn.Sequential([dense(), inner]), X)
    assert list(report.modules) == ["", "layers_0", "layers_1"]
    assert matmul(report["layers_1"]) == (U, U)


@pytest.mark.parametrize(
    ("wrapper", "options"), [(nn.WeightNorm, {}), (nn.SpectralNorm, {"update_stats": True})]
)
def test_normalised_weights(wrapper, options):
    report = count(Call(lambda m, x: wrapper(dense(name="inner"), name="norm")(x, **options)), X)
    assert (matmul(report["inner"]), report["inner"].calls, report.uncounted) == ((U, U), 1, [])
    assert report["norm"].own.forward > 0


def test_state_streams_and_partitioning_need_no_help():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dropout(0.5, deterministic=False, rng_collection="noise")(x), None

    def forward(self, x, train):
        init = nn.with_partitioning(nn.initializers.zeros, ("in", "out"))
        x = nn.BatchNorm(not train)(dense(kernel_init=init, name="dense")(x))
        self.sow("intermediates", "gram", x.T @ x)
        return nn.scan(Noisy, split_rngs={"noise": True}, length=2)()(x, None)[0]

    report = count(Call(forward), X, train=True)
    assert (matmul(report), report.params) == ((U, U), WIDTH**2 + 2 * WIDTH)
    assert (
        report["BatchNorm_0"].forward > count(Call(forward), X, train=False)["BatchNorm_0"].forward
    )


def test_equal_initialisers_give_separate_weights_inside_and_outside_transforms():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), ("in", "out"))

    def forward(self, x):
        x = dense(kernel_init=init, name="a")(dense(kernel_init=init, name="b")(x))
        return nn.remat(nn.Dense)(WIDTH, use_bias=False, kernel_init=init, name="c")(x)

    report = count(Call(forward), X)
    assert (report.params, report.matmul.forward) == (3 * WIDTH**2, 3 * U)


def test_given_variables_bound_modules_and_apply():
    x, key = jnp.ones((ROWS, WIDTH)), jax.random.key(0)
    real, abstract = Block().init(key, x), jax.eval_shape(Block().init, key, x)
    for report in (
        count.using(variables=real)(Block(), X),
        count.using(variables=abstract)(Block(), X),
        count(Block().bind(real), X),
        count(Block().apply, real, X),
        count(jax.jit(lambda p, x: Block().apply({"params": p}, x)), abstract["params"], X),
    ):
        assert (matmul(report["dense"]), report["dense"].params) == ((U, U), WIDTH**2)


def test_a_lifted_custom_gradient():
    def forward(self, x):
        def plain(block, x):
            return block(x)

        rule = nn.custom_vjp(
            plain, lambda block, x: nn.vjp(plain, block, x), lambda pull, g: pull(g)
        )
        return rule(Block(name="block"), x)

    assert matmul(count(Call(forward), X)["block.dense"]) == (U, U)


def test_a_decoding_step():
    def prefill(model, prompt):
        model(prompt)  # makes a cache of this length
        return (prompt[:, :1],), {}

    counter = count.using(setup=prefill, dims={"context": 50}, backward=False)
    report = counter(nn.MultiHeadAttention(2, decode=True), spec(1, "context", WIDTH))
    assert (report.matmul.forward, report.order("context")) == (8 * WIDTH**2 + 4 * 50 * WIDTH, 1)


def test_an_exception_is_the_models_own_and_patches_end():
    def forward(self, x):
        raise KeyError("mine")

    before = nn.Module.apply, dict(vars(jax.lax.dot_general_p))
    with pytest.raises(KeyError, match="mine"):
        count(Call(forward), X)
    assert (nn.Module.apply, vars(jax.lax.dot_general_p)) == before

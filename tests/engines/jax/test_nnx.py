import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from pytest_flops import count, spec
from tests.engines.sizes import ROWS, WIDTH, U, X, matmul


def linear(rngs=None):
    return nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs or nnx.Rngs(0))


class Call(nnx.Module):
    def __init__(self, function, **parts):
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def __call__(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Block(nnx.Module):
    def __init__(self, rngs=None):
        self.dense = linear(rngs)

    def __call__(self, x):
        return jnp.tanh(self.project(x))

    def project(self, x):
        return self.dense(x)


def stacked(length):
    return nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), length))


def apply(block, x):
    return block(x)


scan = nnx.scan(apply, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)


def test_attention():
    layer = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0))
    report = count.using(input_grads=True)(layer, spec(1, 4, 16))
    assert (matmul(report), matmul(report["query"])) == ((9_216, 18_432), (2_048, 4_096))


@pytest.mark.parametrize("make", [lambda f: f(), nnx.eval_shape], ids=["real", "abstract"])
def test_scanned_layers(make):
    report = count(make(lambda: Call(lambda m, x: scan(m.layers, x), layers=stacked(12))), X)
    inner = report["layers.dense"]
    assert matmul(report) == matmul(inner) == (12 * U, 24 * U)
    assert (inner.calls, inner.params, inner.inputs, inner.outputs) == (
        12,
        12 * WIDTH**2,
        (X,),
        (X,),
    )


def test_mapped_and_repeated_children():
    mapped = Call(lambda m, x: nnx.vmap(apply, in_axes=(0, None))(m.child, x), child=stacked(3))
    repeated = Call(lambda m, x: [m.child(x) for _ in range(3)], child=Block())
    assert (
        matmul(count(mapped, X)["child"]) == matmul(count(repeated, X)["child"]) == (3 * U, 3 * U)
    )


@pytest.mark.parametrize(("transform", "redone"), [(nnx.jit, 0), (nnx.remat, 1), (jax.jit, 0)])
def test_transforms_keep_siblings_apart_also_when_warm(transform, redone):
    run = transform(apply)
    model = Call(lambda m, x: run(m.b, run(m.b, run(m.a, x))), a=Block(), b=Block())
    for _ in range(2):
        report = count(model, X)
        assert matmul(report["a.dense"]) == (U, (1 + redone) * U)
        assert (matmul(report["b.dense"]), report["b"].calls) == ((2 * U, (4 + 2 * redone) * U), 2)
        assert model(jnp.ones((ROWS, WIDTH))).shape == X.shape


def test_a_transformed_method():
    class Jitted(Block):
        @nnx.jit
        def __call__(self, x):
            return self.dense(x)

    report = count(nnx.Sequential(Jitted(), Jitted()), X)
    assert [matmul(report[f"layers.{i}.dense"]) for i in (0, 1)] == [(U, U), (U, 2 * U)]


def test_cond_and_grad_inside():
    def choose(self, x):
        return nnx.cond(x.sum() > 0, lambda m, x: m.a(x), lambda m, x: m.b(m.b(x)), self, x)

    report = count(Call(choose, a=Block(), b=Block()), X)
    assert (matmul(report), report["a"].forward) == ((2 * U, 3 * U), 0)
    inside = Call(lambda m, x: nnx.grad(lambda block: block(x).sum())(m.a), a=Block())
    report = count.using(backward=False)(inside, X)
    assert (report["a.dense"].matmul.forward, report["a"].calls) == (2 * U, 1)


def test_shared_structure_counts_once_under_its_first_path():
    shared, tied = Block(), linear()
    tied.kernel = shared.dense.kernel
    report = count(Call(lambda m, x: m.t(m.a(m.z(x))), z=shared, a=shared, t=tied), X)
    assert (matmul(report["z"]), report["z"].calls, "a" in report) == ((2 * U, 3 * U), 2, False)
    assert report.params == report["t"].params == WIDTH**2


@pytest.mark.parametrize("wrap", [nnx.List, nnx.data])
def test_containers(wrap):
    def forward(self, x):
        for layer in [*self.layers, *self.heads.values()]:
            x = nnx.remat(apply)(layer, x)
        return x

    report = count(Call(forward, layers=wrap([Block(), Block()]), heads=nnx.Dict(a=linear())), X)
    paths = "layers", "layers.1.dense", "heads.a"
    assert [report[path].matmul.forward for path in paths] == [2 * U, U, U]


def test_siblings_stacked_in_the_forward_pass():
    def forward(self, x):
        return self.last(scan(jax.tree.map(lambda *parts: jnp.stack(parts), *self.layers), x))

    report = count(Call(forward, layers=nnx.List(Block() for _ in range(3)), last=Block()), X)
    assert (matmul(report), matmul(report["last"])) == ((4 * U, 8 * U), (U, 2 * U))
    assert (matmul(report["layers.2.dense"]), report["layers.2"].calls) == ((U, 2 * U), 1)


def test_an_unregistered_module_belongs_to_its_caller():
    hidden = linear()
    report = count(Call(lambda m, x: hidden(m.a(x)), a=linear()), X)
    assert (matmul(report["a"]), matmul(report.own)) == ((U, U), (U, U))


def test_methods_and_lora():
    for report in (count(Block().project, X), count.using(method="project")(Block(), X)):
        assert (report.forward, report["dense"].forward) == (U, U)
    lora = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=2, use_bias=False, rngs=nnx.Rngs(0))
    report = count(lora, X)
    assert (report["lora"].matmul.forward, report.calls, report.params) == (U // 4, 1, 256 + 64)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails):
    def forward(self, x):
        self.log.append(1)
        self.last = nnx.Intermediate(self.drop(self.norm(nnx.remat(apply)(self.block, x))))
        if fails:
            raise KeyError("mine")
        return self.last[...]

    rngs = nnx.Rngs(0)
    parts = {"norm": nnx.BatchNorm(WIDTH, rngs=rngs), "drop": nnx.Dropout(0.5, rngs=rngs)}
    model = Call(forward, block=Block(), log=[], **parts)

    def state():
        leaves = list(map(id, jax.tree.leaves(nnx.state(model))))
        return (
            leaves,
            list(vars(model)),
            list(vars(model.block)),
            dict(vars(Block)),
            list(model.log),
        )

    before = state()
    if fails:
        with pytest.raises(KeyError, match="mine"):
            count(model, X)
    else:
        assert count(model, X).params == WIDTH**2 + 2 * WIDTH
    assert state() == before


def test_a_training_step_with_an_optimizer():
    @nnx.jit
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: model(x).sum())(model)
        optimizer.update(model, gradients)
        return loss

    model = nnx.Sequential(Block(), Block())
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    report = count.using(backward=False)(step, model, optimizer, X)
    assert [report[f"layers.{i}.dense"].matmul.forward for i in (0, 1)] == [2 * U, 3 * U]
    assert report.own.forward > 10 * report.params == 10 * 2 * WIDTH**2
    assert optimizer.step[...] == 0


def test_a_function_of_split_state():
    graph, state = nnx.split(nnx.Sequential(Block(), Block()))
    report = count(lambda state, x: nnx.merge(graph, state)(x), state, X)
    assert (matmul(report["layers.1.dense"]), report["layers.1"].params) == ((U, 2 * U), WIDTH**2)


def test_a_decoding_step():
    def prefill(model, prompt):
        model.init_cache(prompt.shape)
        return (prompt[:, :1],), {}

    layer = nnx.MultiHeadAttention(2, WIDTH, decode=True, rngs=nnx.Rngs(0))
    report = count.using(setup=prefill, backward=False)(layer, spec(1, 50, WIDTH))
    assert (report.matmul.forward, layer.cached_key) == (8 * WIDTH**2 + 4 * 50 * WIDTH, None)


def test_rnn():
    pytest.importorskip("scipy")  # for the orthogonal initialiser
    report = count(nnx.RNN(nnx.LSTMCell(16, 16, rngs=nnx.Rngs(0))), spec(4, 32, 16))
    assert (report["cell"].matmul.forward, report["cell"].calls) == (524_288, 32)

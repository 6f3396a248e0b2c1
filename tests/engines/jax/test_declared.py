import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.extend.core import Primitive

from pytest_flops import Cost, FlopsError, UncountedWarning, count, spec
from tests.engines.jax import test_linen as linen
from tests.engines.jax.test_nnx import Call, linear
from tests.engines.jax.test_transforms import blocked, scanned
from tests.engines.sizes import ROWS, WIDTH, U, W, X, matmul

FORWARD, BACKWARD = 10 * ROWS * WIDTH, 30 * ROWS * WIDTH
kernel_p = Primitive("gpu_kernel")


def gpu_only(x):
    raise RuntimeError("no GPU")


def cost(x):
    assert (x.shape, x.dtype) == ((ROWS, WIDTH), "float32")
    return Cost(matmul=10 * x.size, other=7, backward=Cost(matmul=30 * x.size), outputs=x)


def without_outputs(*operands):
    return Cost(FORWARD, 7, backward=Cost(BACKWARD))


TARGETS = {
    "function": ({f"{__name__}.gpu_only": cost}, gpu_only),
    "primitive": ({kernel_p: cost}, lambda x: kernel_p.bind(x, block=8)),
    "foreign call": ({"flash": without_outputs}, lambda x: jax.ffi.ffi_call("flash", x)(x)),
    "callback": ({"pure_callback": without_outputs}, lambda x: jax.pure_callback(gpu_only, x, x)),
    "pallas": ({"product_kernel": without_outputs}, lambda x: blocked(jnp.ones(W.shape), x)),
    "named pallas": ({"fast": without_outputs}, lambda x: blocked(jnp.ones(W.shape), x, "fast")),
    "builtin": ({jax.lax.sin_p: cost}, jnp.sin),
}


@pytest.mark.parametrize("target", TARGETS)
def test_gradients_flow_through_a_kernel_that_cannot_run(target):
    costs, kernel = TARGETS[target]
    scoped = jax.named_scope("kernel")(jax.jit(kernel))
    report = count.using(costs=costs)(lambda w, x: scoped(x @ w) @ w, W, X)
    assert (matmul(report.own), matmul(report["kernel"])) == ((2 * U, 3 * U), (FORWARD, BACKWARD))
    assert (report["kernel"].forward, report.uncounted) == (FORWARD + 7, [])
    first = count.using(costs=costs)(lambda w, x: scoped(x) @ w, W, X)
    assert matmul(first["kernel"]) == (FORWARD, 0)


def test_a_declared_call_follows_the_transforms():
    counter = count.using(costs={gpu_only: cost}, framework="jax")
    assert matmul(counter(jax.vmap(gpu_only), spec(3, ROWS, WIDTH))) == (3 * FORWARD, 3 * BACKWARD)
    in_scan = counter(scanned(5, lambda w, c: gpu_only(c + w[0])), W, X)
    assert matmul(in_scan) == (5 * FORWARD, 5 * BACKWARD)
    redone = counter(jax.checkpoint(lambda x: jnp.sin(gpu_only(x))), X)
    assert (redone.matmul.backward, redone.matmul.recompute) == (BACKWARD + FORWARD, FORWARD)
    assert counter(lambda x: [gpu_only(x), x][1], X).total == 0


def test_a_primitives_parameters_go_to_a_rule_that_asks():
    costs = {kernel_p: lambda x, block: Cost(block, outputs=x)}
    assert (
        count.using(costs=costs, backward=False)(lambda x: kernel_p.bind(x, block=8), X).forward
        == 8
    )


class LinenKernel(nn.Module):
    @nn.compact
    def __call__(self, x):
        return gpu_only(x)


class NnxKernel(nnx.Module):
    def __call__(self, x):
        return gpu_only(x)


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        (LinenKernel, lambda: nn.Sequential([linen.dense(), LinenKernel(), linen.dense()])),
        (NnxKernel, lambda: nnx.Sequential(linear(), NnxKernel(), linear())),
    ],
)
def test_module_classes(kind, model):
    report = count.using(costs={kind: lambda module, x: cost(x)})(model(), X)
    layers = [module for path, module in report.modules.items() if path[-1:].isdigit()]
    assert list(map(matmul, layers)) == [(U, U), (FORWARD, BACKWARD), (U, 2 * U)]
    assert report.params == 2 * WIDTH**2


def test_a_declared_first_layer_has_a_gradient_for_its_own_weights():
    for kind, model in ((nn.Dense, linen.Block()), (nnx.Linear, nnx.Sequential(linear()))):
        assert matmul(count.using(costs={kind: lambda m, x: cost(x)})(model, X)) == (
            FORWARD,
            BACKWARD,
        )


def test_a_lifted_class_is_declared_for_each_step():
    costs = {linen.Step: lambda module, x, _: Cost(5, backward=Cost(9), outputs=(x, None))}
    model = linen.Call(lambda m, x: linen.stack()()(x, None)[0])
    assert matmul(count.using(costs=costs)(model, X)) == (60, 108)


def test_without_outputs_the_code_runs_and_its_count_is_replaced():
    report = count.using(costs={linen.Block: without_outputs})(nn.Sequential([linen.Block()]), X)
    assert (matmul(report), report.params) == ((FORWARD, BACKWARD), WIDTH**2)


class LinenRepeated(nn.Module):
    child: nn.Module

    def __call__(self, x):
        raise AssertionError("must not run")


def test_a_container_composes_its_childrens_costs():
    def compose(module, x):
        return 100 * count.using(input_grads=True)(module.child, x).cost

    for model in (Call(None, child=linear()), LinenRepeated(linen.dense())):
        report = count.using(costs={type(model): compose}, input_grads=True)(model, X)
        assert matmul(report) == (100 * U, 200 * U)


def test_a_missing_backward_cost_is_uncounted():
    with pytest.warns(UncountedWarning, match="no backward"):
        count.using(costs={gpu_only: lambda x: Cost(5, outputs=x)}, framework="jax")(gpu_only, X)


def test_a_bad_rule_is_named():
    with pytest.raises(FlopsError, match="test_declared.py.*for NnxKernel returned 5"):
        count.using(costs={NnxKernel: lambda module, x: 5})(NnxKernel(), X)


def test_a_declaration_leaves_no_trace_in_jit_caches():
    sine = jax.jit(jnp.sin)
    assert count.using(costs=TARGETS["builtin"][0])(sine, X).forward == FORWARD + 7
    assert jnp.allclose(sine(jnp.full(X.shape, jnp.pi / 2)), 1)
    assert count(sine, X).forward == X.size

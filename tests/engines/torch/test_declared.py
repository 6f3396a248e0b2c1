import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pytest_flops
from pytest_flops import Cost, FlopsError, UncountedWarning, register_cost, spec
from tests.engines.sizes import ROWS, WIDTH, U, X, matmul
from tests.engines.torch.reference import Call, linear
from tests.engines.torch.test_models import Product


def gpu_only(x, scale=None):
    raise RuntimeError("no GPU")


class Kernel(nn.Module):
    def forward(self, x, scale=None):
        return gpu_only(x)


class KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        return gpu_only(x)


class SetUpApart(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return gpu_only(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        gpu_only(output)


@torch.library.custom_op("flops_tests::kernel", mutates_args=(), device_types="cuda")
def kernel_op(x: torch.Tensor, scale: float) -> torch.Tensor:
    return gpu_only(x)


def rule(x, scale):
    assert (x.shape, x.dtype, scale) == ((ROWS, WIDTH), "float32", 0.5)
    return Cost(matmul=10 * x.size, other=7, backward=Cost(matmul=30 * x.size), outputs=x)


TARGETS = {
    "class": ({Kernel: lambda module, x, scale: rule(x, scale)}, Kernel()),
    "function": ({f"{__name__}.gpu_only": rule}, lambda x, scale: gpu_only(x, scale)),
    "function object": ({gpu_only: rule}, gpu_only),
    "autograd function": ({KernelFunction: rule}, KernelFunction.apply),
    "with setup_context": ({SetUpApart: rule}, SetUpApart.apply),
    "op packet": ({torch.ops.flops_tests.kernel: rule}, kernel_op),
    "op overload": ({torch.ops.flops_tests.kernel.default: rule}, kernel_op),
    "op definition": ({kernel_op: rule}, kernel_op),
    "op name": ({"flops_tests::kernel": rule}, kernel_op),
}
FORWARD, BACKWARD = 10 * ROWS * WIDTH, 30 * ROWS * WIDTH


@pytest.mark.parametrize("target", TARGETS)
def test_gradients_flow_through_a_kernel_that_cannot_run(count, target):
    costs, kernel = TARGETS[target]
    model = nn.Sequential(linear(), Call(lambda m, x: kernel(x, 0.5)), linear())
    report = count.using(costs=costs)(model, X)
    assert [matmul(report[path]) for path in "012"] == [(U, U), (FORWARD, BACKWARD), (U, 2 * U)]
    assert (report["1"].forward, report.uncounted) == (FORWARD + 7, [])
    with torch.inference_mode():
        assert matmul(count.using(costs=costs)(model, X)["1"]) == (FORWARD, None)
    with pytest.raises((RuntimeError, NotImplementedError)):
        model(torch.ones(ROWS, WIDTH))


@pytest.mark.parametrize("target", TARGETS)
def test_backward_is_charged_only_if_a_gradient_flows(count, target):
    costs, kernel = TARGETS[target]
    model = nn.Sequential(Call(lambda m, x: kernel(x, 0.5)), linear())
    assert matmul(count.using(costs=costs)(model, X)) == (FORWARD + U, U)


def test_without_outputs_the_code_runs_and_its_count_is_replaced(count):
    costs = {nn.Sequential: lambda module, x: Cost(5, backward=Cost(9))}
    model = Call(
        lambda m, x: m.head(m.body(x)), body=nn.Sequential(nn.Linear(3, WIDTH)), head=linear()
    )
    report = count.using(costs=costs)(model, spec(ROWS, 3))
    assert (matmul(report["body"]), report["body.0"].total) == ((5, 9), 0)
    assert matmul(report["head"]) == (U, 2 * U)


def test_a_declared_function_without_outputs_runs(count):
    costs = {Product: lambda x, weight: Cost(5, backward=Cost(9))}
    model = Call(lambda m, x: Product.apply(m.stem(x), m.stem.weight), stem=linear())
    report = count.using(costs=costs)(model, X)
    assert (matmul(report.own), matmul(report["stem"])) == ((5, 9), (U, U))


def test_a_missing_backward_cost_is_uncounted(count):
    with pytest.warns(UncountedWarning, match="no backward"):
        report = count.using(costs={nn.Linear: lambda m, x: Cost(5)})(nn.Sequential(linear()), X)
    assert [item.module for item in report.uncounted] == ["0"]


def test_a_checkpoint_redoes_a_declared_call(count):
    costs, kernel = TARGETS["class"]
    model = Call(
        lambda m, x: checkpoint(m.kernel, m.stem(x), 0.5, use_reentrant=False),
        stem=linear(),
        kernel=kernel,
    )
    report = count.using(costs=costs)(model, X)["kernel"]
    assert (report.matmul.backward, report.matmul.recompute) == (BACKWARD + FORWARD, FORWARD)


class Repeated(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.side = linear(), linear()

    def forward(self, x):
        raise AssertionError("must not run")


def test_a_container_composes_its_childrens_costs(count):
    def compose(module, x):
        child = pytest_flops.count.using(input_grads=True)
        block = child(module.block, x)
        return block.cost * 100 + child(module.side, block.outputs[0])

    report = count.using(costs={Repeated: compose})(nn.Sequential(Repeated(), linear()), X)
    assert (matmul(report["0"]), matmul(report["1"])) == ((101 * U, 202 * U), (U, 2 * U))
    assert report.params == 3 * WIDTH**2


def test_a_rule_may_count_its_own_module(count):
    costs = {nn.Linear: lambda module, x: 3 * pytest_flops.count(module, x).cost}
    assert matmul(count.using(costs=costs)(nn.Sequential(linear()), X)) == (3 * U, 3 * U)


def test_registered_rules_hold_everywhere_and_costs_override_them():
    class Registered(Kernel):
        pass

    for _ in range(2):  # the same definition may run again
        register_cost(Registered)(lambda module, x: Cost(11, outputs=x))
    assert pytest_flops.count(Registered(), X).forward == 11
    once = pytest_flops.count.using(costs={Registered: lambda module, x: Cost(12, outputs=x)})
    assert (once(Registered(), X).forward, pytest_flops.count(Registered(), X).forward) == (12, 11)
    with pytest.raises(FlopsError, match="already registered"):
        register_cost(Registered)(lambda module, x: Cost())


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
        (lambda x: 5, "returned 5"),
        (lambda x: Cost(matmul=-1), "whole number"),
        (lambda x: Cost(outputs=(4, 16)), "Outputs are specs"),
        (lambda x: Cost(outputs=spec(2, dtype="flaot32")), "no dtype 'flaot32'"),
    ],
)
def test_a_bad_rule_is_named(count, answer, said):
    def faulty(module, x):
        return answer(x)

    with pytest.raises(FlopsError, match=f"faulty.*test_declared.py.*Kernel.*{said}"):
        count.using(costs={Kernel: faulty})(nn.Sequential(Kernel()), X)


def test_a_path_that_names_no_function_is_an_error():
    with pytest.raises(FlopsError, match="'torch.nowhere'"):
        pytest_flops.count.using(costs={"torch.nowhere": rule})(linear(), X)


def test_a_builtin_op_can_be_declared(count):
    costs = {torch.ops.aten.tanh: lambda x: Cost(other=100, backward=Cost(other=200))}
    report = count.using(costs=costs)(nn.Sequential(linear(), nn.Tanh()), X)
    assert (report["1"].forward, report["1"].backward) == (100, 200)

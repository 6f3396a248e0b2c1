"""Triton kernels, launched without a driver."""

import pytest
import torch
from torch import nn

import pytest_flops
from pytest_flops import Cost, FlopsError, spec
from pytest_flops.engines.torch.kernels.triton_source import written_names

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
X = spec(4, 16)
PRODUCT = 2 * 4 * 16 * 16


@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places = y + offsets
    tl.store(places, 2 * tl.load(x + offsets, mask=offsets < n), mask=offsets < n)


def doubled(x, kernel=double, **keywords):
    y = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel(), **keywords)
    return y


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return doubled(x, BLOCK=16, num_warps=2)

    @staticmethod
    def backward(ctx, gradient):
        return doubled(gradient, BLOCK=16)


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def net(function=Double.apply):
    return nn.Sequential(nn.Linear(16, 16, bias=False), Call(function))


def test_a_launch_needs_no_declared_cost(count):
    report = count(net(), X)
    assert (report["1"].forward, report["1"].backward, report.uncounted) == (64, 64, [])
    assert report["1"].moved_bytes == 2 * (2 * 4 * 64)  # Each launch reads x and writes y.
    assert (report.matmul.forward, report.matmul.backward) == (PRODUCT, PRODUCT)
    assert sum("estimate" in remark and "double" in remark for remark in report.remarks) == 1


@pytest.mark.parametrize("target", [double, f"{__name__}.double"])
def test_each_launch_is_charged_in_the_pass_that_makes_it(count, target):
    report = count.using(costs={target: lambda x, y, n, BLOCK: Cost(other=n)})(net(), X)
    assert (report["1"].forward, report["1"].backward) == (64, 64)
    assert not report.uncounted


def test_a_cost_for_the_function_covers_its_launches(count):
    costs = {Double: lambda x: Cost(other=7, backward=Cost(other=9))}
    report = count.using(costs=costs)(net(), X)
    assert (report["1"].forward, report["1"].backward) == (7, 9)
    assert not report.uncounted


@pytest.mark.parametrize(
    "rule",
    [lambda x, y, n: Cost(other=n), lambda x, y, n, BLOCK, grid: Cost(other=BLOCK * grid[0])],
)
def test_a_tuned_kernel(rule):
    tuned = triton.heuristics({"BLOCK": lambda arguments: arguments["n"] // 2})(double)
    configs = [triton.Config({}, num_warps=warps) for warps in (2, 4)]
    tuned = triton.autotune(configs, key=["n"], do_bench=lambda *args, **kwargs: 0)(tuned)
    counter = pytest_flops.count.using(costs={tuned: rule}, backward=False)
    assert counter(net(lambda x: doubled(x, tuned)), X)["1"].forward == 64


def test_what_a_kernel_writes_has_no_values():
    counter = pytest_flops.count.using(costs={double: lambda *a, **k: Cost()}, execute="never")
    with pytest.raises(FlopsError, match="needs a computed value"):
        counter(lambda x: doubled(x, BLOCK=16).sum().item(), X)
    assert counter(lambda x: (doubled(x, BLOCK=16), x.sum().item()), X).host_syncs == 1


def test_the_written_arguments_are_found_in_the_source():
    assert written_names(double.src) & {"x", "y"} == {"y"}
    scatter = "def f(x, index, y):\n    tl.atomic_add(y + tl.load(index), tl.load(x))"
    assert written_names(scatter) & {"x", "index", "y"} == {"y"}

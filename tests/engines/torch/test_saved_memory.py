"""What the engine tells the passes about backward passes, losses and fused calls."""

import pytest
import torch
from torch import nn

from pytest_flops import Cost, count, spec

ROW = 64 * 4


def test_the_largest_of_several_backward_passes_counts():
    def step(model, x):
        for rows in (8, 32, 2):
            model(x[:rows] * 2).sum().backward()

    report = count.using(step=True)(step, nn.Linear(64, 64), spec(32, 64))
    assert report.activation_bytes == 32 * ROW


def test_the_memory_of_a_loss_is_no_activation():
    counter = count.using(loss=lambda output: output.exp().exp().sum())
    assert counter(nn.Linear(64, 64), spec(32, 64)).activation_bytes == 32 * ROW


@pytest.mark.parametrize("execute", ["auto", "always"])
def test_a_fused_gradient_frees_nothing_until_it_has_made_its_results(execute):
    def kernel(x):
        return x.exp() * 3

    def model(x):
        return kernel(x * 2).sum()

    def rule(x):
        return Cost(other=1, backward=Cost(other=1), saves=[x, 100 * x.nbytes])

    counter = count.using(costs={kernel: rule}, input_grads=True, execute=execute)
    report = counter.using(framework="torch")(model, spec(32, 64))
    # The input, the kernel's operand and gradient, and what else it saves. The sum and its
    # gradient are one number each.
    assert report.peak_bytes == (3 + 100) * 32 * ROW + 2 * 4


@pytest.mark.parametrize("keeps", [False, True])
def test_outputs_that_the_model_keeps_are_retained(keeps):
    class Keeper(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            cycle = [output * 2]
            cycle.append(cycle)
            if keeps:
                self.outputs.append(output.detach())
            return output

    model = Keeper(64, 64)
    model.outputs = []
    with torch.autocast("cpu", torch.bfloat16):
        report = count.using(device="h100")(model, spec(32, 64))
    assert report.retained_bytes == keeps * 32 * 64 * 2


def test_a_loss_may_check_that_its_gradient_is_one():
    class Checked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.shape = x.shape
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            assert torch.equal(gradient, torch.tensor(1.0))
            return gradient.expand(ctx.shape)

    report = count.using(loss=Checked.apply)(nn.Linear(64, 64, device="meta"), spec(32, 64))
    assert report.matmul.backward == 2 * 32 * 64 * 64

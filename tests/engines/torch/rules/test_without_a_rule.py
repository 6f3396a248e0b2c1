"""Operators for which pytest-flops has no rule."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import register_flop_formula

from pytest_flops import spec
from tests.engines.sizes import matmul


@pytest.fixture(scope="module")
def new_builtin():
    """An operator that a later PyTorch might add."""
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        name = library.define("_of_a_later_version(Tensor[] operands) -> Tensor")
        library.impl(name, lambda operands: operands[0].clone(), "CompositeExplicitAutograd")
        yield lambda *operands: torch.ops.aten._of_a_later_version(operands)


@pytest.mark.filterwarnings("ignore::pytest_flops.UncountedWarning")
@pytest.mark.parametrize(
    ("shapes", "dtype", "hidden"),
    [
        ([(2, 2), (2, 2)], torch.float32, [True]),
        ([(2, 2), (2, 2)], torch.int8, [True]),
        ([(2, 2), (2,)], torch.float32, [True]),
        ([(2, 2), ()], torch.float32, [False]),
        ([(2, 2)], torch.float32, [False]),
        ([(2, 2), (2,)], torch.int64, []),
    ],
)
def test_a_builtin_is_hidden_work_if_it_may_be_a_product(count, new_builtin, shapes, dtype, hidden):
    report = count(new_builtin, *(torch.ones(shape, dtype=dtype) for shape in shapes))
    assert [item.hidden for item in report.uncounted] == hidden


@torch.library.custom_op("with_formula::times", mutates_args=())
def times(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left @ right


@times.register_fake
def _(left, right):
    return left.new_empty(left.shape[0], right.shape[1])


@register_flop_formula(torch.ops.with_formula.times)
def _(left, right, out_shape):
    return 2 * out_shape.numel() * left[1]


times.register_autograd(
    lambda ctx, gradient: (None, times(ctx.saved_tensors[0].t(), gradient)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


def test_a_librarys_own_formula_is_used(count):
    report = count(lambda x, w: times(x, w), spec(3, 4), nn.Parameter(torch.ones(4, 5)))
    assert (matmul(report), report.uncounted) == ((2 * 3 * 4 * 5,) * 2, [])

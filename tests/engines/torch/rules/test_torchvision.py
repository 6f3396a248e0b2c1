"""torchvision's operators, by their schemas. tests/engines/torch/test_zoo_vision.py runs them."""

import importlib.util

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("torchvision") is not None, reason="it defines these operators itself"
)
NAMES = "input", "weight", "offset", "mask"
OPERANDS = ", ".join(f"Tensor {name}" for name in NAMES)
SHAPES = (2, 3, 6, 6), (5, 3, 3, 3), (2, 18, 4, 4), (2, 9, 4, 4)
TAPS, SAMPLING = 2 * 2 * 16 * 5 * 27, 2 * 4 * 2 * 16 * 27


@pytest.fixture(scope="module")
def vision():
    kernels = {
        f"deform_conv2d({OPERANDS}) -> Tensor": lambda x, *rest: x.new_zeros(2, 5, 4, 4),
        f"_deform_conv2d_backward(Tensor grad, {OPERANDS}) -> Tensor[]": lambda grad, *operands: [
            torch.zeros_like(operand) for operand in operands
        ],
        "roi_align(Tensor input, int sampling_ratio) -> Tensor": lambda x, ratio: x.new_zeros(7),
        "nms(Tensor dets) -> Tensor": lambda boxes: boxes.new_zeros(1),
    }
    with torch.library._scoped_library("torchvision", "FRAGMENT") as library:
        for schema, kernel in kernels.items():
            name = library.define(schema)
            for key in "CPU", "Meta":
                library.impl(name, kernel, key)
        yield torch.ops.torchvision


class Deformed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *operands):
        ctx.save_for_backward(*operands)
        return torch.ops.torchvision.deform_conv2d(*operands)

    @staticmethod
    def backward(ctx, gradient):
        return tuple(torch.ops.torchvision._deform_conv2d_backward(gradient, *ctx.saved_tensors))


@pytest.mark.usefixtures("vision")
@pytest.mark.parametrize(
    ("needs", "products", "samplings"),
    [(NAMES, 2, 2), (["weight"], 1, 0), (["input"], 1, 1), (["offset", "mask"], 1, 1)],
)
def test_a_deformable_convolution_takes_the_gradients_needed(count, needs, products, samplings):
    operands = (
        nn.Parameter(torch.ones(shape), name in needs)
        for name, shape in zip(NAMES, SHAPES, strict=True)
    )
    report = count(Deformed.apply, *operands)
    assert (report.forward, report.matmul.backward) == (TAPS + SAMPLING, products * TAPS)
    assert report.backward == products * TAPS + samplings * SAMPLING


@pytest.mark.parametrize(("ratio", "points"), [(3, 9), (-1, 4)])
def test_roi_align_samples_bilinearly(count, vision, ratio, points):
    assert count(lambda x: vision.roi_align(x, ratio), torch.ones(4)).forward == 7 * points * 2 * 4


def test_non_maximum_suppression(count, vision):
    assert count(lambda boxes: vision.nms(boxes), torch.ones(5, 4)).forward == 12 * 10

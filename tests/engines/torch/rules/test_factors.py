"""A product has the dtype of its factors, whatever scales and biases come with them."""

import pytest
import torch

import pytest_flops
from pytest_flops import Cost

M, K, N = 32, 128, 16
FLOAT8 = torch.float8_e4m3fn
counter = pytest_flops.count.using(backward=False)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("scales", [[(1,), (1,)], [(M, 1), (1, N)]])
def test_the_scales_and_the_bias_of_a_float8_product(scales):
    def product(a, b, left, right, bias):
        return torch._scaled_mm(a, b.t(), left, right, bias, out_dtype=torch.bfloat16)

    factors = meta(M, K, dtype=FLOAT8), meta(N, K, dtype=FLOAT8)
    bias = meta(N, dtype=torch.bfloat16)
    report = counter(product, *factors, *(meta(*shape) for shape in scales), bias)
    assert report.matmul_by_dtype == {"float8_e4m3fn": 2 * M * K * N}


def test_packed_weights_are_multiplied_in_the_dtype_of_the_input():
    operands = meta(M, K, dtype=torch.bfloat16), meta(N, K, dtype=torch.int8), meta(N)
    report = counter(lambda *operands: torch._weight_int8pack_mm(*operands), *operands)
    assert report.matmul_by_dtype == {"bfloat16": 2 * M * K * N}


def scaled_product(a, a_scales, b, b_scales):
    raise NotImplementedError


@pytest.mark.parametrize(("dtype", "name"), [(FLOAT8, "float8_e4m3fn"), (torch.int8, "int8")])
def test_the_block_scales_of_a_declared_product(dtype, name):
    costs = {scaled_product: lambda *operands: Cost(matmul=7, outputs=())}
    operands = meta(M, K, dtype=dtype), meta(M, 4), meta(N, K, dtype=dtype), meta(N, 4)
    report = counter.using(costs=costs)(lambda *operands: scaled_product(*operands), *operands)
    assert report.matmul_by_dtype == {name: 7}

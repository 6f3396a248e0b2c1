"""Products of nested, sparse and packed operands. Accelerators' kernels are counted from shapes."""

import pytest
import torch
from torch import distributions, nn

import pytest_flops
from pytest_flops import spec
from tests.engines.sizes import matmul

M, K, N = 32, 128, 16
nested_warning = pytest.mark.filterwarnings("ignore:The PyTorch API of nested")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def nested(*shapes, **options):
    return torch.nested.nested_tensor([torch.ones(shape) for shape in shapes], **options)


@nested_warning
@pytest.mark.parametrize("multiply", [torch.bmm, torch.matmul])
@pytest.mark.parametrize("both", [False, True])
def test_each_nested_matrix_has_its_own_lengths(count, multiply, both):
    left = nested((2, 3), (4, 5), requires_grad=True)
    right = nested((3, 6), (5, 7), requires_grad=both)
    report = count(lambda a, b: multiply(a, b).to_padded_tensor(0), left, right)
    forward = 2 * (2 * 3 * 6 + 4 * 5 * 7)
    assert (matmul(report), report.uncounted) == ((forward, (1 + both) * forward), [])


@nested_warning
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_linear_layer_pays_for_real_tokens(count, layout):
    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x).values()

    report = count(Layer(6, 4), nested((3, 6), (5, 6), layout=layout))
    assert (matmul(report), report.uncounted) == ((2 * 8 * 6 * 4,) * 2, [])


@pytest.mark.parametrize(("dtype", "packing"), [(torch.float16, 16), (torch.int8, 32)])
def test_two_of_four_sparse_products_count_stored_values(dtype, packing):
    stored, dense = meta(M, K // 2, dtype=dtype), meta(K, N, dtype=dtype)
    places = meta(M, K // packing, dtype=torch.int16 if packing == 16 else torch.int32)
    bias = meta(M, dtype=dtype)
    calls = [
        (0, torch._sparse_semi_structured_mm, stored, places, dense),
        (M * N, torch._sparse_semi_structured_addmm, bias, stored, places, dense),
        (0, torch._sparse_semi_structured_linear, dense.t(), stored, places),
    ]
    for added, *call in calls:
        report = pytest_flops.count(*call)
        assert (report.matmul.forward, report.uncounted) == (2 * M * (K // 2) * N, [])
        assert report.forward - report.matmul.forward == added


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this PyTorch has no FP4")
def test_an_element_of_fp4_holds_two_values():
    def product(a, b, scales):
        return torch._scaled_mm(a, b.t(), scales, scales, out_dtype=torch.bfloat16)

    packed = meta(128, 32, dtype=torch.float4_e2m1fn_x2)
    report = pytest_flops.count(product, packed, packed, meta(512, dtype=torch.float8_e4m3fn))
    assert report.matmul.forward == 2 * 128 * 64 * 128


def test_int8_weights(count):
    operands = spec(M, K), spec(N, K, dtype="int8"), spec(N)
    assert count(torch._weight_int8pack_mm, *operands).matmul.forward == 2 * M * K * N


def test_a_sampler_multiplies_its_noise(count):
    def sample(mean, scale):
        normal = distributions.MultivariateNormal(mean, scale_tril=scale, validate_args=False)
        return normal.rsample((7,))

    assert count(sample, spec(5), spec(5, 5)).matmul.forward == 2 * 7 * 5 * 5


def test_int4_weights():
    def product(x, weight, scales):
        return torch._weight_int4pack_mm(x, weight, 32, scales)

    packed, scales = meta(N // 8, K // 128, 32, 4, dtype=torch.int32), meta(K // 32, N, 2)
    assert pytest_flops.count(product, meta(M, K), packed, scales).matmul.forward == 2 * M * K * N


@pytest.mark.parametrize(
    ("cell", "gates", "forward", "backward"), [("lstm", 4, 13, 26), ("gru", 3, 11, 22)]
)
@pytest.mark.parametrize("biases", [0, 2])
def test_an_accelerators_fused_cell(cell, gates, forward, backward, biases):
    def step(*operands):
        return getattr(torch.ops.aten, f"_thnn_fused_{cell}_cell")(*operands)[0]

    shapes = [(M, gates * N), (M, gates * N), (M, N), *[(gates * N,)] * biases]
    report = pytest_flops.count(step, *(meta(*shape).requires_grad_() for shape in shapes))
    added = gates * biases
    assert (report.forward, report.uncounted) == (M * N * (forward + added), [])
    assert report.backward == M * N * (backward + added)

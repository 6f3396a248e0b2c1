"""A selective checkpoint is charged for redoing only what its policy did not save."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import pytest_flops
from pytest_flops import spec
from tests.engines.torch.reference import Call

aten = torch.ops.aten
HEADS, LENGTH, WIDTH = 2, 128, 16
X = spec(1, HEADS, LENGTH, WIDTH)
PRODUCT, ATTENTION = 2 * HEADS * LENGTH * WIDTH**2, 4 * HEADS * LENGTH**2 * WIDTH
TENSOR, STATISTICS = 4 * HEADS * LENGTH * WIDTH, 4 * HEADS * LENGTH
ON_CPU = aten._scaled_dot_product_flash_attention_for_cpu.default
ON_GPU = [
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
]


def model(saved, dropout=0.0):
    def body(m, x):
        q = m.qkv(x)
        return m.out(F.scaled_dot_product_attention(q, q, q, dropout_p=dropout)).sin()

    def forward(m, x):
        contexts = functools.partial(create_selective_checkpoint_contexts, saved)
        return checkpoint(body, m, x, use_reentrant=False, context_fn=contexts)

    qkv, out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
    return Call(forward, qkv=qkv, out=out)


@pytest.mark.parametrize(
    ("saved", "recompute", "held"),
    [
        ([], 2 * PRODUCT + ATTENTION, TENSOR),
        ([aten.mm.default], ATTENTION, 3 * TENSOR),
        ([ON_CPU], 2 * PRODUCT, 2 * TENSOR + STATISTICS),
        ([aten.mm.default, ON_CPU], 0, 4 * TENSOR + STATISTICS),
    ],
)
def test_what_is_saved_is_held_and_not_redone(count, saved, recompute, held):
    report = count(model(saved), X)
    assert (report.matmul.recompute, report.activation_bytes) == (recompute, held)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("options", [{}, {"device": "cuda"}], ids=["cpu", "cuda"])
def test_a_policy_that_names_a_gpus_attention_kernels(options, dropout):
    report = pytest_flops.count.using(**options)(model([aten.mm.default, *ON_GPU], dropout), X)
    assert (report.matmul.recompute, report.activation_bytes) == (0, 4 * TENSOR + STATISTICS)

"""Kernels that neither the CPU nor the meta device has. Their rules are called directly."""

import pytest
import torch

from pytest_flops.engines.torch.rules.operators import NoKnowledge, operator_of

aten = torch.ops.aten
X, ROW, N = torch.ones(6, 8), torch.ones(8), 48


def cost(packet, *args, result=X):
    operator = operator_of(packet.default)
    return operator.rule(operator.call(args, {}, result, NoKnowledge()))


def test_the_halves_of_a_synchronised_batch_norm_add_up_to_one():
    forward = [
        cost(aten.batch_norm_stats, X, 1e-5),
        cost(aten.batch_norm_elemt, X, ROW, ROW, ROW, ROW, 1e-5),
    ]
    backward = [
        cost(aten.batch_norm_backward_reduce, X, X, ROW, ROW, ROW, True, True, True),
        cost(aten.batch_norm_backward_elemt, X, X, ROW, ROW, ROW, ROW, ROW, ROW),
    ]
    assert [sum(half.other for half in halves) for halves in (forward, backward)] == [7 * N, 12 * N]


@pytest.mark.skipif(not hasattr(aten, "_fused_rms_norm_backward"), reason="this PyTorch lacks it")
@pytest.mark.parametrize(
    ("needs", "each"), [([True, True], 8), ([True, False], 6), ([False, True], 2)]
)
def test_fused_rms_norm(needs, each):
    assert cost(aten._fused_rms_norm, X, [8], ROW, None).other == 4 * N
    assert cost(aten._fused_rms_norm_backward, X, X, [8], ROW, ROW, needs).other == each * N


def test_cusparselt_counts_stored_values():
    work = cost(aten._cslt_sparse_mm, ROW, torch.ones(32, 8), ROW)
    assert (work.matmul, work.other) == (2 * N * 16, N)

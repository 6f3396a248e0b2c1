"""Random products, convolutions and attention. On arrays of ones, a result's sum is its
number of multiply-adds, which makes a reference that knows no formula."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from pytest_flops import count
from tests.engines.sizes import matmul
from tests.engines.strategies import attentions, convolutions, products
from tests.engines.torch.reference import executed_matmul

needs = st.tuples(st.booleans(), st.booleans())
modes = st.sampled_from(["auto", "always"])


def weights(shapes, flags):
    return [torch.nn.Parameter(torch.ones(s), flag) for s, flag in zip(shapes, flags, strict=True)]


@given(products(), needs, modes)
def test_products(shapes, flags, execute):
    operands = weights(shapes, flags)
    flops = 2 * int(torch.matmul(*operands).detach().sum())
    report = count.using(execute=execute)(torch.matmul, *operands)
    assert matmul(report) == (flops, flops * sum(flags))


@given(convolutions(), needs, modes)
def test_convolutions(case, flags, execute):
    source, weight = weights([case.source, case.weight], flags)
    function = getattr(F, f"conv{'_transpose' * case.transposed}{case.rank}d")
    options = {"stride": case.stride, "dilation": case.dilation, "groups": case.groups}
    # Taps on padding count, so the reference pads with ones; a transposed one crops nothing.
    padded = source if case.transposed else F.pad(source, [case.padding] * 2 * case.rank, value=1)
    flops = 2 * int(function(padded, weight, **options).detach().sum())
    report = count.using(execute=execute)(function, source, weight, padding=case.padding, **options)
    assert matmul(report) == (flops, flops * sum(flags))


@given(attentions(), st.tuples(st.booleans(), st.booleans(), st.just(True)), st.booleans(), modes)
def test_attention(case, flags, is_causal, execute):
    operands = weights(case.shapes, flags)
    attend, options = F.scaled_dot_product_attention, {"is_causal": is_causal, "enable_gqa": True}
    report = count.using(execute=execute)(attend, *operands, **options)
    assert matmul(report) == executed_matmul(attend, *operands, **options)

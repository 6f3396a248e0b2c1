"""The estimate of time on PyTorch models, and the regressions that only it can see."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from pytest_flops import FlopsError, count, fake_mesh, spec
from pytest_flops.model.operation import Kernel
from tests.gate.verdicts import compared

on_h100 = count.using(device="h100")
HALF = {"device": "meta", "dtype": torch.bfloat16}


def half(*shape):
    return spec(*shape, dtype="bfloat16")


class Named(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        for child in self.children():
            x = child(x)
        return x


def vocabulary(is_good):
    size = 50304 if is_good else 50257
    model = Named(body=nn.Linear(768, 768, **HALF), head=nn.Linear(768, size, bias=False, **HALF))
    return on_h100(model, half(8, 1024, 768))


def channels_last(is_good):
    layout = torch.channels_last if is_good else torch.contiguous_format
    stages = [(nn.Conv2d(64, 64, 3, padding=1, bias=False, **HALF), nn.ReLU()) for _ in range(3)]
    model = Named(stages=nn.Sequential(*sum(stages, ()))).to(memory_format=layout)
    return on_h100(model, torch.empty(128, 64, 56, 56, **HALF).to(memory_format=layout))


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.qkv, self.attend = nn.Linear(1024, 3072, **HALF), attend

    def forward(self, x):
        return self.attend(*self.qkv(x).unflatten(2, (3, 16, 64)).permute(2, 0, 3, 1, 4))


def heads(is_good):
    def looped(*operands):
        each = zip(*(operand.split(1, dim=1) for operand in operands), strict=True)
        return torch.cat([functional.scaled_dot_product_attention(*head) for head in each], dim=1)

    attend = functional.scaled_dot_product_attention if is_good else looped
    return on_h100(Named(attention=Attention(attend)), half(4, 512, 1024))


def window(is_good):
    def is_seen(batch, head, query, key):
        return (key <= query) & (query - key < (256 if is_good else 4096))

    mask = create_block_mask(is_seen, None, None, 4096, 4096, device="cpu")
    attention = Attention(lambda *operands: flex_attention(*operands, block_mask=mask))
    return on_h100(Named(attention=attention), half(8, 4096, 1024))


class Reduced(nn.Module):
    def __init__(self, is_overlapped):
        super().__init__()
        self.is_overlapped, self.other = is_overlapped, nn.Linear(8192, 8192, **HALF)

    def forward(self, x):
        summed = x.clone()
        work = dist.all_reduce(summed, async_op=self.is_overlapped)
        other = self.other(x)
        if self.is_overlapped:
            work.wait()
        return summed + other


def overlap(is_good):
    with fake_mesh(8):
        return on_h100.using(backward=False)(Named(mixer=Reduced(is_good)), half(8192, 8192))


def cuda_graphs(is_good):
    model = Named(layers=nn.Sequential(*(nn.Linear(256, 256, **HALF) for _ in range(16))))
    compiled = torch.compile(model, mode="reduce-overhead" if is_good else None)
    return on_h100.using(backward=False)(compiled, half(1, 256))


@pytest.mark.parametrize(
    ("counted", "cause"),
    [
        (vocabulary, "products in head have a size that is no longer aligned (50257)"),
        (channels_last, "convolutions in stages.{0,2,4} now run outside the channels-last layout"),
        (heads, "the work of attention is split into more and smaller kernels"),
        (window, "attention in attention skips fewer query-key pairs: a sliding window"),
        (cuda_graphs, "look for lost CUDA graphs"),
        (overlap, "the all_reduce in mixer no longer overlaps with computation"),
    ],
)
def test_a_regression_fails_on_seconds_and_its_reverse_passes(counted, cause):
    good, bad = counted(True), counted(False)
    assert bad.matmul.total == pytest.approx(good.matmul.total, rel=0.001)
    verdict = compared(good._tree, bad._tree)
    assert verdict.fails
    assert "seconds grew" in verdict.text
    assert cause in verdict.text
    assert not compared(bad._tree, good._tree).fails


def test_each_module_is_bound_by_what_it_does():
    model = Named(linear=nn.Linear(8192, 8192, **HALF), norm=nn.LayerNorm(8192, **HALF))
    large, tiny = on_h100(model, half(16384, 8192)), on_h100(model.norm, half(1, 8192))
    parts = [node.seconds_by_bound for node in (large["linear"], large["norm"], tiny)]
    assert [max(each, key=each.get) for each in parts] == ["arithmetic", "traffic", "launches"]
    assert large.seconds == pytest.approx(large["linear"].seconds + large["norm"].seconds, rel=0.1)


def test_a_kernel_that_nobody_measured_is_reported():
    sorting = on_h100.using(backward=False, framework="torch")(
        lambda x: x.sort(), half(4096, 65536)
    )
    assert sorting.unmeasured_share > 0.9
    assert (
        on_h100(nn.Linear(8192, 8192, bias=False, **HALF), half(8192, 8192)).unmeasured_share < 0.1
    )


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda x: x.flatten(1), None),
        (lambda x: x.half(), Kernel.POINTWISE),
        (lambda x: functional.leaky_relu(x), Kernel.POINTWISE),
        (lambda x: torch.cat([x, x]), Kernel.COPY),
        (lambda x: x.sum(1), Kernel.REDUCTION),
        (lambda x: x.max(1), Kernel.REDUCTION),
        (lambda x: x.softmax(-1), Kernel.NORM),
        (lambda x: functional.max_pool2d(x, 2), Kernel.POOLING),
        (lambda x: torch.bmm(x[0], x[1]), Kernel.PRODUCT),
        (lambda x: functional.conv2d(x, x), Kernel.CONVOLUTION),
        (lambda x: x.cumsum(1), Kernel.OTHER),
    ],
)
def test_an_operator_has_the_class_of_its_kernel(function, kernel):
    report = on_h100.using(backward=False, framework="torch")(function, spec(2, 8, 8, 8))
    kernels = [operation.kernel for operation, _ in report._tree.root.records if operation.launches]
    assert kernels == [kernel] * (kernel is not None)
    assert report.launches == len(kernels)


def test_the_largest_batch_fits_and_the_next_does_not():
    model = Named(
        up=nn.Linear(1024, 4096, **HALF), act=nn.GELU(), down=nn.Linear(4096, 1024, **HALF)
    )

    def at(batch):
        return on_h100.using(dims={"batch": batch})(model, half("batch", 2048, 1024))

    batch = at(8).largest("batch")
    assert (at(batch).fits, at(batch + 1).fits) == (True, False)
    assert 70 << 30 < at(batch).peak_bytes < 79 << 30


def test_largest_says_what_it_lacks():
    model = nn.Linear(8, 8)
    with pytest.raises(FlopsError, match="needs a device"):
        count.using(dims={"batch": 2})(model, spec("batch", 8)).largest("batch")
    with pytest.raises(FlopsError, match="no named dims"):
        on_h100(model, spec(2, 8)).largest("batch")
    with pytest.raises(FlopsError, match="batch"):
        on_h100.using(dims={"batch": 2})(model, spec("batch", 8)).largest("bacth")

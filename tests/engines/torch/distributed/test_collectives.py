"""Collectives that a model calls itself, on four fake ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional

import pytest_flops
from pytest_flops import spec
from pytest_flops.engines.torch.distributed.collectives import _WITHOUT_DATA
from pytest_flops.engines.torch.distributed.exchanges import SIGNATURES

pytestmark = [
    pytest.mark.usefixtures("mesh"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),  # newer versions rename some of them
]
N = 4 * 8 * 16  # bytes of the operand


def four(y):
    return [torch.empty_like(y) for _ in range(4)]


def world():
    return dist.group.WORLD


CALLS = [
    (dist.all_reduce, "all_reduce", 2 * N),
    (lambda y: dist.all_reduce(y, async_op=True).wait(), "all_reduce", 2 * N),
    (lambda y: dist.all_gather(four(y), y), "all_gather", 4 * N),
    (lambda y: dist.all_gather_into_tensor(y.new_empty(32, 16), y), "all_gather", 4 * N),
    (lambda y: dist.gather(y, four(y), dst=0), "all_gather", 4 * N),
    (lambda y: dist.reduce_scatter_tensor(y.new_empty(2, 16), y), "reduce_scatter", N),
    (lambda y: dist.reduce_scatter(torch.empty_like(y), [y] * 4), "reduce_scatter", 4 * N),
    (lambda y: dist.all_to_all_single(torch.empty_like(y), y), "all_to_all", N),
    (lambda y: dist.all_to_all(four(y), [y] * 4), "all_to_all", 4 * N),
    (lambda y: dist.broadcast(y, 1), "broadcast", N),
    (lambda y: dist.scatter(torch.empty_like(y), [y] * 4, src=0), "broadcast", 4 * N),
    (lambda y: dist.send(y, 1), "permute", N),
    (lambda y: dist.recv(y, 1), "permute", N),
    (lambda y: functional.all_reduce(y, "sum", world()) + 1, "all_reduce", 2 * N),
    (lambda y: functional.all_gather_tensor(y, 0, world()) + 1, "all_gather", 4 * N),
    (lambda y: functional.reduce_scatter_tensor(y, "sum", 0, world()) + 1, "reduce_scatter", N),
    (lambda y: functional.all_to_all_single(y, None, None, world()) + 1, "all_to_all", N),
]


@pytest.mark.parametrize(("call", "kind", "nbytes"), CALLS)
def test_each_collective(count, call, kind, nbytes):
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x).detach()
            call(y)
            dist.barrier()
            return y

    report = count.using(backward=False)(Model(4, 16), spec(8, 4))
    assert (report.collectives, report.collective_bytes) == ({kind: 1}, nbytes)
    assert not report.uncounted


def test_every_operator_is_known():
    names = torch._C._dispatch_get_all_op_names()
    assert {name for name in names if name.startswith("c10d::")} <= {*SIGNATURES, *_WITHOUT_DATA}


def test_a_write_is_undone(count):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(8))

        def forward(self, x):
            dist.all_gather_into_tensor(self.seen, x)
            return x * self.seen.sum().item()

    model = Model()
    assert count(model, torch.ones(2)).host_syncs == 1
    assert not model.seen.any()


def test_a_skipped_result_is_never_read_as_a_value():
    class Model(nn.Linear):
        def forward(self, x):
            gathered = torch.zeros(4)
            dist.all_gather_into_tensor(gathered, self.bias.detach())
            return super().forward(x) if gathered.all() else x

    assert pytest_flops.count(Model(4, 1), spec(8, 4)).matmul.forward == 2 * 8 * 4


def test_a_loss_is_no_part_of_the_model(count):
    def loss(output):
        dist.all_reduce(output.detach().sum())
        return output.sum()

    assert count.using(loss=loss)(nn.Linear(4, 4), spec(8, 4)).collective_bytes == 0

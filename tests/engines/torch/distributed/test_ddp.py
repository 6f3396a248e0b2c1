"""DistributedDataParallel on fake ranks."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP

import pytest_flops
from pytest_flops import spec
from tests.engines.torch.distributed.models import PRODUCT, ROWS, WIDTH, P, mlp

X = spec(ROWS, WIDTH)
pytestmark = pytest.mark.usefixtures("mesh")


@pytest.mark.parametrize("options", [{}, {"static_graph": True}])
def test_the_gradients_are_all_reduced(count, options):
    model = DDP(mlp(), **options)
    reducer, report = model.reducer, count(model, X)
    assert (report.collective_bytes, report.collectives) == (2 * P, {"all_reduce": 1})
    assert (report.weight_bytes, report.matmul.total) == (P, 5 * PRODUCT)
    assert model.reducer is reducer
    assert all(weight.grad is None for weight in model.parameters())


def test_looking_for_unused_weights_takes_one_more_call(count):
    report = count(DDP(mlp(), find_unused_parameters=True), X)
    assert report.collectives == {"all_reduce": 2}
    assert report.collective_bytes == 2 * (P + 2 * 4)  # an int32 for each weight


@pytest.mark.parametrize("abstract", [lambda: torch.device("meta"), FakeTensorMode])
def test_abstract_weights(abstract):
    with abstract():
        model = mlp()
    report = pytest_flops.count(DDP(model, init_sync=False), X)
    assert (report.collective_bytes, report.matmul.total) == (2 * P, 5 * PRODUCT)


def test_the_buckets_are_in_the_peak(count):
    plain = count(mlp(), X).peak_bytes
    assert count(DDP(mlp()), X).peak_bytes == plain + P
    assert plain < count(DDP(mlp(), gradient_as_bucket_view=True), X).peak_bytes < plain + P


def test_small_buckets_make_more_calls(count):
    report = count(DDP(mlp(), bucket_cap_mb=P / 2 / 2**20), X)
    assert (report.collective_bytes, report.collectives) == (2 * P, {"all_reduce": 2})


def test_what_is_not_reduced(count):
    model = DDP(mlp())
    with model.no_sync():
        assert count(model, X).collective_bytes == 0
    assert count.using(backward=False)(model, X).collective_bytes == 0
    partly_frozen = mlp()
    partly_frozen[0].requires_grad_(False)
    assert count(DDP(partly_frozen), X).collective_bytes == P


def test_buffers_are_broadcast(count):
    report = count(DDP(nn.BatchNorm1d(WIDTH)), X)
    assert report.collectives == {"broadcast": 2, "all_reduce": 1}  # one for each dtype
    assert report.collective_bytes == (2 * 4 * WIDTH + 8) + 2 * (2 * 4 * WIDTH)


def test_communication_hooks():
    compressed, other = DDP(mlp()), DDP(mlp())
    compressed.register_comm_hook(None, default_hooks.fp16_compress_hook)
    other.register_comm_hook(None, default_hooks.allreduce_hook)
    assert pytest_flops.count(compressed, X).collective_bytes == P
    assert "communication hook" in str(pytest_flops.count(other, X))


def test_watching_a_step():
    model = DDP(mlp())
    with pytest_flops.count.watch(model) as watched:
        model(torch.ones(ROWS, WIDTH)).sum().backward()
    report = watched.report
    assert (report.collective_bytes, report.matmul.total) == (2 * P, 5 * PRODUCT)


def test_sync_batch_norm_exchanges_its_statistics(count, mesh):
    plain = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH))
    expected = count(plain, X).total
    report = count(DDP(nn.SyncBatchNorm.convert_sync_batchnorm(plain)), X)
    gathered = 4 * mesh.size() * (2 * WIDTH + 1)
    assert (report["0"].collectives, report["0"].collective_bytes) == ({"all_gather": 1}, gathered)
    assert report["1"].collectives == {"all_gather": 1, "all_reduce": 1}
    assert (report["1"].collective_bytes, report.total) == (gathered + 2 * 4 * 2 * WIDTH, expected)

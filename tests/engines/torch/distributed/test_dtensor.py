"""Tensor, sequence and expert parallelism on fake ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

import pytest_flops
from pytest_flops import spec
from tests.engines.torch.distributed.models import (
    BATCH,
    HIDDEN,
    PRODUCT,
    ROWS,
    WIDTH,
    Experts,
    P,
    mlp,
    sequence_parallel,
    tensor_parallel,
)

X = spec(ROWS, WIDTH)


def test_tensor_parallelism(count, mesh):
    model = tensor_parallel(mlp(), mesh)
    cold, warm = (count.using(input_grads=True)(model, X) for _ in range(2))
    assert cold.matmul.total == cold.per_device.matmul.total == 6 * PRODUCT // 4
    assert (cold.params, cold.weight_bytes) == (P // 4, P // 4)
    assert (cold.collectives, cold.collective_bytes) == ({"all_reduce": 2}, 2 * 2 * BATCH)
    assert cold["0"].collectives == cold["2"].collectives == {"all_reduce": 1}
    assert cold.activation_bytes == BATCH + 4 * ROWS * HIDDEN // 4
    assert (cold.total, cold.moved_bytes) == (warm.total, warm.moved_bytes)
    assert cold.peak_bytes == warm.peak_bytes
    assert not cold.uncounted
    assert all(weight.grad is None for weight in model.parameters())


def test_tensor_parallelism_on_the_meta_device(mesh):
    with torch.device("meta"):
        model = mlp()
    report = pytest_flops.count(tensor_parallel(model, mesh), X)
    assert (report.matmul.total, report.collective_bytes) == (5 * PRODUCT // 4, 2 * BATCH)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_sequence_parallelism(count, mesh, norm):
    part = spec(ROWS // 4, WIDTH)
    report = count(sequence_parallel(mesh, norm), part)
    assert report.matmul.total == 6 * PRODUCT // 4
    assert report["0"].forward == count(norm(WIDTH), part).forward
    assert report["1"].collectives == {"all_gather": 1, "reduce_scatter": 1}
    assert report["1"].collective_bytes == report["3"].collective_bytes == 2 * BATCH


@pytest.mark.parametrize(
    "layer",
    [lambda x: F.scaled_dot_product_attention(x + 1, x + 2, x + 3), lambda x: F.dropout(x, 0.5)],
    ids=["attention", "dropout"],
)
@pytest.mark.filterwarnings("ignore:DTensor random operators")
def test_a_fused_call_is_charged_for_its_shard(count, mesh, layer):
    def sharded(x):
        return layer(DTensor.from_local(x, mesh, [Shard(1)])).to_local()

    count, x = count.using(input_grads=True), spec(2, 3, 16, 8)
    report, local = count(sharded, x), count(layer, x)
    assert (report.total, report.activation_bytes) == (local.total, local.activation_bytes)
    assert report.collective_bytes == 0


def test_moving_a_sharding_is_an_all_to_all(count, mesh):
    def move(x):
        return DTensor.from_local(x, mesh, [Shard(0)]).redistribute(placements=[Shard(1)])

    report = count(move, torch.ones(ROWS, WIDTH))
    assert (report.collectives, report.collective_bytes) == ({"all_to_all": 1}, BATCH)


def test_a_sharded_input_and_output(count, mesh):
    style = ColwiseParallel(input_layouts=Shard(0), use_local_output=False)
    model = parallelize_module(nn.Linear(WIDTH, HIDDEN, bias=False), mesh, style)
    report = count(model, DTensor.from_local(torch.ones(ROWS // 4, WIDTH), mesh, [Shard(0)]))
    assert (report.matmul.total, report.collective_bytes) == (2 * PRODUCT // 4, BATCH)


def test_a_sharded_vocabulary(count, mesh):
    from torch.distributed.tensor.parallel import RowwiseParallel

    model = nn.Sequential(nn.Embedding(HIDDEN, WIDTH), nn.Linear(WIDTH, HIDDEN, bias=False))
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate()),
        "1": ColwiseParallel(use_local_output=False),
    }

    def loss(model, tokens):
        return F.cross_entropy(model(tokens), tokens)

    with loss_parallel():
        report = count(loss, parallelize_module(model, mesh, plan), spec(ROWS, dtype="int64"))
    assert report.matmul.total == 3 * PRODUCT // 4
    assert report["0"].collective_bytes == report["1"].collective_bytes == 2 * BATCH


@pytest.mark.parametrize("execute", ["auto", "sample"])
def test_experts_get_as_many_tokens_as_the_rank_sends(mesh, execute):
    with torch.device("meta" if execute == "sample" else "cpu"):
        model = Experts(mesh.get_group())
    report = pytest_flops.count.using(execute=execute)(model, torch.randn(ROWS, WIDTH))
    assert report["expert"].matmul.total == 6 * PRODUCT
    assert report.collectives == {"all_to_all": 5}
    assert report.collective_bytes == 4 * BATCH + 8 * 4

"""Whole training steps on fake ranks, and where their collectives fall in the trace."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel as DDP

import pytest_flops
from pytest_flops import FlopsError, spec
from pytest_flops.engines.torch import run
from pytest_flops.model.trace import OpCall

WIDTH, LAYERS = 32, 4
N = LAYERS * WIDTH**2
P, X = 4 * N, spec(1, WIDTH)
step = pytest_flops.count.using(step=True)


def mlp(device="cpu"):
    layers = (nn.Linear(WIDTH, WIDTH, bias=False, device=device) for _ in range(LAYERS))
    return nn.Sequential(*layers)


def train(model, optimizer, x):
    model(x).sum().backward()
    optimizer.step()


@pytest.fixture
def calls(monkeypatch):
    """The products, collectives and waits of the last count, in order."""
    found, measure = [], run.measure

    def keep(trace, *args):
        calls = (event for event in trace.events if isinstance(event, OpCall))
        found[:] = (
            call
            for call in calls
            if call.operation.collective or call.operation.name in ("mm", "linear", "wait")
        )
        return measure(trace, *args)

    monkeypatch.setattr(run, "measure", keep)
    return found


def spelt(calls):
    """A product is `*`, a wait `.`, and a collective `B` if it blocks and otherwise `a`."""
    return "".join(
        "*"
        if call.operation.work.matmul
        else "Ba"[call.lane > 0]
        if call.operation.collective
        else "."
        for call in calls
    )


@pytest.mark.usefixtures("mesh")
def test_ddp_with_bucket_views_steps_its_optimizer(count):
    model = DDP(mlp(), gradient_as_bucket_view=True)
    report = count.using(step=True)(train, model, torch.optim.Adam(model.parameters()), X)
    kinds = report.peak.by_kind
    assert (kinds["gradients"], kinds["optimizer_state"]) == (P, 2 * P + 4 * LAYERS)


@pytest.mark.usefixtures("mesh")
@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("is_argument", [False, True])
def test_zero_keeps_one_ranks_share_of_the_state(count, views, is_argument):
    model = DDP(mlp())
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, None, views)
    counter = count.using(step=True)
    if is_argument:
        report = counter(train, model, zero, X)
    else:
        report = counter(lambda model, x: train(model, zero, x), model, X)
    assert report.peak.by_kind["optimizer_state"] == 2 * P // 4 + 4
    assert report["optimizer"].collectives == {"broadcast": 4}
    assert not zero.optim.state


@pytest.mark.usefixtures("mesh")
@pytest.mark.parametrize(("unused", "end"), [(False, "."), (True, "a.")])
def test_ddp_sends_each_bucket_when_it_is_full(calls, unused, end):
    model = DDP(mlp(), bucket_cap_mb=P / 2 / 2**20, find_unused_parameters=unused)
    pytest_flops.count(model, X)
    assert spelt(calls) == "****" + "****a" + "***a" + end


@pytest.mark.usefixtures("mesh")
def test_a_wait_falls_where_the_program_has_it(calls):
    def overlapped(x, y):
        first, second = dist.all_reduce(x, async_op=True), dist.all_reduce(y, async_op=True)
        first.wait()
        x @ x
        second.wait()

    pytest_flops.count.using(backward=False)(overlapped, spec(4, 4), spec(8))
    assert spelt(calls) == "aa.*."
    assert [calls[2].writes, calls[4].writes] == [calls[0].writes, calls[1].writes]
    assert "dist.all_reduce(x, async_op=True)" in calls[0].operation.source
    pytest_flops.count.using(backward=False)(lambda x: (dist.all_reduce(x), x @ x), spec(4, 4))
    assert spelt(calls) in ("B*", "a.*")  # Older versions block by waiting at once.


def test_a_collective_knows_the_distance_between_its_ranks(calls):
    with pytest_flops.fake_mesh(dp=4, tp=8) as mesh:
        groups = [mesh.get_group(name) for name in ("dp", "tp")]
        counter = pytest_flops.count.using(backward=False)
        counter(lambda x: [dist.all_reduce(x, group=group) for group in groups], spec(4))
    collectives = filter(None, (call.operation.collective for call in calls))
    assert [(one.group_size, one.stride) for one in collectives] == [(4, 8), (8, 1)]


def test_fsdp_communicates_beside_its_products(mesh, calls):
    model = mlp("meta")
    for layer in model:
        fully_shard(layer, mesh=mesh)
    pytest_flops.count(fully_shard(model, mesh=mesh), X)
    assert "B" not in spelt(calls)
    # The backward pass gathers a layer's weights before the products of the layer after it.
    assert spelt(calls).replace(".", "") == "a*" * 4 + "aa**a" + "a**a" * 2 + "*a"


def test_fsdp_over_checkpoint_wrapper_on_the_meta_device(mesh):
    model = nn.Sequential(fully_shard(checkpoint_wrapper(mlp("meta")), mesh=mesh))
    report = pytest_flops.count(fully_shard(model, mesh=mesh), X)
    assert (report.matmul.forward, report.weight_bytes) == (2 * N, P // 4)
    assert report.recompute > 0


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_fsdps_offloading_moves_shards_gradients_and_state_to_the_host(mesh, device):
    def counted(**options):
        model = mlp(device)
        for module in (*model, model):
            fully_shard(module, mesh=mesh, **options)
        return step.using(device="h100")(train, model, torch.optim.Adam(model.parameters()), X)

    kept, offloaded = counted(), counted(offload_policy=CPUOffloadPolicy())
    assert kept.host_bytes == 0
    # A quarter each of the weights, their gradients and two moments, and Adam's temporaries.
    assert P <= offloaded.host_bytes <= P + P // 4
    assert offloaded.peak.by_kind["optimizer_state"] == 0
    assert offloaded.peak.by_kind["weights"] <= 2 * P // LAYERS  # Two layers are gathered at once.
    assert offloaded.host_syncs == 0
    assert (offloaded["optimizer"].launches, offloaded.total) == (0, kept.total)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_what_fsdp_keeps_between_chunks_of_a_loss_is_no_activation(mesh, dtype):
    trunk, head = nn.Linear(WIDTH, WIDTH, device="meta"), nn.Linear(WIDTH, 4096, device="meta")
    model = nn.ModuleList([trunk, head])
    for layer in model:
        fully_shard(layer, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))

    def chunked(model, x):
        hidden = model[0](x)
        cut = hidden.detach().requires_grad_()
        for index, part in enumerate(cut.chunk(3)):
            model[1].set_requires_gradient_sync(index > 0)
            model[1](part).sum().backward()
        hidden.backward(cut.grad)

    assert 0 < step(chunked, model, spec(3, WIDTH)).activation_bytes <= 4 * (4 * 3 * WIDTH)


@pytest.mark.usefixtures("mesh")
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_the_first_fsdp_is_executed_and_left_as_it_was():
    model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"))
    for _ in range(2):
        report = pytest_flops.count(model, X)
        assert (report.matmul.forward, report.params) == (2 * N, N // 4)
        assert report.collectives == {"all_gather": 1, "reduce_scatter": 1}
        model(torch.ones(X.shape)).sum().backward()


@pytest.mark.usefixtures("mesh")
def test_a_pipeline_schedule_is_refused():
    model = mlp()
    schedule = ScheduleGPipe(PipelineStage(model, 0, 4, torch.device("cpu")), 4)
    with pytest.raises(FlopsError, match="Pipeline schedules .* one stage's module"):
        step(lambda model, x: schedule.step(x), model, spec(8, WIDTH))


def test_a_function_may_start_its_own_ranks():
    def replicated(x):
        with pytest_flops.fake_mesh(2):
            DDP(nn.Linear(WIDTH, WIDTH, bias=False), init_sync=False)(x).sum().backward()

    assert step.using(framework="torch")(replicated, X).collective_bytes == 2 * P // LAYERS

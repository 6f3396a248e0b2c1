"""FSDP2 on fake ranks."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import pytest_flops
from pytest_flops import fake_mesh, spec
from tests.engines.torch.distributed.models import (
    BATCH,
    HIDDEN,
    PRODUCT,
    ROWS,
    WIDTH,
    P,
    fsdp,
    mlp,
    tensor_parallel,
)

X = spec(ROWS, WIDTH)


def figures(report):
    names = "total", "weight_bytes", "activation_bytes", "peak_bytes", "collective_bytes"
    return {name: getattr(report, name) for name in (*names, "moved_bytes")}


@pytest.mark.parametrize(("reshards", "gathers"), [(True, 2), (False, 1), (2, 2)])
def test_the_weights_are_gathered_and_the_gradients_scattered(count, mesh, reshards, gathers):
    report = count(fsdp(mlp(), mesh, reshard_after_forward=reshards), X)
    assert report.collective_bytes == (gathers + 1) * P
    assert report.collectives == {"all_gather": 2 * gathers, "reduce_scatter": 2}
    assert report["0"].collective_bytes == report["2"].collective_bytes == (gathers + 1) * P // 2
    assert (report.params, report.weight_bytes) == (P // 4, P // 4)
    assert report.matmul.total == report.per_device.matmul.total == 5 * PRODUCT
    assert report.activation_bytes == BATCH + 4 * ROWS * HIDDEN
    assert not report.uncounted


def test_the_peak_holds_the_weights_that_stay_gathered(count, mesh):
    def peak(reshards):
        layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(16)))
        return count(fsdp(layers, mesh, reshard_after_forward=reshards), X).peak.by_kind["weights"]

    layer = 4 * WIDTH * WIDTH
    assert peak(False) >= (16 // 4 + 15) * layer
    assert peak(True) <= (16 // 4 + 1) * layer


def test_every_kind_of_weight_gives_the_same_figures(mesh):
    expected = figures(pytest_flops.count.using(execute="always")(fsdp(mlp(), mesh), X))
    with torch.device("meta"):
        on_meta = mlp()
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = fsdp(mlp(), mesh)
    for model in (fsdp(mlp(), mesh), fsdp(on_meta, mesh), fake):
        assert figures(pytest_flops.count(model, X)) == expected


@pytest.mark.parametrize("has_run", [False, True])
def test_the_model_is_left_as_it_was(count, mesh, has_run):
    model, twin, x = mlp(), mlp(), torch.randn(ROWS, WIDTH)
    twin.load_state_dict(model.state_dict())
    expected = figures(count(fsdp(twin, mesh), X))
    fsdp(model, mesh)
    if has_run:
        model(x).sum().backward()
        model.zero_grad()
    weights = list(model.parameters())
    before = [weight.to_local().clone() for weight in weights]
    assert figures(count(model, X)) == figures(count(model, X)) == expected
    for weight, now, values in zip(weights, model.parameters(), before, strict=True):
        assert now is weight
        assert weight.grad is None
        assert torch.equal(weight.to_local(), values)
    model(x).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_many_weights_in_a_model_that_has_run(mesh):
    model = fsdp(nn.Sequential(*(nn.Linear(4, 4) for _ in range(100))), mesh)
    model(torch.ones(2, 4)).sum().backward()
    assert pytest_flops.count(model, spec(2, 4)).collective_bytes == 3 * 100 * 4 * 20
    model(torch.ones(2, 4)).sum().backward()


def test_uneven_shards_are_padded(count, mesh):
    model = fsdp(nn.Sequential(nn.Linear(WIDTH, 5, bias=False)), mesh)
    assert count(model, X).collective_bytes == 3 * 4 * 8 * WIDTH


def test_mixed_precision(count, mesh):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    report = count(fsdp(mlp(), mesh, mp_policy=policy), X)
    assert report.collective_bytes == 2 * P // 2 + P
    assert report.matmul_by_dtype == {"bfloat16": 5 * PRODUCT}


def test_checkpointing_gathers_nothing_more(count, mesh):
    model = nn.Sequential(*(fully_shard(checkpoint_wrapper(mlp()), mesh=mesh) for _ in range(2)))
    report = count(fully_shard(model, mesh=mesh), X)
    assert report.collective_bytes == 3 * 2 * P
    assert report.matmul.recompute >= 2 * PRODUCT


def test_replicas_of_shards(count):
    with fake_mesh(replicas=2, shards=4) as mesh:
        report = count(fsdp(mlp(), mesh), X)
    assert report.collective_bytes == 3 * P + 2 * P // 4
    assert report.collectives["all_reduce"] == 2


def test_with_tensor_parallelism(count):
    with fake_mesh(dp=4, tp=2) as mesh:
        report = count(fsdp(tensor_parallel(mlp(), mesh["tp"]), mesh["dp"]), X)
    assert report.matmul.total == 5 * PRODUCT // 2
    assert (report.params, report.weight_bytes) == (P // 4, P // 8)
    assert report.collective_bytes == 3 * P // 2 + 2 * BATCH
    assert report.activation_bytes == BATCH + 4 * ROWS * HIDDEN // 2


def test_one_rank_sends_nothing(count):
    with fake_mesh(1) as mesh:
        report = count(fsdp(mlp(), mesh), X)
    assert (report.collective_bytes, report.matmul.total) == (0, 5 * PRODUCT)


def test_weights_that_no_machine_holds():
    with fake_mesh(256) as mesh:
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(1 << 20, 1 << 20, bias=False))
        report = pytest_flops.count(fsdp(model, mesh), spec(1, 1 << 20))
    assert (report.collective_bytes, report.weight_bytes) == (3 * 4 << 40, 4 << 32)
    assert report.peak_bytes > 4 << 40


def test_watching_training_steps(mesh):
    model = fsdp(mlp(), mesh)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        with pytest_flops.count.watch(model) as watched:
            model(torch.ones(ROWS, WIDTH)).sum().backward()
            optimizer.step()
        optimizer.zero_grad()
        report = watched.report
        assert (report.collective_bytes, report.matmul.total) == (3 * P, 5 * PRODUCT)
        assert report.activation_bytes == BATCH + 4 * ROWS * HIDDEN
        assert not report.uncounted


@pytest.mark.parametrize("way", ["watch", "step"])
def test_a_training_step_on_the_meta_device(mesh, way):
    def step(model, x):
        model(x).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    reports, x = [], torch.ones(ROWS, WIDTH)
    for device in ("cpu", "meta"):
        with torch.device(device):
            model = mlp()
        optimizer = torch.optim.Adam(fsdp(model, mesh).parameters())
        if device == "meta" and way == "step":
            reports.append(pytest_flops.count.using(step=True)(step, model, X))
            continue
        for _ in range(2 if way == "step" else 1):  # A counted step is one after the first.
            optimizer.zero_grad()
            with pytest_flops.count.watch(model) as watched:
                step(model, x)
        reports.append(watched.report)
    real, abstract = reports
    assert (abstract.matmul.total, abstract.executed) == (5 * PRODUCT, False)
    assert figures(abstract) | {"peak_bytes": real.peak_bytes} == figures(real)
    assert abstract.peak_bytes == pytest.approx(real.peak_bytes, abs=8)


def test_a_frozen_layer_is_prefetched_for_a_gradient_that_never_reaches_it(count, mesh):
    model = mlp()
    model[0].requires_grad_(False)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    report = count(model, X)
    assert report.matmul.backward == PRODUCT
    assert report.collectives == {"all_gather": 4, "reduce_scatter": 1}

"""A training step that is counted from shapes, with `step=True` or under `watch`."""

import pytest
import torch
from torch import nn

import pytest_flops
from pytest_flops import FlopsError, spec
from tests.engines.sizes import matmul

ROWS, WIDTH = 8, 64
X, PRODUCT, WEIGHTS = spec(ROWS, WIDTH), 2 * ROWS * WIDTH**2, 2 * 4 * WIDTH**2
FIGURES = "forward", "backward", "activation_bytes", "peak_bytes", "moved_bytes", "host_syncs"


def trained(device="cpu"):
    with torch.device(device):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))
    return model, torch.optim.AdamW(model.parameters())


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def figures(report):
    return {name: getattr(report, name) for name in FIGURES}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_step_has_its_passes_and_its_optimizers_state(device):
    report = pytest_flops.count.using(step=True)(step, *trained(device), X)
    assert [matmul(report[path]) for path in "01"] == [(PRODUCT, PRODUCT), (PRODUCT, 2 * PRODUCT)]
    assert report.activation_bytes == 3 * 4 * ROWS * WIDTH
    assert report.peak.by_kind["optimizer_state"] == 2 * WEIGHTS + 2 * 4
    assert (report.executed, report.notes, report.host_syncs) == (False, [], 0)


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_step_has_the_figures_of_a_real_one_and_changes_nothing(count, earlier_steps):
    model, optimizer = trained()
    x = torch.ones(ROWS, WIDTH)
    for _ in range(earlier_steps):
        step(model, optimizer, x)
        optimizer.zero_grad()
    weight = model[0].weight.clone()
    counted = count.using(step=True)(step, model, optimizer, x)
    assert torch.equal(model[0].weight, weight)
    assert optimizer.param_groups[0]["params"][0] is model[0].weight
    assert [state["step"] for state in optimizer.state.values()] == [1, 1] * earlier_steps
    with pytest_flops.count.watch(model) as watched:
        step(model, optimizer, x)
    assert counted.total == watched.report.total
    assert not earlier_steps or figures(counted) == figures(watched.report)


def test_a_new_optimizers_state_is_in_the_peak_as_in_a_later_step():
    model, optimizer = trained()
    x = torch.ones(1024, WIDTH)  # so that the peak is in the backward pass
    counted = pytest_flops.count.using(step=True)(step, model, optimizer, x)
    step(model, optimizer, x)
    optimizer.zero_grad()
    with pytest_flops.count.watch(model) as watched:
        step(model, optimizer, x)
    assert (counted.peak.phase, counted.peak_bytes) == ("backward", watched.report.peak_bytes)


def test_an_optimizer_in_a_closure_is_followed(count):
    model, optimizer = trained()
    report = count.using(step=True)(lambda model, x: step(model, optimizer, x), model, X)
    assert report.peak.by_kind["optimizer_state"] == 2 * WEIGHTS + 2 * 4
    assert not optimizer.state


def test_a_function_without_a_backward_pass_is_no_step(count):
    with pytest.raises(FlopsError, match="runs none. Leave it out"):
        count.using(step=True)(trained()[0], X)


def test_watch_counts_a_meta_model_from_shapes_if_asked():
    model, optimizer = trained("meta")
    with pytest_flops.count.using(execute="never").watch(model) as watched:
        step(model, optimizer, torch.ones(ROWS, WIDTH))
    assert matmul(watched.report) == (2 * PRODUCT, 3 * PRODUCT)
    assert watched.report.peak.by_kind["optimizer_state"] == 2 * WEIGHTS + 2 * 4
    assert (model[0].weight.is_meta, model[0].weight.grad) == (True, None)


def test_a_read_under_such_a_watch_points_to_sampling():
    def watched_read(execute):
        with pytest_flops.count.using(execute=execute).watch(model) as watched:
            model(torch.ones(ROWS, WIDTH)).sum().item()
        return watched.report

    model = trained("meta")[0]
    with pytest.raises(FlopsError, match="execute='sample'"):
        watched_read("never")
    assert watched_read("sample").host_syncs == 1

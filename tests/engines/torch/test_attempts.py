"""A count always ends, says why it started again, and depends on nothing but the model."""

import functools
import gc
import math
import subprocess
import sys

import pytest
import torch
from torch import nn

from pytest_flops import FlopsError, count, spec

step = count.using(step=True)
inference = count.using(backward=False)


def said(report):
    return " ".join(report.remarks)


def test_a_cache_that_is_keyed_by_a_tensor_is_counted():
    @functools.lru_cache(maxsize=4)
    def ramp(length):
        return torch.arange(length).float()

    class Ramped(nn.Linear):
        def forward(self, x):
            return super().forward(x) + ramp(torch.tensor(x.shape)[1])

    report = count(Ramped(8, 8), spec(4, 8))
    assert report.matmul.forward == 2 * 4 * 8 * 8
    assert "ramp holds tensors" in said(report)


def test_a_model_that_finds_a_new_cache_in_every_attempt_gets_an_error():
    caches = []

    def keeping(x):
        caches.append(functools.cache(lambda key: key))
        caches[-1].__qualname__ = f"table_{len(caches)}"
        return x + caches[-1](torch.tensor([1.0]))

    with pytest.raises(FlopsError, match=r"(?s)started 8 times.*table_1 held a table"):
        count.using(framework="torch")(keeping, spec(4))


def test_a_restart_for_values_names_its_line():
    class Branching(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y if y.sum() > 0 else -y

    assert "y.sum() > 0" in said(count(Branching(4, 4), spec(2, 4)))


def deep(layers=8):
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(layers)))


ROWS, ACTIVATION, WEIGHTS = spec(256, 64), 256 * 64 * 4, 8 * 65 * 64 * 4


def test_a_module_without_a_backward_pass_holds_no_graph():
    report = inference(deep(), ROWS)
    # The input, and one block's operand, product and result.
    assert report.peak_bytes == WEIGHTS + 4 * ACTIVATION
    assert (report.peak.by_kind["activations"], report.remarks) == (0, [])


def test_a_function_that_builds_a_graph_is_counted_as_written():
    report = inference(lambda model, x: model(x), deep(), ROWS)
    assert report.peak.by_kind["activations"] == 15 * ACTIVATION
    assert report.peak.by_kind["outputs"] == ACTIVATION
    assert "no_grad" in said(report)
    assert inference(torch.no_grad()(lambda model, x: model(x)), deep(), ROWS).remarks == []


def test_a_module_that_takes_its_own_gradient_keeps_its_graph():
    class Forces(nn.Linear):
        def forward(self, x):
            x = x.requires_grad_()
            return torch.autograd.grad(super().forward(x).sum(), x)[0]

    report = inference(Forces(8, 8), spec(4, 8))
    assert report.matmul.forward == 2 * (2 * 4 * 8 * 8)
    assert "started again with an autograd graph" in said(report)


class Cyclic(nn.Sequential):
    def forward(self, x):
        for layer in self:
            context = {"hidden": layer(x)}
            context["self"] = context
            x = context["hidden"].relu()
        return x


@pytest.mark.parametrize("execute", ["auto", "always", "watch"])
def test_tensors_in_reference_cycles_live_to_the_end(execute):
    model, x = Cyclic(*(nn.Linear(64, 64) for _ in range(8))), torch.zeros(256, 64)
    thresholds = gc.get_threshold()
    gc.set_threshold(5)
    try:
        with torch.no_grad():
            if execute == "watch":
                with count.watch(model) as watched:
                    model(x)
                report = watched.report
            else:
                report = count.using(execute=execute)(model, x)
    finally:
        gc.set_threshold(*thresholds)
    # The input, every hidden tensor, and the last layer's operand and result.
    assert report.peak_bytes == WEIGHTS + (1 + 8 + 2) * ACTIVATION


def test_a_rename_changes_no_sample():
    class Router(nn.Linear):
        def forward(self, x):
            return super().forward(x[super().forward(x).argmax(-1) < 16])

    def flops(name):
        model = nn.Sequential()
        model.add_module(name, Router(32, 32, device="meta"))
        return count.using(execute="sample")(model, spec(512, 32)).forward

    assert flops("moe") == flops("ffn") == flops("router")


def logging_step(log):
    def train(model, optimizer, x):
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        return log(loss)

    return train


@pytest.mark.parametrize(
    ("log", "device"),
    [
        (lambda loss: loss.item(), "cpu"),
        (lambda loss: loss.item(), "meta"),
        (lambda loss: f"loss {loss:.3f}", "meta"),
        (lambda loss: round(0.9 * 2.5 + 0.1 * loss.detach().cpu().item(), 2), "meta"),
        (lambda loss: math.isfinite(loss.item()), "meta"),
        (lambda loss: float(loss.detach()), "meta"),
        (lambda loss: f"{(loss > 0).sum().item():d} right", "meta"),
    ],
)
def test_a_step_may_log_a_number(log, device):
    model = nn.Linear(8, 8, device=device)
    report = step(logging_step(log), model, torch.optim.SGD(model.parameters()), spec(2, 8))
    assert (report.host_syncs, report.executed, report.notes) == (1, False, [])
    assert "only logged" in said(report)


@pytest.mark.parametrize(
    "use",
    [
        lambda loss: min(1.0, 2 / loss.item()),
        lambda loss: int(loss.item()),
        lambda loss: torch.arange((loss > 0).sum().item()),
        lambda loss: range((loss > 0).sum().item()),
    ],
)
def test_a_number_that_steers_the_step_is_needed(use):
    def counted(model):
        return step(logging_step(use), model, torch.optim.SGD(model.parameters()), spec(2, 8))

    assert counted(nn.Linear(8, 8)).executed
    with pytest.raises(FlopsError, match="needs a computed value for item"):
        counted(nn.Linear(8, 8, device="meta"))


PLAIN_LAYER = """
import sys, torch
from pytest_flops import count, spec
from pytest_flops.engines.shared.patching import Patches

names, original = [], Patches.set
Patches.set = lambda *args: names.append(args[2]) or original(*args)
call = torch.nn.Module.__call__
count(torch.nn.Linear(4, 4), spec(2, 4))
assert 0 < len(names) + 2 < 20, names  # TorchScript's two are set in another way.
assert not {"torch._dynamo", "torch.distributed.fsdp"} & set(sys.modules)

class Late(torch.nn.Linear):
    def forward(self, x):
        return torch.compile(super().forward)(x)

assert count(Late(4, 4), spec(2, 4)).matmul.forward == 2 * 2 * 4 * 4
assert torch._dynamo.utils.unpatched_nn_module_call is call is torch.nn.Module.__call__
"""


def test_a_plain_layer_takes_few_patches_and_dynamo_may_come_later():
    done = subprocess.run([sys.executable, "-c", PLAIN_LAYER], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

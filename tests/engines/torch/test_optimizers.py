"""A step's optimizer is followed wherever the step has it from."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward

import pytest_flops
from pytest_flops import spec

WIDTH, LAYERS = 32, 4
N = LAYERS * WIDTH**2
X, STATE = spec(1, WIDTH), 2 * 4 * N + 4 * LAYERS  # Adam has two moments and a step counter.
FIGURES = "forward", "backward", "activation_bytes", "peak_bytes", "moved_bytes", "host_syncs"
step = pytest_flops.count.using(step=True)


def mlp(device="cpu"):
    layers = (nn.Linear(WIDTH, WIDTH, bias=False, device=device) for _ in range(LAYERS))
    return nn.Sequential(*layers)


def train(model, optimizer, x):
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def figures(report):
    return {name: getattr(report, name) for name in FIGURES}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_optimizer_has_a_row_whose_work_is_forward(device):
    model = mlp(device)
    report = step(train, model, torch.optim.SGD(model.parameters()), X)
    assert (report["optimizer"].forward, report["optimizer"].backward) == (N, 0)
    assert report.forward == 2 * N + WIDTH + N


def test_watch_gives_the_same_row():
    model = mlp()
    with pytest_flops.count.watch(model) as watched:
        train(model, torch.optim.SGD(model.parameters()), torch.ones(X.shape))
    assert watched.report["optimizer"].forward == N


def with_closure(model, optimizer, x):
    optimizer.step(lambda: model(x).sum().backward())
    optimizer.zero_grad()


@pytest.mark.parametrize("function", [train, with_closure])
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.SGD, momentum=0.9),
        functools.partial(torch.optim.AdamW, foreach=True, amsgrad=True),
        functools.partial(torch.optim.Adam, fused=True),
        torch.optim.Adagrad,
        torch.optim.Adafactor,
    ],
)
def test_no_figure_depends_on_earlier_steps(count, make, function):
    model, x = mlp(), torch.ones(64, WIDTH)
    optimizer = make(model.parameters())
    first = count.using(step=True)(function, model, optimizer, x)
    function(model, optimizer, x)
    later = count.using(step=True)(function, model, optimizer, x)
    assert (figures(first), first.peak.by_kind) == (figures(later), later.peak.by_kind)
    assert first.matmul.forward - first["optimizer"].matmul.forward == 2 * 64 * N


def made_in_the_step(model):
    return lambda model, x: train(model, torch.optim.Adam(model.parameters()), x)


def made_in_the_step_from_a_list(model):
    weights = list(model.parameters())
    return lambda model, x: train(model, torch.optim.Adam(weights), x)


def one_for_each_weight(model):
    optimizers = [torch.optim.Adam([weight]) for weight in model.parameters()]

    def run(model, x):
        model(x).sum().backward()
        for optimizer in optimizers:
            optimizer.step()

    return run


def backward_only(model, x):
    model(x).sum().backward()


def in_hooks(model, key=lambda weight: weight):
    optimizers = {key(weight): torch.optim.Adam([weight]) for weight in model.parameters()}

    def update(weight):
        optimizers[key(weight)].step()
        weight.grad = None

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    return backward_only


def in_pytorchs_hooks(model):
    _apply_optimizer_in_backward(torch.optim.Adam, model.parameters(), {})
    return backward_only


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "prepare",
    [
        made_in_the_step,
        made_in_the_step_from_a_list,
        one_for_each_weight,
        in_hooks,
        functools.partial(in_hooks, key=id),
        in_pytorchs_hooks,
    ],
)
def test_an_optimizer_that_is_no_argument(count, prepare):
    reference, model = mlp(), mlp()
    with pytest_flops.count.watch(reference) as watched:
        train(reference, torch.optim.Adam(reference.parameters()), torch.ones(X.shape))
    before = model[0].weight.clone()
    report = count.using(step=True)(prepare(model), model, X)
    assert report.peak.by_kind["optimizer_state"] == STATE
    assert report["optimizer"].forward == watched.report["optimizer"].forward > N
    assert report.backward == watched.report.backward
    assert torch.equal(model[0].weight, before)
    assert model[0].weight.grad is None


def test_stepping_in_hooks_holds_one_gradient_at_a_time():
    model = mlp("meta")
    assert step(in_hooks(model), model, X).peak.by_kind["gradients"] == 4 * N // LAYERS


def test_hooks_of_a_trainer_that_is_counted():
    class Trainer:
        def __init__(self):
            self.model = mlp("meta")
            self.optimizers = {w: torch.optim.SGD([w]) for w in self.model.parameters()}
            for weight in self.optimizers:
                weight.register_post_accumulate_grad_hook(self.update)

        def update(self, weight):
            self.optimizers[weight].step()

        def run(self, x):
            self.model(x).sum().backward()

    assert step(Trainer().run, X)["optimizer"].forward == N


def test_a_list_of_weights_from_before_the_count_has_the_gradients(count):
    model = mlp()
    weights = list(model.parameters())

    def by_hand(model, x):
        model(x).sum().backward()
        nn.utils.clip_grad_value_(weights, 1.0)
        for weight in weights:
            weight.data.add_(weight.grad, alpha=-0.1)

    report = count.using(step=True)(by_hand, model, X)
    assert report.forward - report["optimizer"].forward == 2 * N + WIDTH + N
    assert report["optimizer"].moved_bytes >= 2 * 4 * N


def test_a_scaler_and_a_schedule_from_a_closure():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def scaled(model, x):
        scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()

    for _ in range(2):
        report = step(scaled, model, X)
        assert (report.host_syncs, report.peak.by_kind["optimizer_state"]) == (1, STATE)
    assert (schedule.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 1e-3)


def test_an_optimizer_of_other_weights_gets_a_remark():
    report = step(train, mlp(), torch.optim.Adam(mlp().parameters()), X)
    assert any("Adam.step() found no gradient" in remark for remark in report.remarks)

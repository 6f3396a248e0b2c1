"""Models that read values, and leaving everything as it was."""

import copy
import functools
import gc
import random
import types
import weakref

import pytest
import torch
from torch import nn

import pytest_flops
from pytest_flops import FlopsError, spec
from tests.engines.sizes import ROWS, WIDTH, U, matmul
from tests.engines.torch.reference import Call, linear

X = spec(ROWS, WIDTH, fill=1)
READS = {
    "item": lambda y: y.sum().item(),
    "bool": lambda y: bool(y.sum() > 0),
    "float": lambda y: float(y.detach().sum()),
    "nonzero": lambda y: y.nonzero(),
    "mask": lambda y: y[y > 0],
    "tolist": lambda y: y.tolist(),
    "numpy": lambda y: y.detach().numpy(),
    "tensor": lambda y: torch.tensor([y[0, 0].detach()]),
    "unique": lambda y: y.argmax(1).unique(),
    "slice bound": lambda y: y[: y[0].argmax()],
    "repeats": lambda y: y.repeat_interleave(y.argmax(1), 0),
    "equal": lambda y: torch.equal(y, y),
    "written buffer": lambda y: torch.zeros(WIDTH).copy_(y[0].detach())[:2].tolist(),
}


def reader(read):
    def forward(self, x):
        y = self.layer(x)
        read(y)
        return y

    return nn.Sequential(Call(forward, layer=linear()))


@pytest.mark.parametrize("name", READS)
def test_reading_a_computed_value_runs_the_model(name):
    if name == "numpy":
        pytest.importorskip("numpy")
    report = pytest_flops.count(reader(READS[name]), X)
    assert (report.executed, matmul(report)) == (True, (U, U))


@pytest.mark.parametrize("name", READS)
def test_never_names_the_module_the_line_and_the_remedy(name):
    with pytest.raises(
        FlopsError, match=r"(?s)0 needs a computed value.*test_values.py:\d+.*execute='auto'"
    ):
        pytest_flops.count.using(execute="never")(reader(READS[name]), X)


def test_abstract_weights_cannot_be_run():
    with pytest.raises(FlopsError, match="use real weights"):
        pytest_flops.count(reader(READS["item"]).to("meta"), X)
    with pytest.raises(FlopsError, match="meta device"):
        pytest_flops.count.using(execute="always")(linear().to("meta"), X)


def test_a_handler_in_the_model_cannot_swallow_a_read():
    def read(y):
        try:  # noqa: SIM105
            y.sum().item()
        except BaseException:
            pass

    assert pytest_flops.count(reader(read), X).executed


def test_inputs_and_buffers_are_known_without_running():
    def forward(self, x, mask):
        return self.layer(self.layer(x)[mask][: int(self.rows)]) if mask.all() else None

    model = Call(forward, layer=linear(), rows=nn.Buffer(torch.tensor(2)))
    report = pytest_flops.count(model, X, spec(ROWS, dtype="bool", fill=1))
    assert (report.executed, report.matmul.forward) == (False, U + U // 2)


def test_a_mask_too_large_to_hold_is_not_built():
    length = 200_000
    model = Call(lambda m, x: m.layer(x)[:, :1] + torch.ones(length, length).tril(), layer=linear())
    report = pytest_flops.count(model, spec(length, WIDTH))
    assert (report.executed, report.own.forward) == (False, length**2)


def test_random_branches_are_seeded(count):
    def forward(self, x):
        repeats = random.randrange(50) + int(torch.randint(50, ()))
        return [self.layer(x) for _ in range(repeats)]

    model, calls = Call(forward, layer=linear()), set()
    for seed in range(3):
        random.seed(seed)
        torch.manual_seed(seed)
        states = random.getstate(), torch.get_rng_state()
        calls.add(count(model, X)["layer"].calls)
        assert random.getstate() == states[0]
        assert torch.equal(torch.get_rng_state(), states[1])
    assert len(calls) == 1


class Restless(nn.Module):
    def __init__(self, fails):
        super().__init__()
        self.fails, self.steps, self.seen, self.cache = fails, 0, [], {}
        self.layer, self.norm, self.lstm = linear(), nn.BatchNorm1d(WIDTH), nn.LSTM(WIDTH, 4)
        self.total = nn.Buffer(torch.zeros(WIDTH))

    def forward(self, x):
        y = self.norm(self.layer(x.mul_(2)))
        self.steps += 1
        self.seen.append(y)
        self.cache["y"] = self.last = y
        self.total += y.detach().sum(0) + 1
        self.layer.weight.data.mul_(2)
        self.layer.register_forward_hook(lambda *args: None)
        self.extra = nn.Linear(1, 1)
        self.eval()
        if self.fails:
            raise KeyError("mine")
        return self.lstm(y)


@pytest.mark.filterwarnings("ignore:The model changed its argument")
@pytest.mark.parametrize("fails", [False, True])
def test_everything_is_left_as_it_was(count, fails):
    model, x = Restless(fails), torch.ones(ROWS, WIDTH)
    model.layer.weight.grad = torch.ones(WIDTH, WIDTH)
    state, weights, names = copy.deepcopy(model.state_dict()), list(model.parameters()), dir(model)
    methods = nn.Module.__call__, nn.Linear.forward, Restless.forward, torch.Tensor.tolist
    if fails:
        with pytest.raises(KeyError, match="mine"):
            count(model, x)
    else:
        count(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert (model.steps, model.seen, model.cache, dir(model)) == (0, [], {}, names)
    assert model.training and model.norm.training and not model.layer._forward_hooks  # noqa: PT018
    assert (x == 1).all() and (model.layer.weight.grad == 1).all()  # noqa: PT018
    assert model.norm.weight.grad is None
    assert methods == (nn.Module.__call__, nn.Linear.forward, Restless.forward, torch.Tensor.tolist)
    assert model.lstm(x)[0].isfinite().all()


def test_an_undone_change_to_an_argument_points_to_setup(count):
    cache = []
    with pytest.warns(UserWarning, match="changed its argument 'cache'.*setup"):
        count(Call(lambda m, x, cache: cache.append(m.layer(x)), layer=linear()), X, cache=cache)
    assert cache == []


def test_a_backward_error_suggests_backward_false(count):
    model = Call(lambda m, x: m.layer(x).sigmoid().mul_(2), layer=linear())
    with pytest.raises(RuntimeError, match=r"(?s)inplace operation.*backward=False"):
        count(model, X)


def test_a_shape_error_is_pytorchs_own(count):
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        count(linear(), spec(ROWS, 3))


def test_a_global_cache_of_known_values_stays_usable():
    table = functools.cache(lambda: torch.eye(WIDTH) @ torch.eye(WIDTH))
    model = Call(lambda m, x: m.layer(x) @ table(), layer=linear())
    assert pytest_flops.count(model, X).matmul.forward == 2 * U + 2 * WIDTH**3
    assert table().trace() == WIDTH


def test_a_stand_in_that_escaped_says_where_it_came_from():
    escaped = []
    pytest_flops.count(Call(lambda m, x: escaped.append(m.layer(x)), layer=linear()), X)
    with pytest.raises(FlopsError, match="pytest_flops.count made"):
        escaped[0] + 1


def test_stand_ins_behave_like_the_weights():
    def forward(self, x):
        assert isinstance(self.layer.weight, nn.Parameter)
        assert self.layer.weight.device.type == "cpu"
        y = self.layer(x).clone().unsqueeze_(0).transpose_(0, 1)
        assert y.shape == (ROWS, 1, WIDTH)
        return self.layer(y)

    report = pytest_flops.count.using(execute="never")(Call(forward, layer=linear()), X)
    assert matmul(report) == (2 * U, 3 * U)


def test_a_report_keeps_no_tensor_alive():
    made = []

    def forward(self, x):
        result = types.SimpleNamespace(y=self.layer(x))
        made.append(weakref.ref(result.y))
        return result

    report = pytest_flops.count.using(execute="always")(Call(forward, layer=linear()), X)
    gc.collect()
    assert (matmul(report), made[0]()) == ((U, U), None)


def test_a_graph_that_the_user_built_is_untouched(count):
    stem = linear()
    features = stem(torch.ones(ROWS, WIDTH))
    assert matmul(count(linear(), features)) == (U, 2 * U)
    assert stem.weight.grad is None
    features.sum().backward()
    assert stem.weight.grad is not None


@pytest.mark.parametrize("size", [8, None])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_cached_table_is_built_in_every_count(count, size, has_run):
    ones = functools.cache(lambda: torch.ones(WIDTH, WIDTH) @ torch.eye(WIDTH))
    table = functools.lru_cache(size)(lambda: (ones() @ ones(), None))
    model = Call(lambda self, x: self.layer(x + table()[0][0]), layer=linear())
    if has_run:
        model(torch.ones(ROWS, WIDTH))
    assert [count(model, X).matmul.forward for _ in range(2)] == [U + 4 * WIDTH**3] * 2


def test_a_cached_table_that_is_too_large_to_build_does_not_stay():
    table = functools.cache(lambda: torch.ones(1 << 16, 1) @ torch.ones(1, 1 << 16))
    model = Call(lambda self, x: self.layer(x + table()[0, :WIDTH]), layer=linear())
    assert pytest_flops.count(model, X).matmul.forward == U + (2 << 32)
    assert table.cache_info().currsize == 0


def test_weights_that_no_module_has_registered_get_a_remark(count):
    weights = [torch.ones(WIDTH, WIDTH, requires_grad=True)]
    report = count(Call(lambda self, x: self.layer(x) @ weights[0], layer=linear()), X)
    assert report.params == WIDTH**2
    assert [remark[:35] for remark in report.remarks] == ["256 values get a gradient, but no m"]

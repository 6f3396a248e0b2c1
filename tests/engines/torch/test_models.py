"""Every way to build a model."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pytest_flops
from pytest_flops import FlopsError, UncountedWarning, spec
from tests.engines.sizes import ROWS, WIDTH, U, X, matmul
from tests.engines.torch.reference import Call, executed_matmul, linear, needs_torchscript


def two_layers():
    return nn.Sequential(linear(), linear())


def test_a_shared_module_sums_under_its_first_path(count):
    layer = linear()
    report = count(nn.Sequential(layer, nn.ReLU(), layer), X)
    assert (matmul(report["0"]), report["0"].calls) == ((2 * U, 3 * U), 2)
    assert "2" not in report.modules
    assert report.params == WIDTH**2


def test_tied_weights_count_once(count):
    model = two_layers()
    model[1].weight = model[0].weight
    report = count(model, X)
    assert (report.params, report["0"].params, report["1"].params) == (WIDTH**2,) * 3
    assert matmul(report) == (2 * U, 3 * U)


@pytest.mark.parametrize(("frozen", "backward"), [(0, [0, U]), (1, [U, U])])
def test_frozen_layers(count, frozen, backward):
    model = two_layers()
    model[frozen].requires_grad_(False)
    report = count(model, X)
    assert [report[path].matmul.backward for path in "01"] == backward
    assert (report.params, report.trainable_params) == (2 * WIDTH**2, WIDTH**2)


def test_a_wholly_frozen_model_has_a_free_backward_pass(count):
    assert matmul(count(two_layers().requires_grad_(False), X)) == (2 * U, 0)


def test_an_unregistered_module_belongs_to_its_caller(count):
    hidden = linear()
    report = count(nn.Sequential(linear(), Call(lambda m, x: nn.Tanh()(hidden(x)))), X)
    assert matmul(report["1"].own) == (U, 2 * U)
    assert list(report.modules) == ["", "0", "1"]
    assert hidden.weight.grad is None


def test_containers_are_nodes_and_forward_may_be_called_directly(count):
    model = Call(
        lambda m, x: m.parts["a"][0].forward(x),
        parts=nn.ModuleDict({"a": nn.ModuleList([linear()])}),
    )
    report = count(model, X)
    assert [report[path].matmul.forward for path in ("parts", "parts.a", "parts.a.0")] == [U] * 3
    assert report["parts.a.0"].inputs == report["parts.a.0"].outputs == (X,)


@dataclasses.dataclass
class Pair:
    first: object
    second: object


@pytest.mark.parametrize("wrap", [Pair, lambda a, b: {"a": a, "b": [b, None, "text"]}])
def test_nested_inputs_and_outputs(count, wrap):
    def forward(self, *, pair, repeats):
        assert repeats == 1
        return wrap(self.a(pair.first["x"]), self.b(pair.second[0]))

    report = count(Call(forward, a=linear(), b=linear()), pair=Pair({"x": X}, (X,)), repeats=1)
    assert matmul(report) == (2 * U, 2 * U)


def test_a_cache_among_the_outputs_gets_no_gradient(count):
    cache = pytest.importorskip("transformers").DynamicCache

    def forward(self, x):
        kept = cache()
        kept.update(*[self.b(x)[None, None]] * 2, 0)
        return self.a(x), kept

    report = count(Call(forward, a=linear(), b=linear()), X)
    assert (report["a"].matmul.backward, report["b"].matmul.backward) == (U, 0)


def test_loss_picks_what_is_differentiated(count):
    model = Call(lambda m, x: (m.a(x), m.b(x)), a=linear(), b=linear())
    report = count.using(loss=lambda output: output[1].sum())(model, X)
    assert (matmul(report["a"]), matmul(report["b"])) == ((U, 0), (U, U))
    with pytest.raises(FlopsError, match=r"loss returned float32\[4, 16\]"):
        count.using(loss=lambda output: output[1])(model, X)


@pytest.mark.filterwarnings("ignore:The model changed its argument")
def test_input_gradients(count):
    assert matmul(count.using(input_grads=True)(linear(), X)) == (U, 2 * U)
    assert matmul(count(linear(), torch.ones(ROWS, WIDTH, requires_grad=True))) == (U, 2 * U)
    in_place = nn.Sequential(nn.ReLU(inplace=True), linear())
    assert matmul(count.using(input_grads=True)(in_place, X)) == (U, 2 * U)


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = linear(), linear()

    def encode(self, x, times=1):
        return [self.encoder(x) for _ in range(times)]


def test_methods(count):
    model = Coder()
    for report in (
        count.using(method="encode")(model, X),
        count(model.encode, X),
        count(functools.partial(model.encode, times=1), X),
    ):
        assert (matmul(report["encoder"]), report["decoder"].calls) == ((U, U), 0)
    with pytest.raises(FlopsError, match="Coder has none"):
        count.using(method="decode")(model, X)


def test_a_childs_other_method_is_the_childs_work(count):
    class Embedding(nn.Embedding):
        def attend(self, x):
            return x @ self.weight.T

    report = count(Call(lambda m, x: m.table.attend(x), table=Embedding(WIDTH, WIDTH)), X)
    assert matmul(report["table"]) == (U, U)


def test_a_module_finds_its_own_methods_unchanged(count):
    class Inspecting(nn.Linear):
        def forward(self, x):
            assert type(self).forward is self.forward.__func__ is original
            return super().forward(x)

    original = Inspecting.forward
    assert matmul(count(nn.Sequential(Inspecting(WIDTH, WIDTH)), X)["0"]) == (U, U)


def test_plain_function_of_a_model(count):
    model = two_layers()
    report = count(lambda x: model(x).sum(), X)
    assert (matmul(report), report.params) == ((2 * U, 3 * U), 2 * WIDTH**2)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


def test_autograd_function(count):
    custom = Call(lambda m, x: Product.apply(x, m.weight), weight=linear().weight)
    report = count(nn.Sequential(custom, linear()), X)
    assert (matmul(report["0"]), matmul(report["1"])) == ((U, 2 * U), (U, 2 * U))


def test_a_gradient_inside_forward_is_forward_work(count):
    def forward(self, x):
        x = x.requires_grad_()
        return torch.autograd.grad(self.net(x).tanh().sum(), x, create_graph=True)[0]

    model = Call(forward, net=two_layers())
    report = count(model, torch.ones(ROWS, WIDTH))
    assert report["net.0"].matmul.forward == 2 * U
    assert (
        matmul(report) == matmul(report["net"]) == executed_matmul(model, torch.ones(ROWS, WIDTH))
    )


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacrev, torch.func.jacfwd])
def test_function_transforms(count, transform):
    model, x = Call(lambda m, x: transform(m.net)(x), net=two_layers()), torch.ones(ROWS, WIDTH)
    assert matmul(count(model, x)) == executed_matmul(model, x)


def test_forward_mode_gradients_hide_nothing(count):
    def hessian(m, x):
        return torch.func.hessian(lambda v: m.layer(v).tanh().sum())(x)

    report = count(Call(hessian, layer=nn.Linear(WIDTH, WIDTH)), spec(WIDTH))
    assert report.uncounted == []


def test_functional_call(count):
    def forward(self, x):
        return torch.func.functional_call(self.net, {"weight": self.net.weight * 2}, x)

    assert matmul(count(Call(forward, net=linear()), X)["net"]) == (U, U)


def test_checkpointed_function_belongs_to_its_caller(count):
    def forward(self, x):
        return checkpoint(lambda y: (y @ self.weight).tanh(), x, use_reentrant=False)

    report = count(nn.Sequential(linear(), Call(forward, weight=linear().weight), linear()), X)
    assert [report[path].matmul.backward for path in "012"] == [U, 3 * U, 2 * U]


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_takes_its_dearest_branch(count, sign):
    model = Call(
        lambda m, x: torch.cond(x.sum() > 0, m.one, m.two, (x,)), one=linear(), two=two_layers()
    )
    report = count(model, sign * torch.ones(ROWS, WIDTH))
    assert (matmul(report), report["one"].forward) == ((2 * U, 3 * U), 0)


def test_scan_operators(count):
    from torch._higher_order_ops import associative_scan, scan

    def forward(self, xs):
        _, ys = scan(lambda carry, x: (self.layer(carry + x), carry.clone()), xs[0], xs)
        return associative_scan(torch.add, ys, 0, combine_mode="generic")

    report = count(Call(forward, layer=linear()), spec(5, ROWS, WIDTH))
    assert (report["layer"].matmul.forward, report.uncounted) == (5 * U, [])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.compile,
        lambda model: model.compile() or model,
        pytest.param(lambda model: torch.jit.script(model), marks=needs_torchscript),
        pytest.param(
            lambda m: torch.jit.trace(m, torch.ones(ROWS, WIDTH)), marks=needs_torchscript
        ),
        torch.fx.symbolic_trace,
        lambda model: torch.export.export(model, (torch.ones(ROWS, WIDTH),)).module(),
        nn.DataParallel,
    ],
    ids=["compile", "compile in place", "script", "trace", "fx", "export", "data parallel"],
)
def test_converted_models(count, convert):
    report = count(convert(two_layers()), X)
    assert (matmul(report), report.params) == ((2 * U, 3 * U), 2 * WIDTH**2)


def test_compiling_keeps_the_paths(count):
    report = count(torch.compile(nn.Sequential(linear(), torch.compile(two_layers()))), X)
    assert (matmul(report["1.0"]), report["1"].calls) == ((U, 2 * U), 1)


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm", "orthogonal"])
def test_parametrizations(count, name):
    model = nn.Sequential(getattr(nn.utils.parametrizations, name)(linear()))
    report = count(model, X)
    assert (matmul(report["0"].own), report.uncounted) == ((U, U), [])
    assert report["0.parametrizations"].forward > 0


def test_lazy_modules_stay_lazy(count):
    model = nn.Sequential(nn.LazyLinear(WIDTH, bias=False), nn.LazyBatchNorm1d())
    report = count(model, X)
    assert (matmul(report), report.params) == ((U, U), WIDTH**2 + 2 * WIDTH)
    assert report["0"].forward == U  # initialising is no part of the call
    assert type(model[0]) is nn.LazyLinear
    assert model(torch.ones(2, 3)).shape == (2, WIDTH)


def test_autocast(count):
    model = two_layers()
    with torch.autocast("cpu"):
        report = count(model, X)
        assert model(torch.ones(ROWS, WIDTH)).isfinite().all()
    assert (matmul(report), report.outputs[0].dtype) == ((2 * U, 3 * U), "bfloat16")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_backward_without_gradients(count, mode):
    model = nn.TransformerEncoderLayer(WIDTH, 2, 32)
    expected = count(model, X).forward
    with mode():
        report = count(model, X)
    assert (report.forward, report.backward, report.total) == (expected, None, expected)


def test_a_model_that_switches_gradients_off_itself(count):
    model = Call(torch.inference_mode()(lambda m, x: m.net(x)), net=two_layers())
    assert matmul(count(model, X)) == (2 * U, 0)


def test_weights_on_the_meta_device():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(10**6, 10**6, bias=False), nn.BatchNorm1d(10**6))
    report = pytest_flops.count(model, spec(2, 10**6))
    assert (matmul(report), report.executed) == ((4 * 10**12, 4 * 10**12), False)


@torch.library.custom_op("flops_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T @ x


def test_a_custom_op_is_listed(count):
    with pytest.warns(UncountedWarning, match="flops_tests::opaque in 1"):
        report = count.using(backward=False)(
            nn.Sequential(linear(), Call(lambda m, x: opaque(x))), X
        )
    assert [(item.op, item.module) for item in report.uncounted] == [("flops_tests::opaque", "1")]


def test_a_function_that_computes_in_numpy_is_listed(count):
    pytest.importorskip("numpy")

    class Outside(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(x.detach().numpy() * 2)

    with pytest.warns(UncountedWarning, match="Outside"):
        count.using(backward=False)(Call(lambda m, x: Outside.apply(m.net(x)), net=linear()), X)


def test_a_module_in_another_thread_is_listed():
    model = Call(lambda m, x: pool.submit(m.layer, x).result(), layer=linear())
    with ThreadPoolExecutor(1) as pool, pytest.warns(UncountedWarning, match="thread in layer"):
        pytest_flops.count.using(execute="always")(model, X)


def test_channels_last_survives_a_convolution():
    convolution = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
    model = Call(lambda m, x: m.conv(x).relu().permute(0, 2, 3, 1).view(-1, 4), conv=convolution)
    assert pytest_flops.count.using(execute="never")(model, spec(2, 4, 8, 8)).outputs == (
        spec(72, 4),
    )


def test_hooks_run_and_are_counted(count):
    model = two_layers()
    model[0].register_forward_hook(lambda module, args, output: output @ module.weight)
    model[1].register_full_backward_hook(lambda *args: None)
    report = count(model, X)
    assert (matmul(report["0"]), matmul(report["1"])) == ((2 * U, 3 * U), (U, 2 * U))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_a_gpu_counts_as_on_the_cpu(count):
    model = nn.Sequential(nn.TransformerEncoderLayer(WIDTH, 2, 32), nn.LSTM(WIDTH, 8))
    on_cpu = matmul(count(model, spec(5, ROWS, WIDTH)))
    assert matmul(count(model.cuda(), spec(5, ROWS, WIDTH))) == on_cpu

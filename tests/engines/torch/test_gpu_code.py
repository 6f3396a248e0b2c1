"""Models that are written for CUDA, counted without a GPU."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pytest_flops
from pytest_flops import FlopsError, spec

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these are for a CPU runner")
X = spec(4, 16)
PRODUCT = 2 * 4 * 16 * 16


class Net(nn.Module):
    def __init__(self, body, device="cpu"):
        super().__init__()
        self.layer, self.body = nn.Linear(16, 16, bias=False, device=device), body

    def forward(self, x):
        return self.body(self.layer, x)


@pytest.fixture
def on_gpu(count):
    return count.using(device="cuda")


def in_a_range(layer, x):
    with torch.cuda.nvtx.range("layer"):
        return layer(x)


def on_a_stream(layer, x):
    side, done = torch.cuda.Stream(), torch.cuda.Event()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.device(x.device), torch.cuda.stream(side):
        y = layer(x)
        y.record_stream(side)
        done.record()
    torch.cuda.synchronize()
    return y


def by_default(layer, x):
    with torch.device("cuda"):
        return layer(x + torch.ones(16))


def with_noise(layer, x):
    generator = torch.Generator(device="cuda").manual_seed(0)
    assert isinstance(generator, torch.Generator)
    return layer(x + torch.randn(16, device="cuda", generator=generator))


NEEDS_A_GPU = {
    "cuda": lambda layer, x: layer(x.cuda()),
    "weightless": lambda layer, x: layer(x).cuda(0, non_blocking=True),
    "to": lambda layer, x: layer(x.to("cuda:0", torch.float32)),
    "to_keyword": lambda layer, x: layer(x.to(device=torch.device("cuda"))),
    "module": lambda layer, x: layer.cuda()(x),
    "module_to": lambda layer, x: layer.to("cuda")(x),
    "factory": lambda layer, x: layer(x + torch.arange(16, device="cuda")),
    "literal": lambda layer, x: layer(x * torch.tensor(2.0, device="cuda")),
    "index": lambda layer, x: layer(x.to(torch.cuda.current_device())),
    "default": by_default,
    "stream": on_a_stream,
}
ALSO_RUNS = {
    "own_device": lambda layer, x: layer(x + torch.ones(16, device=layer.weight.device)),
    "pinned": lambda layer, x: layer(x + torch.ones(16, pin_memory=True).pin_memory().cuda()),
    "type": lambda layer, x: layer(x.type(torch.cuda.FloatTensor).type(x.type())),
    "nvtx": in_a_range,
    "generator": with_noise,
}


@pytest.mark.parametrize("name", NEEDS_A_GPU | ALSO_RUNS)
def test_cuda_code_is_counted(on_gpu, name):
    report = on_gpu(Net((NEEDS_A_GPU | ALSO_RUNS)[name]), X)
    assert (report.matmul.forward, report.matmul.backward) == (PRODUCT, PRODUCT)
    assert (report.host_syncs, report.uncounted) == (0, [])


@pytest.mark.parametrize("name", NEEDS_A_GPU)
def test_without_the_option_the_error_points_to_it(name):
    with pytest.raises(FlopsError, match=r'(?s)test_gpu_code.py.*using\(device="cuda"\)'):
        pytest_flops.count(Net(NEEDS_A_GPU[name]), X)


def test_an_assertion_about_the_device_points_to_the_option():
    def body(layer, x):
        assert x.is_cuda
        return layer(x)

    with pytest.raises(AssertionError, match=r'using\(device="cuda"\)'):
        pytest_flops.count(Net(body), X)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_what_the_model_sees(device):
    def body(layer, x):
        y, made = layer(x), torch.ones(3)
        for tensor in (x, y, layer.weight, made.cuda(), y.cpu().to(x.device), made.to(y)):
            assert (tensor.device, tensor.get_device()) == (torch.device("cuda:0"), 0)
            assert (tensor.is_cuda, tensor.is_cpu) == (True, False)
        for tensor in (made, made + 1, y.cpu(), y.to("cpu").half()[0]):
            assert (tensor.device.type, tensor.is_cuda) == ("cpu", False)
        return layer(y) if torch.cuda.is_available() else y

    report = pytest_flops.count.using(device="cuda")(Net(body, device), X)
    assert report.matmul.forward == 2 * PRODUCT


@pytest.mark.parametrize("read", [lambda y: y.cpu(), lambda y: y.cpu()[0, 0].item()])
def test_a_copy_to_the_host_is_one_sync(on_gpu, read):
    def body(layer, x):
        y = layer(x)
        read(y.detach())
        return y

    assert on_gpu(Net(body), X).host_syncs == 1


@pytest.mark.parametrize(("dtype", "name"), [(None, "float16"), (torch.bfloat16, "bfloat16")])
def test_autocast(on_gpu, dtype, name):
    def body(layer, x):
        with torch.autocast("cuda", dtype):
            assert torch.is_autocast_enabled()
            y = layer(x)
            assert y.dtype == torch.get_autocast_dtype("cuda")
            with torch.autocast(x.device.type, enabled=False):
                return layer(y.float())

    report = on_gpu.using(backward=False)(Net(body), X)
    assert report.matmul_by_dtype == {name: PRODUCT, "float32": PRODUCT}


def test_autocast_follows_the_lists_of_cuda(on_gpu):
    def body(layer, x):
        with torch.autocast("cuda", torch.bfloat16):
            y = layer(x)
            wide = y.softmax(-1), F.layer_norm(y, (16,)), y**2, y.sum(), y.exp(), y.norm()
            narrow = y.relu(), torch.mv(x, x[0]), F.pad(y, (1, 1), "reflect")
        assert {tensor.dtype for tensor in wide} == {torch.float32}
        assert {tensor.dtype for tensor in narrow} == {torch.bfloat16}
        return y

    assert on_gpu(Net(body), X).matmul.backward == PRODUCT


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_autocast_without_the_option_is_pointed_out():
    def body(layer, x):
        with torch.autocast("cuda"):
            return layer(x)

    assert 'device="cuda"' in str(pytest_flops.count(Net(body), X))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_sees_the_gpu_again(on_gpu, reentrant):
    def block(layer, x):
        assert x.is_cuda
        return layer(x + torch.ones(16, device=x.device)).softmax(-1)

    def body(layer, x):
        with torch.autocast("cuda", torch.bfloat16):
            return checkpoint(block, layer, layer(x), use_reentrant=reentrant)

    report = on_gpu(Net(body), X)
    assert report.matmul.recompute == PRODUCT
    assert list(report.matmul_by_dtype) == ["bfloat16"]


def test_a_function_sees_the_gpu_in_both_passes(on_gpu):
    class Scale(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            assert x.dtype == torch.float32
            return x * 2

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, gradient):
            assert gradient.device.type == "cuda"
            return gradient @ torch.eye(16, device="cuda")

    def body(layer, x):
        with torch.autocast("cuda"):
            return Scale.apply(layer(x))

    assert on_gpu(Net(body), X).matmul.backward == 2 * PRODUCT


def test_watch():
    model = Net(on_a_stream)
    with pytest_flops.count.using(device="cuda").watch(model) as watched:
        model(torch.ones(4, 16).cuda()).sum().backward()
    report = watched.report
    assert (report.matmul.forward, report.matmul.backward) == (PRODUCT, PRODUCT)


@functools.cache
def has_gpu():
    return torch.cuda.is_available()


def test_nothing_stays_patched():
    def body(layer, x):
        with torch.autocast("cuda"):
            raise ZeroDivisionError(has_gpu())

    pytest_flops.count(nn.Linear(16, 16), X)  # PyTorch patches itself when it is first used
    owners = torch, torch.Tensor, torch.cuda, torch.cuda.nvtx, torch.cuda.device, torch.autocast
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(ZeroDivisionError, match="True"):
        pytest_flops.count.using(device="cuda")(Net(body), X)
    assert [dict(vars(owner)) for owner in owners] == before
    assert not has_gpu()
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert torch.get_autocast_dtype("cpu") == torch.bfloat16


def test_dtypes_that_only_a_gpu_has_kernels_for(on_gpu):
    def body(layer, x):
        counts = torch.histc(torch.tensor([0, 1, 1], device=x.device).int(), bins=2, max=1)
        assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 2])
        return F.avg_pool3d(layer(x).half()[None, None], 1)

    assert on_gpu(Net(body), X).matmul.total == 2 * PRODUCT


def test_mixed_dtypes_are_still_an_error(on_gpu):
    with pytest.raises(RuntimeError, match="dtype|type"):
        on_gpu.using(execute="always")(Net(lambda layer, x: layer(x.half())), X)


def test_the_accelerator_is_the_gpu(on_gpu):
    def body(layer, x):
        assert torch.accelerator.is_available()
        torch.accelerator.synchronize()
        y = layer(x.to(torch.accelerator.current_accelerator()))
        assert y.is_cuda
        return y

    assert on_gpu(Net(body), X).matmul.total == 2 * PRODUCT

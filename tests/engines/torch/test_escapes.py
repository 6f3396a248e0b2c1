"""Work that leaves PyTorch is listed, and merely looking at values is not."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import pytest_flops
from pytest_flops import Cost, UncountedWarning, spec
from tests.engines.torch.reference import needs_torchscript

np = pytest.importorskip("numpy")
X = spec(4, 16)
TABLE = np.ones((16, 16), "float32")


class After(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.table = body, np.arange(16, dtype="float32")
        self.register_buffer("steps", torch.zeros(1))

    def forward(self, y):
        return self.body(self, y.detach())


def net(body, bias=True):
    return nn.Sequential(nn.Linear(16, 16, bias=bias), After(body))


def into_a_buffer(module, y):
    out = torch.zeros(4, 16)
    np.matmul(y.numpy(), TABLE, out=out.numpy())
    return out


def through_pointers(module, y):
    out = torch.empty(4, 16)
    ctypes.memmove(out.data_ptr(), y.data_ptr(), y.nbytes)
    return out


def through_storages(module, y):
    out = torch.empty(4, 16)
    ctypes.memmove(out.untyped_storage().data_ptr(), y.untyped_storage().data_ptr(), y.nbytes)
    return out


def in_place(module, y):
    y.numpy()[:] += 1
    return y.relu_()


WORK = {
    "from_numpy": lambda m, y: torch.from_numpy(y.numpy() @ TABLE),
    "tensor": lambda m, y: torch.tensor(np.asarray(y) @ TABLE),
    "dlpack": lambda m, y: torch.from_dlpack(np.from_dlpack(y) @ TABLE),
    "python": lambda m, y: torch.tensor([sum(row) for row in y.tolist()]),
    "array_output": lambda m, y: {"scores": y.numpy() @ TABLE},
    "number_output": lambda m, y: float((y.numpy() @ TABLE).sum()),
    "buffer": into_a_buffer,
    "pointers": through_pointers,
    "storages": through_storages,
    "in_place": in_place,
}
NO_WORK = {
    "logged": lambda m, y: (y.numpy().mean(), y.tolist(), y * torch.tensor(2.0))[-1],
    "then_a_table": lambda m, y: (y.numpy(), y + torch.from_numpy(m.table))[-1],
    "then_in_place": lambda m, y: (y.numpy(), y.add_(1), y * 2)[-1],
    "aligned": lambda m, y: y * 2 if y.data_ptr() % 16 == 0 else y,
    "round_trip": lambda m, y: torch.from_numpy(y.numpy()) * 2,
    "array_output": lambda m, y: y.cpu().numpy()[0],
    "copied_output": lambda m, y: y.numpy().astype("float64"),
    "list_output": lambda m, y: y.tolist(),
    "constants": lambda m, y: y @ torch.from_numpy(TABLE * 2),
}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", WORK)
def test_work_outside_is_listed(count, name, bias):
    with pytest.warns(UncountedWarning, match="outside PyTorch"):
        report = count.using(backward=False)(net(WORK[name], bias), X)
    assert [item.module for item in report.uncounted] == ["1"]


@pytest.mark.parametrize("name", NO_WORK)
def test_looking_at_values_is_no_work(count, name):
    assert not count.using(backward=False)(net(NO_WORK[name]), X).uncounted


@pytest.mark.parametrize("name", ["from_numpy", "buffer", "in_place", "array_output"])
def test_a_declared_cost_covers_it(count, name):
    counter = count.using(backward=False, costs={After: lambda module, y: Cost(other=5)})
    report = counter(net(WORK[name]), X)
    assert (report["1"].forward, len(report.uncounted)) == (5, 0)


def test_watch_lists_the_models_work_and_not_the_loops():
    def loop(model):
        with pytest_flops.count.watch(model) as watched:
            for _ in range(2):
                model(torch.from_numpy(np.ones((4, 16), "float32"))).numpy()
        return watched.report

    assert not loop(net(NO_WORK["logged"])).uncounted
    with pytest.warns(UncountedWarning, match="NumPy in 1"):
        loop(net(WORK["from_numpy"]))


def test_a_write_through_numpy_is_undone(count):
    def body(module, y):
        module.steps.numpy()[0] += 1
        return y

    model = net(body)
    assert not count.using(backward=False)(model, X).uncounted
    assert model[1].steps.item() == 0


@pytest.mark.parametrize(
    "reach",
    [
        lambda y: y.data_ptr(),
        lambda y: getattr(y, "const_data_ptr", y.data_ptr)(),
        lambda y: y.untyped_storage().data_ptr(),
        lambda y: torch._C.TensorBase.data_ptr(y),
        lambda y: torch.from_dlpack(torch.utils.dlpack.to_dlpack(y)).data_ptr(),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest_flops.UncountedWarning")
def test_an_address_is_never_null(reach):
    addresses = []
    pytest_flops.count.using(backward=False)(net(lambda m, y: addresses.append(reach(y))), X)
    assert addresses
    assert all(addresses)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize(
    "reach",
    [
        lambda y: y.untyped_storage()[0],
        lambda y: y.storage().tolist(),
        lambda y: torch.empty(0).set_(y.untyped_storage()),
        lambda y: y.detach().share_memory_(),
        lambda y: y.as_subclass(Tagged),
        lambda y: torch.utils.dlpack.to_dlpack(y.detach()),
    ],
)
def test_other_ways_to_a_tensors_memory_get_real_memory(reach):
    report = pytest_flops.count(net(lambda m, y: (reach(y), y)[1]), X)
    assert (report.executed, report.uncounted) == (True, [])


def in_a_thread(m, y):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: y @ y.T).result()


@pytest.mark.parametrize(
    "work",
    [in_a_thread, lambda m, y: y.detach().apply_(abs), lambda m, y: y.detach().map_(y, max)],
)
def test_work_that_only_a_weightless_tensor_notices_is_listed(work):
    with pytest.warns(UncountedWarning, match="in 1: it runs in compiled code or in another"):
        pytest_flops.count(net(work), X)


@needs_torchscript
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_torchscript_nodes_with_their_own_kernels_are_listed(count):
    convolution = torch.jit.script(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval())
    model = nn.Sequential(torch.jit.optimize_for_inference(convolution))
    with pytest.warns(UncountedWarning, match="mkldnn_convolution"):
        count.using(backward=False)(model, spec(1, 3, 6, 6))

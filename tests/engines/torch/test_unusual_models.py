"""What plain PyTorch can run can be counted, and is never a silent zero."""

import collections
import functools
import subprocess
import sys
import textwrap
import threading
import types

import pytest
import torch
from torch import nn

import pytest_flops
from pytest_flops import FlopsError, spec
from tests.engines.sizes import ROWS, WIDTH, U, X, matmul
from tests.engines.torch.reference import Call, linear, needs_torchscript


def test_a_long_loops_graph_does_not_overflow_the_stack():
    # A small stack stands for a long loop. The graph of `watch` dies after its block.
    script = """
        import threading, torch
        from pytest_flops import count, spec

        class Loop(torch.nn.Linear):
            def forward(self, x):
                x = super().forward(x)
                for _ in range(25_000):
                    x = x.neg()
                return x

        def main():
            model = Loop(2, 2)
            count(model, spec(2))
            with count.watch(model):
                loss = model(torch.ones(2)).sum()
                loss.backward()
            del loss
            print("survived")

        threading.stack_size(4 << 20)
        threading.Thread(target=main).start()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "survived\n"), done.stderr


def test_300_levels_of_nesting(count):
    model = functools.reduce(lambda inner, _: nn.Sequential(inner), range(300), linear())
    limit = sys.getrecursionlimit()
    assert matmul(count(model, X)[".".join("0" * 300)]) == (U, U)
    assert sys.getrecursionlimit() == limit


def test_a_count_in_a_thread_that_a_watch_waits_for():
    reports = []
    thread = threading.Thread(target=lambda: reports.append(pytest_flops.count(linear(), X)))
    model = linear()
    with pytest_flops.count.watch(model) as watched:
        thread.start()
        thread.join(60)
        model(torch.ones(2 * ROWS, WIDTH))
    assert (matmul(reports[0]), watched.report.matmul.forward) == ((U, U), 2 * U)


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_frozen_torchscript_keeps_its_weights(count):
    model = torch.jit.freeze(torch.jit.script(nn.Sequential(linear(), nn.ReLU()).eval()))
    report = count(model, X)
    assert (report.matmul.forward, report.params) == (U, WIDTH**2)
    assert (report.weight_bytes, report.trainable_params) == (4 * WIDTH**2, 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dtype", "size"), [(torch.qint8, 1), (torch.float16, 2)])
@pytest.mark.parametrize(("layer", "matrices"), [(nn.Linear, 1), (nn.GRU, 6), (nn.LSTM, 8)])
def test_quantized_weights(count, layer, matrices, dtype, size):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer(WIDTH, WIDTH)), dtype=dtype)
    report = count(model, spec(1, ROWS, WIDTH))
    assert (report.matmul.forward, report.params) == (matrices * U, matrices * (WIDTH + 1) * WIDTH)
    assert report.weight_bytes == matrices * (size * WIDTH + 4) * WIDTH


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_unpacks_its_quantized_weight(count):
    layer = torch.ao.quantization.quantize_dynamic(nn.Sequential(linear()))[0]
    model = Call(lambda m, x: x @ m.layer.weight().dequantize(), layer=layer)
    assert count(model, X).matmul.forward == U


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_output(count, layout):
    model = Call(lambda m, x: m.layer(x).to_sparse(layout=layout), layer=linear())
    assert matmul(count(model, torch.ones(ROWS, WIDTH))) == (U, U)


class CachedOutput:
    """Only its name is a cache's."""

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "box",
    [
        CachedOutput,
        lambda y: {"y": y}.values(),
        lambda y: {"y": y}.items(),
        lambda y: collections.deque([y]),
        lambda y: collections.UserList([y]),
        lambda y: collections.ChainMap({"y": y}),
        lambda y: types.MappingProxyType({"y": y}),
        lambda y: {y},
    ],
)
def test_outputs_in_any_container_get_a_gradient(count, box):
    assert matmul(count(Call(lambda m, x: box(m.layer(x)), layer=linear()), X)) == (U, U)


@pytest.mark.parametrize(
    "box", [collections.UserDict, collections.ChainMap, types.MappingProxyType]
)
def test_arguments_in_any_mapping(count, box):
    model = Call(lambda m, batch: m.layer(batch["x"]), layer=linear())
    assert matmul(count(model, box({"x": X}))) == (U, U)


def stream(model, x):
    yield model.layer(x)


async def later(model, x):
    return model.layer(x)


@pytest.mark.parametrize("forward", [stream, later, lambda m, x: map(m.layer, [x])])
def test_outputs_that_were_never_produced_are_refused(count, forward):
    with pytest.raises(FlopsError, match="only when its items are asked for"):
        count(Call(forward, layer=linear()), X)


def test_an_output_without_a_gradient_gets_a_note(count):
    report = count(Call(lambda m, x: m.layer(x).detach(), layer=linear()), X)
    assert any("No output depends on a trainable weight" in note for note in report.remarks)


def test_real_values_have_a_total_limit():
    masks = []

    def forward(self, x):
        masks.append(torch.ones(2048, 2048).tril())  # 16 MiB
        return self.layer(x) * masks[-1]

    layers = (Call(forward, layer=nn.Linear(2048, 2048, device="meta")) for _ in range(32))
    report = pytest_flops.count(nn.Sequential(*layers), spec(2048, 2048))
    assert report.matmul.forward == 32 * 2 * 2048**3
    assert sum(mask.nbytes for mask in masks if type(mask) is torch.Tensor) <= 256 << 20

"""Which modules get a row, and under which path."""

import types

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import pytest_flops
from tests.engines.sizes import ROWS, WIDTH, U, X, matmul
from tests.engines.torch.reference import linear


def block():
    return nn.Sequential(linear(), nn.Tanh())


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, torch.compile])
def test_a_wrapper_adds_no_segment(count, wrap):
    plain = count(nn.Sequential(block(), block()), X)
    wrapped = count(nn.Sequential(wrap(block()), wrap(block())), X)
    assert list(wrapped.modules) == list(plain.modules)
    assert (wrapped["1.0"].matmul.forward, wrapped["1"].calls) == (U, 1)


def test_a_path_with_the_wrappers_segment_still_works(count):
    report = count(nn.Sequential(checkpoint_wrapper(block())), X)
    assert report["0._checkpoint_wrapped_module.0"].matmul.forward == U


def test_a_loss_function_has_the_rows_of_its_model(count):
    report = count(lambda model, x: model(x).square().mean(), nn.Sequential(block(), block()), X)
    assert [matmul(report[path]) for path in ("0.0", "1.0")] == [(U, U), (U, 2 * U)]


def test_the_models_of_a_function_are_named_after_its_arguments(count):
    def distill(student, teacher, x):
        return (student(x) - teacher(x)).square().mean()

    report = count(distill, block(), block().requires_grad_(False), X)
    assert [matmul(report[path]) for path in ("student.0", "teacher.0")] == [(U, U), (U, 0)]


def test_watching_an_object_that_holds_modules():
    pipeline = types.SimpleNamespace(encoder=block(), decoder=block(), steps=3)
    with pytest_flops.count.watch(pipeline) as watched, torch.no_grad():
        x = pipeline.encoder(torch.ones(ROWS, WIDTH))
        for _ in range(pipeline.steps):
            x = pipeline.decoder(x)
    report = watched.report
    assert [report[path].matmul.forward for path in ("encoder.0", "decoder.0")] == [U, 3 * U]
    assert report.params == 2 * WIDTH**2

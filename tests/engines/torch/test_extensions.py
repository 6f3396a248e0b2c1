"""A real C++ extension, which reaches a tensor's memory in each way that ATen offers."""

import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from torch import nn

import pytest_flops
from pytest_flops import Cost, FlopsError, UncountedWarning, spec

SOURCE = """
#include <ATen/core/Tensor.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/utils/pybind.h>
static at::Tensor twice(at::Tensor a, const void* x) {
  auto out = at::zeros(a.sizes(), a.options());
  float* y = out.data_ptr<float>();
  for (long i = 0; i < a.numel(); i++) y[i] = 2 * static_cast<const float*>(x)[i];
  return out;
}
PYBIND11_MODULE(flops_kernels, m) {
  m.def("typed", [](at::Tensor a) { return twice(a, a.data_ptr<float>()); });
  m.def("untyped", [](at::Tensor a) { return twice(a, a.data_ptr()); });
  m.def("constant", [](at::Tensor a) { a = a.clone(); return twice(a, a.const_data_ptr()); });
  m.def("in_place", [](at::Tensor a) { a.data_ptr<float>()[0] += 1; return a; });
  m.def("operators", [](at::Tensor a) { return a.mm(a.t()); });
}
"""
X = spec(4, 16)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    if shutil.which("g++") is None or sys.platform != "linux":
        pytest.skip("needs g++ on Linux")
    folder, home = tmp_path_factory.mktemp("extension"), Path(torch.__file__).parent
    source, built = folder / "kernels.cpp", folder / "flops_kernels.so"
    source.write_text(SOURCE)
    paths = f"-I{home / 'include'}", f"-I{sysconfig.get_path('include')}", f"-L{home / 'lib'}"
    libraries = "-ltorch_python", "-ltorch_cpu", "-lc10"
    command = "g++", "-std=c++20", "-shared", "-fPIC", source, "-o", built, *paths, *libraries
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        pytest.skip(f"the extension does not build here: {done.stderr[-200:]}")
    module = importlib.util.module_from_spec(
        found := importlib.util.spec_from_file_location("flops_kernels", built)
    )
    found.loader.exec_module(module)
    sys.modules["flops_kernels"] = module
    yield module
    del sys.modules["flops_kernels"]


class Net(nn.Linear):
    def __init__(self, kernels, name, device="cpu"):
        super().__init__(16, 16, bias=False, device=device)
        self.kernel = lambda y: getattr(kernels, name)(y)

    def forward(self, x):
        y = super().forward(x)
        return y, self.kernel(y)


@pytest.mark.parametrize("name", ["typed", "untyped", "constant", "in_place"])
def test_work_on_raw_memory_is_listed(count, kernels, name):
    before = dict(vars(kernels))
    with pytest.warns(UncountedWarning):
        report = count(Net(kernels, name), X)
    assert [item.op for item in report.uncounted] == [f"flops_kernels.{name}"]
    assert vars(kernels) == before


def test_an_extension_made_of_operators_is_counted(kernels):
    report = pytest_flops.count(Net(kernels, "operators", "meta"), X)
    assert report.matmul.forward == 2 * 4 * 16 * (16 + 4)
    assert not report.uncounted


def test_a_model_without_weights_gets_an_error_and_no_null_pointer(kernels):
    with pytest.raises(FlopsError, match="register_cost"):
        pytest_flops.count(Net(kernels, "untyped", "meta"), X)
    with pytest.warns(UncountedWarning, match="constant"):
        pytest_flops.count(Net(kernels, "constant", "meta"), X)


def test_a_declared_cost_covers_it(kernels):
    costs = {"flops_kernels.typed": lambda y: Cost(other=5, outputs=y, saves=[])}
    report = pytest_flops.count.using(costs=costs, backward=False)(Net(kernels, "typed", "meta"), X)
    assert report.forward == 2 * 4 * 16 * 16 + 5
    assert not report.uncounted


def test_a_function_that_a_module_holds_is_followed(kernels):
    model = Net(kernels, "typed")
    model.kernel = function = kernels.typed
    with pytest.warns(UncountedWarning, match="typed"):
        pytest_flops.count(model, X)
    assert model.kernel is function

"""`count`'s own errors, and the report, whatever frameworks are installed."""

import json
import sys
import types

import pytest

import pytest_flops
from pytest_flops import FlopsError, count, spec
from tests import fake_engine


def test_the_public_names():
    classes = ["Cost", "Device", "FlopsError", "Report", "UncountedWarning"]
    functions = ["count", "fake_device", "fake_mesh", "register_cost", "spec"]
    assert pytest_flops.__all__ == [*classes, *functions]


@pytest.mark.parametrize(
    ("model", "said"), [(42, "int is no model"), (None, "no model"), (dict, "is a class")]
)
def test_what_is_no_model(model, said):
    with pytest.raises(FlopsError, match=said):
        count(model, spec(1))


@pytest.mark.parametrize(("framework", "extra"), [("torch", "torch"), ("jax", "flax")])
def test_a_missing_or_old_framework(monkeypatch, framework, extra):
    monkeypatch.setitem(sys.modules, framework, None)
    with pytest.raises(FlopsError, match=f"needs {framework}.*`{extra}` extra"):
        count.using(framework=framework)(abs, spec(1))
    monkeypatch.setitem(sys.modules, framework, types.SimpleNamespace(__version__="0.4.1"))
    with pytest.raises(
        FlopsError, match=f"0.4.1 is installed.*pip install --upgrade '{framework}>="
    ):
        count.using(framework=framework)(abs, spec(1))


@pytest.mark.parametrize(
    ("module", "said"), [(None, "Neither PyTorch nor JAX"), (sys, "Say which")]
)
def test_a_function_of_specs_alone(monkeypatch, module, said):
    for framework in ("torch", "jax"):
        monkeypatch.setitem(sys.modules, framework, module)
    with pytest.raises(FlopsError, match=said):
        count(lambda x: x @ x, spec(2, 2))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"backwards": False}, "Did you mean 'backward'"),
        ({"execute": True}, "'auto' or 'never'"),
        ({"dims": {"seq": 0}}, "1 or more"),
    ],
)
def test_bad_options(options, said):
    with pytest.raises(FlopsError, match=said):
        count.using(**options)


def test_the_report(monkeypatch):
    fake_engine.install(monkeypatch)
    report = count({"body": 1, "body.a": 10, "body.b": (100, 7, 5)}, other=1000)
    body = report["body"]
    assert (report.forward, report.matmul.forward, report.own.forward) == (1111, 111, 1000)
    assert (body.backward, body.recompute, body.total, body.own.matmul.total) == (34, 5, 145, 3)
    assert list(report.modules) == ["", "body", "body.a", "body.b"]
    assert json.loads(json.dumps(report.to_dict()))["modules"]["body.b"]["recompute"] == 5
    assert ("body.a" in str(report), "body.a" in report.table(depth=1)) == (True, False)
    with pytest.raises(KeyError, match="Did you mean 'body'"):
        report["bodi"]

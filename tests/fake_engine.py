"""A framework-free engine, so that the gate's tests can dictate every figure.

This file is also copied into each test project as its conftest.py.
"""

import contextlib
import importlib
import types

import pytest

from pytest_flops.core.formulas import Work
from pytest_flops.core.tree import Phase, Tree, Uncounted


def tree_of(
    modules, *inputs, other=0, backward=2, params=10, kinds=None, hidden=(), unruled=(), **fields
):
    """`modules` gives each path's own matmul FLOPs, as forward or as (forward, backward)."""
    tree = Tree("fake", arguments=inputs, has_backward=backward is not None, **fields)
    tree.root.weights["all"] = params, True
    tree.root.charge("add", Phase.FORWARD, Work(other=other))
    for path, figure in modules.items():
        node = tree.node(path, (kinds or {}).get(path, "Layer"))
        passes = figure if isinstance(figure, tuple) else (figure, figure * (backward or 0))
        for phase, flops in zip(Phase, passes, strict=False):
            node.charge("mm", phase, Work(flops))
    tree.uncounted += [Uncounted(op, "", "it is hidden", target=repr(op)) for op in hidden]
    tree.uncounted += [Uncounted(op, "", "it has no rule", hidden=False) for op in unruled]
    return tree.close()


def _count(model, args, kwargs, options):
    modules = model(**options.dims) if callable(model) else model
    return tree_of(modules, *(spec.sized(options.dims) for spec in args), **kwargs)


def install(monkeypatch):
    engine = types.SimpleNamespace(count=_count, ambient_state=lambda: contextlib.nullcontext)
    monkeypatch.setattr(
        importlib.import_module("pytest_flops.counting"), "choose", lambda *arguments: engine
    )


@pytest.fixture(autouse=True)
def fake_engine(monkeypatch):
    install(monkeypatch)

"""A framework-free engine, so that the gate's tests can dictate every figure.

This file is also copied into each test project as its conftest.py.
"""

import contextlib
import importlib
import types

import pytest

from pytest_flops.meters.stream import Stream
from pytest_flops.model.operation import Operation, Phase, Work
from pytest_flops.model.tree import Tree, Uncounted


def tree_of(
    modules, *inputs, other=0, backward=2, params=10, kinds=None, hidden=(), unruled=(), **fields
):
    """`modules` gives each path's own matmul FLOPs, as forward or as (forward, backward)."""
    tree = Tree("fake", arguments=inputs, has_backward=backward is not None, **fields)
    stream = Stream(tree)
    tree.root.hold("all", params, 4 * params)
    stream.emit(Operation("add", work=Work(other=other)), tree.root, Phase.FORWARD)
    for path, figure in modules.items():
        node = tree.node(path, (kinds or {}).get(path, "Layer"))
        passes = figure if isinstance(figure, tuple) else (figure, figure * (backward or 0))
        for phase, flops in zip(Phase, passes, strict=False):
            stream.emit(Operation("mm", work=Work(flops)), node, phase)
    tree.uncounted += [Uncounted(op, "", "it is hidden", target=repr(op)) for op in hidden]
    tree.uncounted += [Uncounted(op, "", "it has no rule", hidden=False) for op in unruled]
    return stream.close()


def _count(model, args, kwargs, options):
    modules = model(**options.dims) if callable(model) else model
    return tree_of(modules, *(spec.sized(options.dims) for spec in args), **kwargs)


def install(monkeypatch):
    engine = types.SimpleNamespace(count=_count, ambient_state=lambda: contextlib.nullcontext)
    monkeypatch.setattr(
        importlib.import_module("pytest_flops.api.counting"), "choose", lambda *arguments: engine
    )


@pytest.fixture(autouse=True)
def fake_engine(monkeypatch):
    install(monkeypatch)

"""A framework-free engine, so that the gate's tests can dictate every figure.

This file is also copied into each test project as its conftest.py.
"""

import contextlib
import importlib
import types

import pytest

from pytest_flops.meters.stream import Stream
from pytest_flops.model.operation import Operation, Phase, Work
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.tree import Tree, Uncounted


def tree_of(
    modules,
    *inputs,
    other=0,
    backward=2,
    params=10,
    kinds=None,
    hidden=(),
    unruled=(),
    dtype="float32",
    devices=1,
    weights=None,
    saves=None,
    runs=None,
    redoes=None,
    **fields,
):
    """`modules` gives each path's own matmul FLOPs, as forward or as (forward, backward).

    `devices` share those products. The others are by path too: `weights` has the arguments of
    `Node.hold`, `saves` activation bytes, `redoes` recomputed FLOPs, and `runs` the fields of
    more operations.
    """
    tree = Tree("fake", arguments=inputs, has_backward=backward is not None, **fields)
    stream = Stream(tree)

    def product(flops):
        return Operation("mm", (), (), Work(flops), Work(flops // devices), dtype)

    tree.root.hold("all", params, 4 * params)
    stream.emit(Operation("add", work=Work(other=other)), tree.root, Phase.FORWARD)
    for path, figure in modules.items():
        node = tree.node(path, (kinds or {}).get(path, "Layer"))
        passes = figure if isinstance(figure, tuple) else (figure, figure * (backward or 0))
        for phase, flops in zip(Phase, passes, strict=False):
            stream.emit(product(flops), node, phase)
    for path, flops in (redoes or {}).items():
        stream.emit(product(flops), tree.node(path), Phase.RECOMPUTE)
    for path, weight in (weights or {}).items():
        tree.node(path).hold(path, *weight)
        stream.memory.existing(weight[1], MemoryKind.WEIGHTS)
    for path, nbytes in (saves or {}).items():
        block = stream.memory.allocate(nbytes, tree.node(path), Phase.FORWARD)
        stream.keep_for_backward(tree.node(path), nbytes, block)
    for path, operations in (runs or {}).items():
        for given in operations:
            stream.emit(Operation(**{"name": "op", **given}), tree.node(path), Phase.FORWARD)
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

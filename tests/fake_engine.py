"""A framework-free engine, so that the gate's tests can dictate every figure.

This file is also copied into each test project as its conftest.py.
"""

import contextlib
import importlib
import types

import pytest

from pytest_flops.gate.attribution import ancestors
from pytest_flops.meters.measure import measure
from pytest_flops.model.operation import Operation, Phase, Work
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.trace import BackwardEnd, BackwardStart, OpCall, Trace
from pytest_flops.model.tree import Tree, Uncounted

_ESTIMATES = ("seconds", "slowdowns", "reserved_bytes")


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
    sets=None,
    **fields,
):
    """`modules` gives each path's own matmul FLOPs, as forward or as (forward, backward).

    `devices` share those products. The others are by path too: `weights` has the arguments of
    `Node.hold`, `saves` activation bytes, `redoes` recomputed FLOPs, and `runs` the fields of
    more operations. `sets` dictates figures that a device's passes would work out.
    """
    tree = Tree("fake", arguments=inputs, has_backward=backward is not None, **fields)
    trace = Trace(tree)

    def emit(operation, path, phase=Phase.FORWARD, **more):
        trace.events.append(OpCall(operation, tree.node(path), phase, **more))

    def product(flops):
        return Operation("mm", (), (), Work(flops), Work(flops // devices), dtype)

    tree.root.hold("all", params, 4 * params)
    emit(Operation("add", work=Work(other=other)), "")
    for path, figure in modules.items():
        tree.node(path, (kinds or {}).get(path, "Layer"))
        passes = figure if isinstance(figure, tuple) else (figure, figure * (backward or 0))
        for phase, flops in zip(Phase, passes, strict=False):
            emit(product(flops), path, phase)
    for path, flops in (redoes or {}).items():
        emit(product(flops), path, Phase.RECOMPUTE)
    for path, weight in (weights or {}).items():
        tree.node(path).hold(path, *weight)
        trace.existing(weight[1], MemoryKind.WEIGHTS)
    for path, operations in (runs or {}).items():
        for given in operations:
            emit(Operation(**{"name": "op", **given}), path)
    saved = [
        trace.allocate(nbytes, tree.node(path), Phase.FORWARD)
        for path, nbytes in (saves or {}).items()
    ]
    trace.events.append(BackwardStart())
    for block in saved:
        trace.free(block)
    trace.events.append(BackwardEnd())
    tree.uncounted += [Uncounted(op, "", "it is hidden", target=repr(op)) for op in hidden]
    tree.uncounted += [Uncounted(op, "", "it has no rule", hidden=False) for op in unruled]
    measure(trace)
    if sets is not None:
        _dictate(tree, sets)
    return tree


def _dictate(tree, sets):
    """Replace the estimates of time and reserved memory, so that no test rests on their fit."""
    for node in tree.nodes.values():
        for figures in (node.own, node.whole):
            for name in [name for name in figures if name.startswith(_ESTIMATES)]:
                del figures[name]
    for name in _ESTIMATES:
        tree.unknown.pop(name, None)
    for path, figures in sets.items():
        for name, figure in figures.items():
            for key in {name, name.partition(".")[0]}:
                tree.nodes[path].own[key] = tree.nodes[path].own.get(key, 0) + figure
                for above in {path, *ancestors(path)}:
                    tree.nodes[above].whole[key] = tree.nodes[above].whole.get(key, 0) + figure


def _count(model, args, kwargs, options):
    modules = model(**options.dims) if callable(model) else model
    inputs = (spec.sized(options.dims) for spec in args)
    return tree_of(modules, *inputs, device=options.named_device, **kwargs)


def install(monkeypatch):
    engine = types.SimpleNamespace(count=_count, ambient_state=lambda: contextlib.nullcontext)
    monkeypatch.setattr(
        importlib.import_module("pytest_flops.api.counting"), "choose", lambda *arguments: engine
    )


@pytest.fixture(autouse=True)
def fake_engine(monkeypatch):
    install(monkeypatch)

"""Running a model's Python code once, on tracers, to get its forward jaxpr."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Literal

from pytest_flops.common import nest
from pytest_flops.engines.jax import compat, marks
from pytest_flops.engines.jax.adapters.interface import Adapter, Arguments
from pytest_flops.engines.jax.arguments import (
    ARRAYS,
    Packed,
    arrays_in,
    is_inexact,
    is_nnx,
    specs_as_zeros,
    specs_in,
)
from pytest_flops.engines.jax.session import Session
from pytest_flops.model.options import bad_loss, bound_method, setup_result
from pytest_flops.model.spec import describe


@dataclass
class Trace:
    jaxpr: Any
    consts: list[Any]
    is_result: list[bool]  # for each output: the model returned it, or stored it
    is_differentiated: list[bool]  # for each output
    needs_gradient: list[bool]  # for each input


def trace(session: Session, adapter: Adapter, arguments: Arguments) -> Trace:
    __tracebackhide__ = True
    packed = Packed((adapter.begin(session, arguments), arguments), session.options.dims)
    call = _Call(session, adapter)

    def run(*tracers: Any) -> list[Any]:
        __tracebackhide__ = True
        held, call.arguments = packed.rebuilt(tracers)
        adapter.run(held, call.arguments, call)
        given = set(map(id, tracers))
        call.results += [array for array in _traced(adapter.state) if id(array) not in given]
        call.sources += _traced(adapter.parameters)
        return [*call.results, *call.targets, *call.sources]

    closed = jax.make_jaxpr(run)(*packed.arrays)
    jaxpr = compat.opened(closed)
    if session.options.setup is not None:
        jaxpr = _without_setup(jaxpr)
    results, targets, sources = len(call.results), len(call.targets), len(call.sources)
    wanted = {var for var in jaxpr.outvars[results + targets :] if not isinstance(var, Literal)}
    return Trace(
        jaxpr,
        list(closed.consts),
        is_result=[True] * results + [False] * (targets + sources),
        is_differentiated=[False] * results + [True] * targets + [False] * sources,
        needs_gradient=[var in wanted for var in jaxpr.invars],
    )


def _traced(arrays: Any) -> list[Any]:
    return [array for array in arrays if isinstance(array, compat.Tracer)]


class _Call:
    """Setup, the counted call and the loss, for an adapter to run on its model."""

    arguments: Arguments

    def __init__(self, session: Session, adapter: Adapter) -> None:
        self._session = session
        self._adapter = adapter
        self.results: list[Any] = []
        self.targets: list[Any] = []  # what gets a gradient
        self.sources: list[Any] = []  # what the gradient is for

    def __call__(self, model: Any) -> None:
        __tracebackhide__ = True
        options, tree = self._session.options, self._session.tree
        args, kwargs = self.arguments
        tree.arguments = specs_in(self._adapter.inputs((args, kwargs)))
        if options.setup is not None:
            with jax.named_scope(marks.SETUP):
                returned = setup_result(options.setup(model, *args, **kwargs))
                args, kwargs = specs_as_zeros(returned, options.dims)
            tree.arguments += specs_in(self._adapter.inputs((args, kwargs)))
        labelled = {str(position): arg for position, arg in enumerate(args)}
        labelled |= {repr(name): arg for name, arg in kwargs.items()}
        before = {label: list(arrays_in(arg)) for label, arg in labelled.items()}
        inputs = [array for arrays in before.values() for array in arrays]
        if options.input_grads:
            self.sources = _traced(filter(is_inexact, inputs))

        output = bound_method(model, options.method)(*args, **kwargs)

        tree.root.inputs, tree.root.outputs = tuple(map(describe, inputs)), specs_in(output)
        tree.result = _as_specs(output)
        self.results = _traced(arrays_in(output))
        for label, arg in labelled.items():
            old = set(map(id, before[label]))
            try:
                stored = _traced(array for array in arrays_in(arg) if id(array) not in old)
            except ValueError:  # Equinox's State cannot be read once it has been used
                continue
            self.results += stored
            # An NNX model, optimizer or random stream is meant to be updated.
            if stored and options.setup is None and not is_nnx(arg, "Pytree"):
                tree.note_undone_change(label)
        if options.backward:
            self.targets = _traced(filter(is_inexact, self._to_differentiate(output)))

    def _to_differentiate(self, output: Any) -> Any:
        __tracebackhide__ = True
        loss = self._session.options.loss
        if loss is None:
            return arrays_in(output, without_caches=True)
        with jax.named_scope(marks.LOSS):
            value = loss(output)
        if not isinstance(value, ARRAYS) or not is_inexact(value) or value.size != 1:
            raise bad_loss(describe(value) if isinstance(value, ARRAYS) else type(value).__name__)
        return [value]


def _as_specs(output: Any) -> Any:
    """So that a report holds no tracer."""

    def is_opaque(item: Any) -> bool:
        return is_nnx(item, "Pytree", "Variable") or nest.is_cache(item)

    def convert(leaf: Any) -> Any:
        return None if is_opaque(leaf) else nest.mapped(describe, leaf, ARRAYS, nest.is_data)

    try:
        return jax.tree.map(convert, output, is_leaf=is_opaque)
    except Exception:  # a pytree class that checks its leaves
        return list(specs_in(output))


def _without_setup(jaxpr: Any) -> Any:
    """What setup computed becomes an input, so no gradient goes back through it."""
    kept, made = [], []
    for eqn in jaxpr.eqns:
        if any(entry.name == marks.SETUP for entry in compat.stack_of(eqn)):
            made.extend(eqn.outvars)
        else:
            kept.append(eqn)
    used = {id(var) for eqn in kept for var in eqn.invars} | set(map(id, jaxpr.outvars))
    return compat.with_body(jaxpr, [*jaxpr.invars, *(var for var in made if id(var) in used)], kept)

"""Running a model's Python code once, on tracers, to get its jaxpr."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax
from jax.core import Tracer
from jax.extend.core import Jaxpr, JaxprEqn, Var

from pytest_flops.common import nest
from pytest_flops.common.errors import FlopsError
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.analysis import scopes
from pytest_flops.engines.jax.arrays import ARRAYS, Array, is_inexact
from pytest_flops.engines.jax.tracing.arguments import Arguments, Packed, after_setup
from pytest_flops.engines.jax.tracing.protocol import Adapter, Role, TraceContext, Weight
from pytest_flops.engines.jax.tracing.selection import with_trainable
from pytest_flops.model.options import bad_loss, bound_method
from pytest_flops.model.spec import describe


@dataclass
class Input:
    """One input of a traced jaxpr."""

    given: Array | None  # This is the array as the user gave it, or None if `setup` made it.
    weight: Weight | None = None
    needs_gradient: bool = False


@dataclass
class TracedCall:
    """A model's call as a jaxpr, with what its inputs and outputs are."""

    jaxpr: Jaxpr
    consts: list[object]
    inputs: list[Input]
    # These include the weights that the model closes over, which are no inputs.
    weights: Sequence[Weight]
    is_result: list[bool]  # This says for each output whether the model returned or stored it.
    # This says for each output whether the backward pass starts from it.
    is_differentiated: list[bool]

    def values(self) -> list[Array | None]:
        """Return the array or spec that the user gave for each input, or None for a parameter."""
        return [
            item.given if item.weight is None or item.weight.role is Role.BUFFER else None
            for item in self.inputs
        ]


def trace(context: TraceContext, adapter: Adapter, arguments: Arguments) -> TracedCall:
    __tracebackhide__ = True
    held = adapter.begin(context, arguments)
    packed = Packed((held, arguments), context.containers, context.options.dims)
    call = _Call(context, adapter)
    positions: dict[int, int] = {}
    weights: list[Weight] = []
    kept: list[jax.Array] = []  # This keeps the ids in `positions` valid.

    def run(*tracers: jax.Array) -> list[Array]:
        __tracebackhide__ = True
        kept.extend(tracers)
        positions.update((id(tracer), index) for index, tracer in enumerate(tracers))
        held, call.arguments = packed.rebuilt(tracers)
        holdings = adapter.run(held, call.arguments, call)
        weights.extend(with_trainable(holdings.weights, context.options.trainable))
        call.results += [array for array in _traced(holdings.state) if id(array) not in positions]
        return [*call.results, *call.targets, *call.sources]

    closed = jax.make_jaxpr(run)(*packed.arrays)
    jaxpr = compat.opened(closed)
    call.finish(weights, jaxpr)
    inputs = {var: Input(given) for var, given in zip(jaxpr.invars, packed.given, strict=True)}
    for weight in weights:
        if id(weight.array) in positions:
            item = inputs[jaxpr.invars[positions[id(weight.array)]]]
            item.weight = item.weight or weight
            item.needs_gradient |= weight.role is Role.TRAINABLE and is_inexact(weight.array)
    if context.options.setup is not None:
        jaxpr = _without_setup(jaxpr, {var for var, item in inputs.items() if item.weight})
        inputs = {var: inputs.get(var) or Input(None) for var in jaxpr.invars}
    results, targets, sources = len(call.results), len(call.targets), len(call.sources)
    for var in jaxpr.outvars[results + targets :]:
        if isinstance(var, Var) and var in inputs and inputs[var].weight is None:
            inputs[var].needs_gradient = True
    return TracedCall(
        jaxpr,
        list(closed.consts),
        list(inputs.values()),
        weights,
        is_result=[True] * results + [False] * (targets + sources),
        is_differentiated=[False] * results + [True] * targets + [False] * sources,
    )


def _traced(arrays: Iterable[Array]) -> list[Array]:
    return [array for array in arrays if isinstance(array, Tracer)]


class _Call:
    """Setup, the counted call and the loss, for an adapter to run on its model."""

    arguments: Arguments

    def __init__(self, context: TraceContext, adapter: Adapter) -> None:
        self._options, self._tree = context.options, context.tree
        self._containers = context.containers
        self._adapter = adapter
        self._data: list[Array] = []  # A baseline records the shapes of these.
        self._returned = ""
        self.results: list[Array] = []
        self.targets: list[Array] = []  # The backward pass starts from these.
        self.sources: list[Array] = []  # These inputs get a gradient.

    def __call__(self, model: object) -> None:
        __tracebackhide__ = True
        options, tree, arrays_in = self._options, self._tree, self._containers.arrays_in
        args, kwargs = self.arguments
        self._data = list(arrays_in(self._adapter.inputs((args, kwargs))))
        if options.setup is not None:
            with jax.named_scope(scopes.SETUP):
                args, kwargs = after_setup(model, (args, kwargs), options)
            self._data += arrays_in(self._adapter.inputs((args, kwargs)))
        labelled = {str(position): arg for position, arg in enumerate(args)}
        labelled |= {repr(name): arg for name, arg in kwargs.items()}
        before = {label: list(arrays_in(arg)) for label, arg in labelled.items()}
        inputs = [array for arrays in before.values() for array in arrays]
        if options.input_grads:
            self.sources = _traced(filter(is_inexact, inputs))

        output = bound_method(model, options.method)(*args, **kwargs)

        if lazy := nest.unproduced(output):
            raise FlopsError(
                f"The model returned {lazy}, so its work has not been done. Count a function that "
                "runs it to the end, such as lambda *args: list(model(*args))."
            )
        arrays = list(arrays_in(output))
        tree.root.inputs = tuple(map(describe, inputs))
        tree.root.outputs = tuple(map(describe, arrays))
        tree.result = self._as_specs(output)
        if not arrays:
            self._returned = "None" if output is None else f"a {type(output).__name__}"
        self.results = _traced(arrays)
        for label, arg in labelled.items():
            self._add_stored(label, arg, before[label])
        if options.backward and not options.step:
            self.targets = _traced(filter(is_inexact, self._to_differentiate(output)))

    def _add_stored(self, label: str, argument: object, before: Sequence[Array]) -> None:
        old = set(map(id, before))
        try:
            now = _traced(self._containers.arrays_in(argument))
        except ValueError:  # Equinox's State cannot be read once it has been used.
            return
        stored = [array for array in now if id(array) not in old]
        self.results += stored
        # An NNX model, optimizer or random stream is meant to be updated.
        if stored and self._options.setup is None and not self._containers.is_mutable(argument):
            self._tree.note_undone_change(label)

    def _to_differentiate(self, output: object) -> Iterable[Array]:
        __tracebackhide__ = True
        loss = self._options.loss
        if loss is None:
            return self._containers.arrays_in(output, without_caches=True)
        with jax.named_scope(scopes.LOSS):
            value = loss(output)
        if not isinstance(value, ARRAYS) or not is_inexact(value) or value.size != 1:
            raise bad_loss(describe(value) if isinstance(value, ARRAYS) else type(value).__name__)
        return [value]

    def _as_specs(self, output: object) -> object:
        """Replace the output's arrays by specs, so that a report holds no tracer."""
        containers = self._containers

        def is_opaque(item: object) -> bool:
            return containers.is_node(item) or containers.is_variable(item) or nest.is_cache(item)

        def convert(leaf: object) -> object:
            return None if is_opaque(leaf) else nest.mapped(describe, leaf, ARRAYS, nest.is_data)

        try:
            return jax.tree.map(convert, output, is_leaf=is_opaque)
        except (TypeError, ValueError, AttributeError, AssertionError):
            return list(containers.specs_in(output))  # A pytree class has refused specs as leaves.

    def finish(self, weights: Sequence[Weight], jaxpr: Jaxpr) -> None:
        if self._returned and not self.results and not compat.has_side_effects(jaxpr):
            raise FlopsError(
                f"The model returned {self._returned}, which holds no array. JAX drops all work "
                "whose result is unused, so the count would be 0. Return what the model computes."
            )
        state = {id(weight.array) for weight in weights if weight.role is Role.OPTIMIZER_STATE}
        self._tree.arguments = tuple(describe(one) for one in self._data if id(one) not in state)
        if len(self._tree.arguments) < len(self._data):
            self._tree.arguments_with_state = tuple(map(describe, self._data))


def _without_setup(jaxpr: Jaxpr, weights: set[Var]) -> Jaxpr:
    """Turn what `setup` computed into inputs, so that no gradient goes back through it."""
    kept: list[JaxprEqn] = []
    made: list[Var] = []
    for eqn in jaxpr.eqns:
        if any(entry.name == scopes.SETUP for entry in compat.stack_of(eqn)):
            made.extend(eqn.outvars)
        else:
            kept.append(eqn)
    used = {id(var) for eqn in kept for var in eqn.invars} | set(map(id, jaxpr.outvars))
    invars = [var for var in (*jaxpr.invars, *made) if id(var) in used or var in weights]
    return compat.with_body(jaxpr, invars, kept)

"""Keras 3 on its JAX back end: a stateless scope gives each variable a traced value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import keras

from pytest_flops.engines.jax.adapters import compat
from pytest_flops.engines.jax.arrays import Array, is_inexact, is_quantized
from pytest_flops.engines.jax.tracing.arguments import Arguments, Packed, after_setup
from pytest_flops.engines.jax.tracing.protocol import (
    Holdings,
    Placement,
    Role,
    TraceContext,
    Weight,
)
from pytest_flops.engines.shared.keras_layers import named_layers
from pytest_flops.model.options import bound_method
from pytest_flops.model.tree import join_path


def is_model(model: object) -> bool:
    return isinstance(model, keras.Layer)


class _StatelessCalls:
    """Follows a function that passes lists of values to `stateless_call` and `stateless_apply`."""

    def __init__(self, context: TraceContext) -> None:
        self._context = context
        self._layers = _Layers(context)
        # These are the variables that each list of values stands for.
        self._lists: list[list[Weight]] = []
        context.patches.wrap(keras.Layer, "stateless_call", self._on_call)
        context.patches.wrap(keras.Optimizer, "stateless_apply", self._on_apply)

    def _on_call(
        self, original: Callable[..., object], model: Any, /, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        context, layers = self._context, self._layers
        if context.activity.is_on and not context.modules.running and not layers.paths:
            layers.catalogue(model, "")
            for variables in (model.trainable_variables, model.non_trainable_variables):
                self._lists.append(layers.weights(variables, map(compat.keras_array, variables)))
        return original(model, *args, **kwargs)

    def _on_apply(
        self, original: Callable[..., object], optimizer: Any, /, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        if self._context.activity.is_on:
            arrays = map(compat.keras_array, optimizer.variables)
            self._lists.append([Weight(array, Role.OPTIMIZER_STATE, ()) for array in arrays])
        return original(optimizer, *args, **kwargs)

    def placed(self, weights: Sequence[Weight]) -> Sequence[Weight]:
        """Match a function's weights to variables. A list has no names, so its shapes must tell."""
        if not self._lists:
            return weights
        # The lists also hold counters and random state, which no variable of a layer stands for.
        pending = [weight for weight in weights if _is_learnt(weight)]
        found: list[Weight] = []
        for variables in self._lists:
            wanted = [variable for variable in variables if _is_learnt(variable)]
            shapes = [variable.array.shape for variable in wanted]
            given = [weight.array.shape for weight in pending]
            starts = (at for at in range(len(given)) if given[at : at + len(shapes)] == shapes)
            if (start := next(starts, None)) is not None:
                found += (one._replace(array=pending.pop(start).array) for one in wanted)
        return [*found, *pending]


def _is_learnt(weight: Weight) -> bool:
    return is_inexact(weight.array) or is_quantized(weight.array)


def follow_modules(context: TraceContext) -> Placement:
    return _StatelessCalls(context).placed


class _Layers:
    """Sends the calls of Keras layers to one trace."""

    def __init__(self, context: TraceContext) -> None:
        self._context = context
        self.paths: dict[int, str] = {}
        # Each variable has its role and its layer's path.
        self.variables: dict[int, tuple[Any, Role | None, str]] = {}
        context.patches.wrap(keras.Layer, "__call__", self._on_call)

    def catalogue(self, layer: Any, path: str) -> None:
        tree = self._context.tree
        self.paths[id(layer)] = path
        node = tree.node(path, type(layer).__name__)
        tree.uses(type(layer))
        for name, child in named_layers(layer):
            if id(child) in self.paths:
                node.shared.append(tree.nodes[self.paths[id(child)]])
            else:
                self.catalogue(child, join_path(path, name))
        for variable, role in compat.keras_variables(layer):
            self.variables.setdefault(id(variable), (variable, role, path))

    def weights(self, variables: Iterable[object], arrays: Iterable[Array]) -> list[Weight]:
        """Return the layers' weights among these variables, without random state or a metric's."""
        found = []
        for given, array in zip(variables, arrays, strict=True):
            if id(given) not in self.variables:
                continue
            variable, role, path = self.variables[id(given)]
            if role is not None:
                found.append(Weight(array, role, join_path(path, variable.name).split(".")))
        return found

    def _on_call(
        self, original: Callable[..., object], layer: Any, /, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        if not self._context.activity.is_on:
            return original(layer, *args, **kwargs)
        path = self.paths.get(id(layer))

        def run(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            return original(layer, *args, **kwargs)

        return self._context.modules.run(
            layer,
            "__call__",
            None if path is None else (path,),
            run,
            (args, kwargs),
            lambda is_run: [variable.value for variable in layer.trainable_weights],
        )


class KerasAdapter:
    """Runs a layer or a model. One that is not built yet is built without values."""

    is_function = False

    def __init__(self, model: Any, function: object = None) -> None:
        """`function` is counted in the model's place, and has it among its arguments."""
        self._model = model
        self._callee = model if function is None else function

    def begin(self, context: TraceContext, arguments: Arguments) -> object:
        __tracebackhide__ = True
        if not self._model.built or compat.has_unbuilt_keras_layers(self._model):
            self._build(context, arguments)
        self._layers = _Layers(context)
        self._layers.catalogue(self._model, "")
        self._variables = [variable for variable, _, _ in self._layers.variables.values()]
        return list(map(compat.keras_array, self._variables))

    def _build(self, context: TraceContext, arguments: Arguments) -> None:
        """Build the model without values. The count's snapshot of the model undoes this
        afterwards.
        """
        __tracebackhide__ = True
        options = context.options
        packed = Packed(arguments, context.containers, options.dims)

        def call(*arrays: jax.Array) -> None:
            __tracebackhide__ = True
            args, kwargs = after_setup(self._callee, packed.rebuilt(arrays), options)
            bound_method(self._callee, options.method)(*args, **kwargs)

        with compat.keras_variables_deferred(), keras.StatelessScope(initialize_variables=False):
            if self._callee is self._model and not options.given(("method", "setup")):
                # Keras builds on symbols too, which lets `build` compute real tables.
                call(*(keras.KerasTensor(one.shape, str(one.dtype)) for one in packed.arrays))
            else:
                jax.eval_shape(call, *packed.arrays)

    def run(self, held: Any, arguments: Arguments, call: Callable[[object], None]) -> Holdings:
        __tracebackhide__ = True
        variables = self._variables
        mapping = list(zip(variables, held, strict=True))
        with keras.StatelessScope(mapping, initialize_variables=False) as scope:
            call(self._callee)
        state: list[Array] = list(map(scope.get_current_value, variables))
        return Holdings(self._layers.weights(variables, held), state)

    def inputs(self, arguments: Arguments) -> object:
        return arguments

    def recovery(self, error: Exception) -> None:
        return None

    def refinements(self) -> Iterator[str]:
        return iter(())

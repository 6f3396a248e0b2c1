"""Keras 3 on its JAX back end: a stateless scope gives each variable a traced value."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras

from pytest_flops.engines.jax.adapters import compat
from pytest_flops.engines.jax.arrays import Array
from pytest_flops.engines.jax.tracing.arguments import Arguments, Packed, after_setup
from pytest_flops.engines.jax.tracing.protocol import Holdings, Role, TraceContext, Weight
from pytest_flops.engines.shared.keras_layers import named_layers
from pytest_flops.model.options import bound_method
from pytest_flops.model.tree import join_path


def is_model(model: object) -> bool:
    return isinstance(model, keras.Layer)


def follow_modules(context: TraceContext) -> None:
    """For a function that runs a model through `stateless_call`."""
    layers = _Layers(context)

    def stateless_call(
        original: Callable[..., object], model: object, /, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        if context.activity.is_on and not context.modules.running and not layers.paths:
            layers.catalogue(model, "")
        return original(model, *args, **kwargs)

    context.patches.wrap(keras.Layer, "stateless_call", stateless_call)


class _Layers:
    """Sends the calls of Keras layers to one trace."""

    def __init__(self, context: TraceContext) -> None:
        self._context = context
        self.paths: dict[int, str] = {}
        self.variables: dict[int, tuple[Any, Role | None, str]] = {}  # each with its layer's path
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

    def __init__(self, model: Any) -> None:
        self._model = model

    def begin(self, context: TraceContext, arguments: Arguments) -> object:
        __tracebackhide__ = True
        if not self._model.built or compat.has_unbuilt_keras_layers(self._model):
            self._build(context, arguments)
        layers = _Layers(context)
        layers.catalogue(self._model, "")
        self._variables = list(layers.variables.values())
        return [compat.keras_array(variable) for variable, _, _ in self._variables]

    def _build(self, context: TraceContext, arguments: Arguments) -> None:
        """The count's snapshot of the model undoes this."""
        __tracebackhide__ = True
        options = context.options
        packed = Packed(arguments, context.containers, options.dims)

        def call(*arrays: jax.Array) -> None:
            __tracebackhide__ = True
            args, kwargs = after_setup(self._model, packed.rebuilt(arrays), options)
            bound_method(self._model, options.method)(*args, **kwargs)

        with compat.keras_variables_deferred(), keras.StatelessScope(initialize_variables=False):
            if options.method is None and options.setup is None:
                # As Keras does it, so that `build` may compute real tables.
                call(*(keras.KerasTensor(one.shape, str(one.dtype)) for one in packed.arrays))
            else:
                jax.eval_shape(call, *packed.arrays)

    def run(self, held: Any, arguments: Arguments, call: Callable[[object], None]) -> Holdings:
        __tracebackhide__ = True
        variables = [variable for variable, _, _ in self._variables]
        mapping = list(zip(variables, held, strict=True))
        with keras.StatelessScope(mapping, initialize_variables=False) as scope:
            call(self._model)
        weights = [
            Weight(array, role, join_path(path, variable.name).split("."))
            for (variable, role, path), array in zip(self._variables, held, strict=True)
            if role is not None
        ]
        state: list[Array] = list(map(scope.get_current_value, variables))
        return Holdings(weights, state)

    def inputs(self, arguments: Arguments) -> object:
        return arguments

    def recovery(self, error: Exception) -> None:
        return None

    def refinements(self) -> Iterator[str]:
        return iter(())

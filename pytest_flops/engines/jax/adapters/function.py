"""Plain functions: `argnums` gives the parameters, and named scopes and modules give the paths."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from pytest_flops.common.errors import ArgumentError
from pytest_flops.engines.jax.adapters.instances import Family, Guessing, Instances, better_guesses
from pytest_flops.engines.jax.adapters.weights import key_names, weights_in
from pytest_flops.engines.jax.arrays import ARRAYS, is_inexact
from pytest_flops.engines.jax.tracing.arguments import Arguments
from pytest_flops.engines.jax.tracing.protocol import Holdings, Role, TraceContext, Weight
from pytest_flops.model.options import Options


class FunctionAdapter:
    """Runs a function, which takes its parameters as arguments."""

    is_function = True

    def __init__(
        self,
        model: Any,
        families: Sequence[Family],
        follow_linen: Callable[[TraceContext], None] | None,
    ) -> None:
        self.model = model
        self._guessing = Guessing()
        self._families = families
        self._follow_linen = follow_linen

    def begin(self, context: TraceContext, arguments: Arguments) -> None:
        self._containers = context.containers
        self._positions = _positions(context.options, len(arguments[0]))
        if self._follow_linen is not None:
            self._follow_linen(context)
        self._instances = {}
        for family in self._families:
            instances = Instances(context, family, self._guessing)
            self._instances[family.module_type] = instances
            instances.follow_declared_classes()
            if family.on_assembly is not None:
                family.on_assembly(context, instances.adopt_assembled)
        for instances, path, module in self._modules(arguments):
            instances.catalogue(module, path)

    def _is_module(self, item: Any) -> bool:
        return isinstance(item, tuple(self._instances))

    def _modules(self, arguments: Arguments) -> Iterator[tuple[Instances, str, Any]]:
        """Those among the parameters. A single one's paths need no prefix."""
        given = {position: arguments[0][position] for position in self._positions}
        leaves = jax.tree.leaves_with_path(given, self._is_module)
        modules = [(keys, leaf) for keys, leaf in leaves if self._is_module(leaf)]
        for keys, module in modules:
            names = key_names(keys[len(given) == 1 :]) if len(modules) > 1 else []
            owner = next(one for cls, one in self._instances.items() if isinstance(module, cls))
            yield owner, ".".join(names), module

    def run(self, held: object, arguments: Arguments, call: Callable[[object], None]) -> Holdings:
        __tracebackhide__ = True
        weights: list[Weight] = []
        for instances, path, module in self._modules(arguments):
            instances.adopt(module, (path,))
            weights += instances.weights(module, path)
        for position in self._positions:
            loose = jax.tree.map(
                lambda item: None if self._is_module(item) else item,
                _trainable_part(arguments[0][position]),
                is_leaf=self._is_module,
            )
            found = weights_in(loose, self._containers, self._role)
            weights += (weight for weight in found if is_inexact(weight.array))
        call(self.model)
        return Holdings(weights)

    def _role(self, leaf: object) -> Role | None:
        if not self._containers.is_variable(leaf):
            return Role.TRAINABLE
        return next(filter(None, (family.role(None, leaf) for family in self._families)), None)

    def inputs(self, arguments: Arguments) -> Any:
        """A tree of parameters is the model; a bare array may as well be its input."""
        args, kwargs = arguments
        kept = [
            arg
            for position, arg in enumerate(args)
            if position not in self._positions or isinstance(arg, ARRAYS)
        ]
        return kept, kwargs

    def recovery(self, error: Exception) -> None:
        return None

    def refinements(self) -> Iterator[str]:
        for guessing, reason in better_guesses(self._instances.values()):
            self._guessing = guessing
            yield reason


def _positions(options: Options, given: int) -> list[int]:
    positions = [options.argnums] if not isinstance(options.argnums, tuple) else [*options.argnums]
    if options.argnums != Options.argnums and any(position >= given for position in positions):
        raise ArgumentError(
            f"argnums={options.argnums!r} cannot be used: it counts the positional arguments from "
            f"0, and the function was given {given}."
        )
    return sorted({position for position in positions if position < given})


def _trainable_part(argument: Any) -> Any:
    """Of linen's variables or a TrainState, the `params`."""
    if isinstance(argument, Mapping):
        return argument["params"] if isinstance(argument.get("params"), Mapping) else argument
    return (
        argument.params
        if hasattr(argument, "params") and hasattr(argument, "opt_state")
        else argument
    )

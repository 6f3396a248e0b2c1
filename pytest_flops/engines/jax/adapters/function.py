"""Plain functions: `argnums` gives the parameters, and named scopes and modules give the paths."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from pytest_flops.common.errors import ArgumentError
from pytest_flops.engines.jax.adapters.instances import Family, Instances, better_guesses
from pytest_flops.engines.jax.adapters.interface import Adapter, Arguments, Guessing, key_names
from pytest_flops.engines.jax.arguments import ARRAYS, arrays_in
from pytest_flops.model.options import Options

if TYPE_CHECKING:
    from pytest_flops.engines.jax.session import Session


class FunctionAdapter(Adapter):
    is_function = True

    def __init__(
        self, model: Any, families: Sequence[Family], follow_linen: Callable[[Session], None] | None
    ) -> None:
        super().__init__(model)
        self._families = families
        self._follow_linen = follow_linen

    def begin(self, session: Session, arguments: Arguments) -> None:
        self.parameters, self.sizes = [], []
        self._positions = _positions(session.options, len(arguments[0]))
        if self._follow_linen is not None:
            self._follow_linen(session)
        self._instances = {}
        for family in self._families:
            instances = Instances(session, family, self.guessing)
            self._instances[family.module_type] = instances
            instances.follow_declared_classes()
            if family.on_assembly is not None:
                family.on_assembly(session, instances.adopt_assembled)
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

    def run(self, held: Any, arguments: Arguments, call: Callable[[Any], None]) -> None:
        __tracebackhide__ = True
        for instances, path, module in self._modules(arguments):
            instances.adopt(module, (path,))
            self.parameters.extend(arrays_in(instances.weights(module)))
        for position in self._positions:
            weights = _trainable_part(arguments[0][position])
            self.take_parameters(
                jax.tree.map(
                    lambda item: None if self._is_module(item) else item,
                    weights,
                    is_leaf=self._is_module,
                )
            )
        call(self.model)

    def inputs(self, arguments: Arguments) -> Any:
        """A tree of parameters is the model; a bare array may as well be its input."""
        args, kwargs = arguments
        kept = [
            arg
            for position, arg in enumerate(args)
            if position not in self._positions or isinstance(arg, ARRAYS)
        ]
        return kept, kwargs

    def better_guesses(self) -> Iterator[Guessing]:
        return better_guesses(self._instances.values())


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

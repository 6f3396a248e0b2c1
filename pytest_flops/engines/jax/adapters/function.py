"""Plain functions: `argnums` gives the parameters, and named scopes and modules give the paths."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import jax

from pytest_flops.common import nest
from pytest_flops.common.errors import ArgumentError
from pytest_flops.engines.jax.adapters import closures, training_state
from pytest_flops.engines.jax.adapters.instances import Family, Guessing, Instances, better_guesses
from pytest_flops.engines.jax.adapters.training_state import Part
from pytest_flops.engines.jax.arrays import ARRAYS, is_inexact, is_key, is_quantized
from pytest_flops.engines.jax.tracing.arguments import Arguments
from pytest_flops.engines.jax.tracing.protocol import Follower, Holdings, Role, TraceContext, Weight
from pytest_flops.model.options import Options


class FunctionAdapter:
    """Runs a function, which takes its parameters as arguments."""

    is_function = True

    def __init__(
        self,
        model: object,
        families: Sequence[Family],
        followers: Sequence[Follower],
    ) -> None:
        self.model = model
        self._guessing = Guessing()
        self._families = families
        self._followers = followers

    def begin(self, context: TraceContext, arguments: Arguments) -> None:
        self._containers = context.containers
        self._placements = [place for follow in self._followers if (place := follow(context))]
        self._instances = {}
        for family in self._families:
            instances = Instances(context, family, self._guessing)
            self._instances[family.module_type] = instances
            instances.follow_declared_classes()
            if family.on_assembly is not None:
                family.on_assembly(context, instances.adopt_assembled)
        self._is_told = context.options.argnums != Options.argnums
        self._positions = self._parameter_positions(context.options, self.in_order(arguments)[0])
        for instances, path, module in self._modules(self.in_order(arguments)):
            instances.catalogue(module, path)

    def in_order(self, arguments: Arguments) -> Arguments:
        """Give keyword arguments their positions, so that naming an argument changes nothing."""
        args, kwargs = list(arguments[0]), dict(arguments[1])
        try:
            parameters = list(inspect.signature(self.model).parameters.values()) if kwargs else []  # type: ignore[arg-type]
        except (TypeError, ValueError):
            return arguments
        for parameter in parameters[len(args) :]:
            if (
                parameter.kind is not parameter.POSITIONAL_OR_KEYWORD
                or parameter.name not in kwargs
            ):
                break
            args.append(kwargs.pop(parameter.name))
        return args, kwargs

    def _parameter_positions(self, options: Options, args: Sequence[object]) -> list[int]:
        positions = options.argnums if isinstance(options.argnums, tuple) else (options.argnums,)
        if self._is_told:
            if any(position >= len(args) for position in positions):
                raise ArgumentError(
                    f"argnums={options.argnums!r} cannot be used: it counts the positional "
                    f"arguments from 0, and the function was given {len(args)}."
                )
            return sorted(set(positions))
        if args and training_state.is_graph_definition(args[0]):
            return [1][: len(args) - 1] + self._holders(args, start=2)
        # A step shows which arrays it trains, so its models may be in any argument.
        return (self._holders(args) if options.step else []) or [0][: len(args)]

    def _holders(self, args: Sequence[object], start: int = 0) -> list[int]:
        """Return the positions of the arguments that are known to hold parameters."""

        def holds_parameters(part: Part) -> bool:
            if self._containers.is_variable(part.value):
                return self._role(part) is Role.TRAINABLE
            return self._is_module(part.value) or part.is_named_params

        found = [
            position
            for position in range(start, len(args))
            if any(map(holds_parameters, self._parts(args[position])))
        ]
        # Plain parameters may come before a model that is only used, such as a teacher.
        is_first = found and start == 0 and training_state.is_plain_tree(args[0])
        return sorted({0, *found}) if is_first else found

    def _is_module(self, item: object) -> bool:
        return isinstance(item, tuple(self._instances))

    def _parts(self, argument: object) -> Iterator[Part]:
        return training_state.parts(
            argument, lambda item: self._is_module(item) or self._containers.is_variable(item)
        )

    def _modules(self, arguments: Arguments) -> Iterator[tuple[Instances, str, object]]:
        """Yield the modules among the parameters with their paths. A single module
        needs no prefix.
        """
        modules = [
            ([str(position)] * (len(self._positions) > 1) + part.path, part.value)
            for position in self._positions
            for part in self._parts(arguments[0][position])
            if self._is_module(part.value) and part.role is not Role.OPTIMIZER_STATE
        ]
        modules = list({id(module): (names, module) for names, module in modules}.values())
        for names, module in modules:
            owner = next(one for cls, one in self._instances.items() if isinstance(module, cls))
            yield owner, ".".join(names) if len(modules) > 1 else "", module

    def run(self, held: object, arguments: Arguments, call: Callable[[object], None]) -> Holdings:
        __tracebackhide__ = True
        weights: list[Weight] = []
        arguments = self.in_order(arguments)
        for instances, path, module in self._modules(arguments):
            instances.adopt(module, (path,))
            weights += instances.weights(module, path)
        loose: Sequence[Weight] = list(self._loose_weights(arguments))
        call(self.model)
        for place in self._placements:
            loose = place(loose)
        known = {path for instances in self._instances.values() for path in instances.weight_paths}
        weights += (weight._replace(keys=_inside_model(weight.keys, known)) for weight in loose)
        return Holdings(weights)

    def _loose_weights(self, arguments: Arguments) -> Iterator[Weight]:
        """Yield the weights outside modules, and an optimizer's state, which may be in any
        argument.
        """
        inputs = len(list(self._containers.arrays_in(arguments)))
        for position, argument in enumerate([*arguments[0], *arguments[1].values()]):
            narrow, other = self._roles_of_integers(argument, inputs)
            for part in self._parts(argument):
                role = self._role(part)
                variable = part.value if self._containers.is_variable(part.value) else None
                is_model = position in self._positions and not self._is_module(part.value)
                is_split_off = variable is not None and role is Role.BUFFER
                if nest.is_cache(variable) and not is_model:
                    continue
                if role is None or not (is_model or is_split_off or role is Role.OPTIMIZER_STATE):
                    continue
                if is_model and isinstance(part.value, jax.Ref):
                    raise ArgumentError(
                        "The parameters are JAX refs, whose gradient cannot be counted. Pass their "
                        "arrays, and make the refs inside the function with jax.new_ref."
                    )
                is_known = (
                    variable is not None or role is not Role.TRAINABLE or part.is_named_params
                )
                for array in self._containers.arrays_in(part.value):
                    if is_inexact(array) or is_known:
                        yield Weight(array, role, part.keys, None, variable, part.outer_keys)
                    elif array.shape and not is_key(array.dtype):
                        found = narrow if is_quantized(array) else other
                        yield from [Weight(array, found, part.keys)] if found else ()

    def _roles_of_integers(self, argument: object, inputs: int) -> tuple[Role | None, Role | None]:
        """Return what narrow and other integers are among plain parameters. None means an input.

        Narrow ones are quantized weights, and the others are packed weights, tables or masks. But
        an argument with nothing else in it may as well hold pixels or token ids.
        """
        arrays = list(self._containers.arrays_in(argument))
        if self._is_told or any(map(is_inexact, arrays)):
            return Role.TRAINABLE, Role.BUFFER
        return Role.TRAINABLE if inputs > len(arrays) else None, None

    def _role(self, part: Part) -> Role | None:
        if part.role is Role.OPTIMIZER_STATE or not self._containers.is_variable(part.value):
            return part.role
        roles = (family.role(None, part.value) for family in self._families)
        role = next(filter(None, roles), None)
        return Role.BUFFER if role is Role.TRAINABLE and part.role is Role.BUFFER else role

    def inputs(self, arguments: Arguments) -> object:
        """Return the inputs. A bare array among the parameters is listed too, since it
        may be one.
        """
        args, kwargs = self.in_order(arguments)
        kept = [
            arg
            for position, arg in enumerate(args)
            if position not in self._positions or isinstance(arg, ARRAYS)
        ]
        return kept, kwargs

    def recovery(self, error: Exception) -> None:
        if isinstance(error, TypeError) and closures.holds_shapes(self.model):
            error.add_note(
                "The function closes over a model that has shapes and no values. Pass the model "
                "as its first argument: count(lambda model, x: ..., model, x)."
            )

    def refinements(self) -> Iterator[str]:
        for guessing, reason in better_guesses(self._instances.values()):
            self._guessing = guessing
            yield reason


def _inside_model(keys: Sequence[str], known: Collection[str]) -> Sequence[str]:
    """Drop the keys that the state of `(model, optimizer)` has in front of the model's paths."""
    suffixes = (keys[start:] for start in range(len(keys)))
    return next(itertools.dropwhile(lambda rest: ".".join(rest) not in known, suffixes), keys)

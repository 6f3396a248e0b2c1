"""Haiku: parameters come from an abstract `init`, and paths from the modules' names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import haiku as hk
import jax

from pytest_flops.common.errors import ArgumentError
from pytest_flops.engines.jax.adapters import compat
from pytest_flops.engines.jax.adapters.weights import segments, weights_in
from pytest_flops.engines.jax.tracing.arguments import Arguments, Packed, after_setup
from pytest_flops.engines.jax.tracing.protocol import Holdings, Role, TraceContext
from pytest_flops.model.options import bound_method
from pytest_flops.model.tree import join_path

_TRANSFORMED = (hk.Transformed, hk.TransformedWithState)


def is_model(model: object) -> bool:
    if isinstance(model, hk.MultiTransformed | hk.MultiTransformedWithState):
        raise ArgumentError(
            "hk.multi_transform gives several functions. Count one of them with its parameters: "
            "count(f.apply[0], params, rng, x)."
        )
    return isinstance(model, _TRANSFORMED)


def follow_modules(context: TraceContext) -> None:
    # Each lifted transform has its path, and the names of its modules with parameters.
    lifts: list[tuple[str, set[str]]] = []

    def on_method(
        run: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object], call: Any
    ) -> object:
        __tracebackhide__ = True
        module, method = call.module, call.method_name
        if not context.activity.is_on or method == "__init__" or not hasattr(module, "module_name"):
            return run(*args, **kwargs)
        # Names start anew in a lifted transform, as in `hk.layer_stack`.
        names = compat.haiku_parameter_owners()
        inside = (path for path, owners in reversed(lifts) if owners == names)
        path = join_path(next(inside, ""), ".".join(segments(module.module_name)))
        result = context.modules.run(
            module,
            method,
            (path,),
            run,
            (args, kwargs),
            lambda is_run: list(compat.haiku_parameters(module)),
        )
        if compat.is_haiku_lift(module):
            below = f"{module.module_name}/"
            if owners := {name.removeprefix(below) for name in names if name.startswith(below)}:
                lifts.append((path, owners))
        return result

    context.patches.enter_context(hk.intercept_methods(on_method))
    compat.drop_haiku_scopes(context.patches)


class HaikuAdapter:
    """Runs what `hk.transform` returns, on parameters that it infers unless they are given."""

    is_function = False

    def __init__(self, model: object) -> None:
        # The plain function is the same with and without state or a random key.
        self._function = compat.haiku_function(model)

    def begin(self, context: TraceContext, arguments: Arguments) -> object:
        __tracebackhide__ = True
        self._containers, options = context.containers, context.options
        follow_modules(context)
        packed = Packed(arguments, context.containers, options.dims)

        def initialise(*tracers: jax.Array) -> object:
            def call() -> None:
                __tracebackhide__ = True
                args, kwargs = after_setup(self._function, packed.rebuilt(tracers), options)
                bound_method(self._function, options.method)(*args, **kwargs)

            return hk.transform_with_state(call).init(jax.random.key(0))

        params, state = jax.eval_shape(initialise, *packed.arrays)
        given: Mapping[str, object] | None = options.variables
        return (params if given is None else given), state

    def run(self, held: Any, arguments: Arguments, call: Callable[[object], None]) -> Holdings:
        __tracebackhide__ = True
        params, state = held
        weights = [
            *weights_in(params, self._containers, Role.TRAINABLE),
            *weights_in(state, self._containers, Role.BUFFER),
        ]

        def forward(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            nonlocal state
            output, state = apply(params, state, jax.random.key(0), args, kwargs)
            return output

        apply = hk.transform_with_state(lambda args, kwargs: self._function(*args, **kwargs)).apply
        call(forward)
        return Holdings(weights, list(self._containers.arrays_in(state)))

    def inputs(self, arguments: Arguments) -> object:
        return arguments

    def recovery(self, error: Exception) -> None:
        return None

    def refinements(self) -> Iterator[str]:
        return iter(())

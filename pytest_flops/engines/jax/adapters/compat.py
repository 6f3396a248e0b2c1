"""Every use of the private APIs of model libraries."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Set
from typing import Any

import jax

from pytest_flops.common.errors import ArgumentError
from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.arrays import Array
from pytest_flops.engines.jax.tracing.protocol import Role
from pytest_flops.engines.shared.keras_layers import own_variables
from pytest_flops.engines.shared.patching import Patches


def is_rehearsing() -> bool:
    """Return whether linen's `scan` is tracing its body only to find out what is constant."""
    # Older versions of Flax evaluate the body partially.
    return not {"partial evaluation", "flax scan"}.isdisjoint(compat.enclosing_traces())


def tell_jitted_siblings_apart(patches: Patches) -> None:
    """Put a module's path into the key of `nn.jit`'s cache.

    It would otherwise reuse one module's trace, with its path, for an equal sibling, and the trace
    of a rehearsal for the real call.
    """

    def with_path(original: Callable[[object], object], module: Any) -> object:
        return original(module), module.scope and module.path, is_rehearsing()

    patches.wrap(importlib.import_module("flax.linen.transforms"), "_module_fingerprint", with_path)


def skip_parameter_checks(patches: Patches) -> None:
    """Stop linen from tracing each initialiser again to check a shape.

    That check takes most of the time that a layer needs.
    """

    def param(
        original: Callable[..., object], scope: Any, name: str, *args: object, **kwargs: object
    ) -> object:
        if not scope.has_variable("params", name):
            return original(scope, name, *args, **kwargs)
        scope.reserve(name, "params")
        value = scope.get_variable("params", name)
        return unbox(value) if kwargs.get("unbox", True) else value

    unbox = importlib.import_module("flax.core.meta").unbox
    patches.wrap(importlib.import_module("flax.core.scope").Scope, "param", param)


def share_initial_values(patches: Patches) -> None:
    """Trace equal initialisers only once, in an `init` that is asked only for shapes."""
    values: dict[object, object] = {}

    def param(
        original: Callable[..., object],
        scope: Any,
        name: str,
        *args: object,
        unbox: bool = True,
        **kwargs: object,
    ) -> object:
        key = compat.current_trace(), args, tuple(kwargs.items())
        if not _is_hashable(key) or scope.has_variable("params", name):
            return original(scope, name, *args, unbox=unbox, **kwargs)
        if key in values and scope.is_mutable_collection("params"):
            scope.reserve(name, "params")
            scope.put_variable("params", name, values[key])
        else:
            values[key] = original(scope, name, *args, unbox=False, **kwargs)
        return meta.unbox(values[key]) if unbox else values[key]

    meta = importlib.import_module("flax.core.meta")
    patches.wrap(importlib.import_module("flax.core.scope").Scope, "param", param)


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def attach_to_equinox(module: object, label: str) -> None:
    """Put a label on a module, in its `__doc__`.

    Equinox's flattening keeps only fields, and the five attributes that `functools.wraps` sets.
    """
    cls = type(module)
    named = {
        "__module__": cls.__module__,
        "__name__": cls.__name__,
        "__qualname__": cls.__qualname__,
    }
    vars(module).update({**named, "__annotations__": None, **vars(module), "__doc__": label})


def attached_to_equinox(module: object) -> object:
    return vars(module).get("__doc__")


def is_equinox_jit(model: object) -> bool:
    return isinstance(model, loaded_types("equinox._jit:_JitWrapper"))


def on_bridged_call(patches: Patches, listener: Callable[[object], None]) -> None:
    """Tell `listener` each NNX module that a `ToLinen` is about to call."""

    def method_of(original: Callable[..., object], module: object, method: object) -> object:
        listener(module)
        return original(module, method)

    wrappers = importlib.import_module("flax.nnx.bridge.wrappers")
    patches.wrap(wrappers, "_get_module_method", method_of)


def haiku_function(transformed: Any) -> Callable[..., object]:
    """Return the function that `hk.transform` was given."""
    function: Callable[..., object] | None = getattr(transformed.init, "_original_fn", None)
    if function is None:
        raise ArgumentError(
            "This pair of init and apply does not come from hk.transform. Count its apply as a "
            "function: count(f.apply, params, rng, x)."
        )
    return function


def haiku_parameters(module: Any) -> Iterator[Array]:
    """Yield a module's parameters. Its own `params_dict` would be intercepted as a call of it."""
    params = importlib.import_module("haiku._src.base").current_frame().params
    for name, bundle in params.items():
        if f"{name}/".startswith(f"{module.module_name}/"):
            yield from bundle.values()


def haiku_parameter_owners() -> Set[str]:
    """Return the names of the modules that have parameters in the innermost `hk.transform`."""
    owners: Set[str] = importlib.import_module("haiku._src.base").current_frame().params.keys()
    return owners


def is_haiku_lift(module: object) -> bool:
    return isinstance(module, loaded_types("haiku._src.lift:LiftingModule"))


def drop_haiku_scopes(patches: Patches) -> None:
    """Drop the scopes that Haiku names for modules and methods, which would double each path."""
    method = importlib.import_module("haiku._src.module").run_interceptors

    def named_call(original: Callable[..., object], fun: object, **options: object) -> object:
        is_method = isinstance(fun, functools.partial) and fun.func is method
        return fun if is_method else original(fun, **options)

    patches.wrap(jax, "named_call", named_call)


def keras_variables(layer: Any) -> Iterator[tuple[object, Role | None]]:
    """Yield a layer's own variables with their roles. Its random state has no role."""
    for variable, is_parameter in own_variables(layer):
        frozen = Role.FROZEN if is_parameter else Role.BUFFER
        yield variable, Role.TRAINABLE if variable.trainable else frozen
    for generator in layer._seed_generators:
        yield generator.state, None


def keras_array(variable: Any) -> Array:
    """Return a variable's stored value, or only its shape if it has no value yet."""
    value: Array | None = variable._value
    return jax.ShapeDtypeStruct(variable.shape, variable.dtype) if value is None else value


def has_unbuilt_keras_layers(model: Any) -> bool:
    return not all(layer.built for layer in model._flatten_layers())


@contextlib.contextmanager
def keras_variables_deferred() -> Iterator[None]:
    """Stop Keras from later allocating the variables that are made in a stateless scope."""
    state = importlib.import_module("keras.src.backend.common.global_state")
    waiting = state.get_global_attribute("uninitialized_variables")
    state.set_global_attribute("uninitialized_variables", [])
    try:
        yield
    finally:
        state.set_global_attribute("uninitialized_variables", waiting)

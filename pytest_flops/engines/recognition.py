"""Telling from a model, without importing a framework, whose it is and what it wraps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from pytest_flops.common import nest
from pytest_flops.common.errors import ArgumentError, FlopsError
from pytest_flops.common.loaded import loaded_types
from pytest_flops.model.options import Options

FRAMEWORK_OF_PACKAGE = {
    "torch": "torch",
    **dict.fromkeys(("jax", "jaxlib", "flax", "equinox", "optax", "haiku"), "jax"),
}
MODULE_TYPES = (
    "torch.nn:Module",
    "flax.linen:Module",
    "flax.nnx:Module",
    "equinox:Module",
    "keras:Layer",
)


def unwrapped(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
) -> tuple[Any, tuple[Any, ...], dict[str, Any], Options]:
    """Turn a call of a partial, or of a module's bound method, into a call of the module itself."""
    if isinstance(model, functools.partial) and _is_module(
        getattr(model.func, "__self__", model.func)
    ):
        model, args, kwargs = model.func, (*model.args, *args), model.keywords | kwargs
    owner = getattr(model, "__self__", None)
    name = getattr(getattr(model, "__func__", None), "__name__", "")
    # linen's `apply` and `init` take the variables, as a plain function does.
    takes_variables = framework_of(owner) == "jax" and hasattr(owner, "init_with_output")
    if not _is_module(owner) or (takes_variables and name in ("apply", "init", "init_with_output")):
        return model, args, kwargs, options
    if name == "stateless_call":  # This method of Keras takes the variables too.
        return model, args, kwargs, options
    if name in ("__call__", "_wrapped_call_impl"):
        return owner, args, kwargs, options
    if getattr(getattr(owner, name, None), "__func__", None) is not getattr(model, "__func__", ...):
        return model, args, kwargs, options
    return owner, args, kwargs, dataclasses.replace(options, method=name)


def _is_module(item: Any) -> bool:
    return isinstance(item, loaded_types(*MODULE_TYPES))


def keras_backend() -> str | None:
    """Return the back end of Keras 3, if that has been imported."""
    config = getattr(sys.modules.get("keras"), "config", None)
    return None if config is None else str(config.backend())


def _framework_of_package(package: str) -> str | None:
    return FRAMEWORK_OF_PACKAGE.get(keras_backend() or "" if package == "keras" else package)


def framework_of(item: Any) -> str | None:
    if isinstance(item, types.ModuleType):
        names = [item.__name__]
    elif isinstance(item, type):
        names = [cls.__module__ for cls in item.__mro__]
    else:
        names = [cls.__module__ for cls in type(item).__mro__]
        if isinstance(item, types.FunctionType | types.BuiltinFunctionType):
            names.append(item.__module__)
    packages = (str(name).partition(".")[0] for name in names)
    return next(filter(None, map(_framework_of_package, packages)), None)


class _AnyFrameworks(type):
    def __instancecheck__(cls, item: Any) -> bool:
        return framework_of(item) is not None


class _FrameworkObject(metaclass=_AnyFrameworks):
    """`isinstance` takes any object of a framework for one of these, without importing it."""


def infer(model: Any, arguments: Any) -> str:
    """Return the framework of a model.

    The first evidence that points to only one decides: the model, its arguments, the objects that
    it refers to, the imports of its file, and then the imports of the process.
    """
    if isinstance(model, loaded_types("keras:Layer")) and framework_of(model) is None:
        raise FlopsError(
            f"Keras runs on its {keras_backend()} back end, whose work cannot be counted. Set "
            "KERAS_BACKEND to jax or torch before Keras is imported."
        )
    for evidence in _evidence(model, arguments):
        found = set(map(framework_of, nest.leaves(evidence, _FrameworkObject)))
        if len(found) == 1:
            return str(found.pop())
    imported = [framework for framework in ("torch", "jax") if sys.modules.get(framework)]
    if len(imported) == 1:
        return imported[0]
    if not imported:
        raise FlopsError(
            "Neither PyTorch nor JAX is imported, so this is no model of either. Install "
            "pytest-flops with its `torch` or `flax` extra, and pass a module or a function that "
            "uses it. For a function of specs alone, add .using(framework='torch') or 'jax'."
        )
    raise ArgumentError(
        f"Nothing shows whether {getattr(model, '__name__', type(model).__name__)} is PyTorch or "
        "JAX code. Say which: .using(framework='torch') or .using(framework='jax')."
    )


def _evidence(model: Any, arguments: Any) -> Iterator[Any]:
    yield [getattr(model, "__self__", None), model]
    yield arguments
    yield list(referents(model))
    yield [item for item in getattr(model, "__globals__", {}).values() if inspect.ismodule(item)]


def referents(function: Any, depth: int = 2) -> Iterator[Any]:
    """Yield the globals, the closure and the attributes that a callable uses."""
    found: list[Any] = []
    if isinstance(function, functools.partial):
        found = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, types.MethodType):
        found = [function.__func__, *nest.attributes(function.__self__).values()]
    elif isinstance(function, types.FunctionType):
        found = [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable is not bound yet.
                found.append(cell.cell_contents)
    elif callable(function) and inspect.getattr_static(function, "__wrapped__", None):
        found = [function.__wrapped__]  # A function under `jit` is such a wrapper.
    elif callable(function) and framework_of(function) is None:
        found = [type(function).__call__, *nest.attributes(function).values()]
    yield from found
    for item in found if depth else ():
        is_wrapper = inspect.getattr_static(item, "__wrapped__", None) is not None
        is_users = framework_of(item) is None or (is_wrapper and not inspect.isfunction(item))
        if callable(item) and not isinstance(item, type) and is_users:
            yield from referents(item, depth - 1)

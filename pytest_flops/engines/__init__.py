"""One engine for each framework, and the choice between them.

An engine has `count(model, args, kwargs, options) -> Tree`, and `ambient_state()` for counting
again later under the same framework settings.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from pytest_flops.core import nest
from pytest_flops.core.errors import ArgumentError, FlopsError
from pytest_flops.core.options import Options

_FRAMEWORK_OF_PACKAGE = {
    "torch": "torch",
    **dict.fromkeys(("jax", "jaxlib", "flax", "equinox", "optax"), "jax"),
}
_EXTRAS = {"torch": "torch", "jax": "flax"}
# The lower bounds of pyproject.toml's extras, which a user's own install may not meet.
OLDEST = {"torch": (2, 13), "jax": (0, 10), "flax": (0, 12, 8)}


def unwrapped(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
) -> tuple[Any, tuple[Any, ...], dict[str, Any], Options]:
    """A partial or a bound method of a module, as a call of the module itself."""
    if isinstance(model, functools.partial) and _is_module(
        getattr(model.func, "__self__", model.func)
    ):
        model, args, kwargs = model.func, (*model.args, *args), model.keywords | kwargs
    owner = getattr(model, "__self__", None)
    name = getattr(getattr(model, "__func__", None), "__name__", "")
    # linen's `apply` and `init` take the variables, as a plain function does.
    takes_variables = _framework_of(owner) == "jax" and hasattr(owner, "init_with_output")
    if not _is_module(owner) or (takes_variables and name in ("apply", "init", "init_with_output")):
        return model, args, kwargs, options
    if name in ("__call__", "_wrapped_call_impl"):
        return owner, args, kwargs, options
    if getattr(getattr(owner, name, None), "__func__", None) is not getattr(model, "__func__", ...):
        return model, args, kwargs, options
    return owner, args, kwargs, dataclasses.replace(options, method=name)


def _is_module(item: Any) -> bool:
    return _framework_of(item) is not None and any(
        c.__name__ == "Module" for c in type(item).__mro__
    )


def choose(model: Any, arguments: Any, framework: str | None) -> Any:
    if isinstance(model, type):
        raise ArgumentError(
            f"{model.__name__} is a class. Count an instance of it: {model.__name__}(...)."
        )
    if not callable(model) and _framework_of(model) is None:
        raise ArgumentError(
            f"An object of type {type(model).__name__} is no model. The first argument is a "
            "PyTorch, Flax or Equinox module, a method of one, or a function; its inputs follow."
        )
    return _load(framework or _infer(model, arguments))


def choose_for_watch(model: Any) -> Any:
    if _framework_of(model) == "jax":
        raise ArgumentError(
            "watch is for PyTorch. In JAX, count the step itself: count(step, state, batch)."
        )
    if model is not None and not callable(model):
        raise ArgumentError(
            f"An object of type {type(model).__name__} is no model. Give watch the "
            "torch.nn.Module whose modules the report should list."
        )
    return _load("torch")


def _load(framework: str) -> Any:
    install = f"Install pytest-flops with its `{_EXTRAS[framework]}` extra"
    try:
        importlib.import_module(framework)
    except ImportError as error:
        raise FlopsError(
            f"This count needs {framework}, which cannot be imported ({error}). {install}, or "
            f"run: pip install {framework}"
        ) from error
    for package, oldest in OLDEST.items():
        version = getattr(sys.modules.get(package), "__version__", None)
        if _FRAMEWORK_OF_PACKAGE[package] == framework and version and _numbers(version) < oldest:
            wanted = f"{package}>={'.'.join(map(str, oldest))}"
            raise FlopsError(
                f"pytest-flops needs {wanted}, and {version} is installed. "
                f"Run: pip install --upgrade '{wanted}'"
            )
    return importlib.import_module(f"pytest_flops.engines.{framework}")


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", str(version))[:3]))


def _framework_of(item: Any) -> str | None:
    if isinstance(item, types.ModuleType):
        names = [item.__name__]
    elif isinstance(item, type):
        names = [cls.__module__ for cls in item.__mro__]
    else:
        names = [cls.__module__ for cls in type(item).__mro__]
        if isinstance(item, types.FunctionType | types.BuiltinFunctionType):
            names.append(item.__module__)
    packages = (str(name).partition(".")[0] for name in names)
    return next(filter(None, map(_FRAMEWORK_OF_PACKAGE.get, packages)), None)


class _AnyFrameworks(type):
    def __instancecheck__(cls, item: Any) -> bool:
        return _framework_of(item) is not None


class _FrameworkObject(metaclass=_AnyFrameworks):
    """What `isinstance` finds among the arguments without importing a framework."""


def _infer(model: Any, arguments: Any) -> str:
    """From the model, its arguments, what it refers to, its file's imports, or the process's."""
    for evidence in _evidence(model, arguments):
        found = set(map(_framework_of, nest.leaves(evidence, _FrameworkObject)))
        if len(found) == 1:
            return str(found.pop())
    imported = [framework for framework in _EXTRAS if sys.modules.get(framework)]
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
    yield list(_referents(model))
    yield [item for item in getattr(model, "__globals__", {}).values() if inspect.ismodule(item)]


def _referents(function: Any, depth: int = 2) -> Iterator[Any]:
    """The globals, closure and attributes that a callable uses."""
    found: list[Any] = []
    if isinstance(function, functools.partial):
        found = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, types.MethodType):
        found = [function.__func__, *nest.attributes(function.__self__).values()]
    elif isinstance(function, types.FunctionType):
        found = [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not bound yet
                found.append(cell.cell_contents)
    elif callable(function) and _framework_of(function) is None:
        found = [type(function).__call__, *nest.attributes(function).values()]
    yield from found
    for item in found if depth else ():
        if callable(item) and not isinstance(item, type) and _framework_of(item) is None:
            yield from _referents(item, depth - 1)

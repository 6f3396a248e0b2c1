"""Temporary replacement of attributes and functions."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from pytest_flops.common.errors import ArgumentError

# Patches are process-wide, so counts in different threads take turns.
LOCK = threading.RLock()

_ABSENT = object()


class Patches(contextlib.ExitStack):
    """An ExitStack that also sets attributes until it closes."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        assign, remove = _accessors(owner)
        before = vars(owner).get(name, _ABSENT)
        assign(owner, name, value)
        if before is _ABSENT:
            self.callback(remove, owner, name)
        else:
            self.callback(assign, owner, name, before)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Send calls of a function or method to `around(original, *args, **kwargs)`."""
        self.set(owner, name, wrapped(getattr(owner, name), around))

    def intercept(self, path: str, around: Callable[..., Any]) -> None:
        """`wrap` the function at a dotted path, wherever it has been imported to."""
        owner, name = _resolve(path)
        function = getattr(owner, name)
        if isinstance(function, types.FunctionType):
            self.redirect(function, around)
            return
        replacement = wrapped(function, around)
        self.set(owner, name, replacement)
        for module in list(sys.modules.values()):
            for alias, value in list(getattr(module, "__dict__", {}).items()):
                if value is function:
                    self.set(module, alias, replacement)

    def redirect(self, function: Any, around: Callable[..., Any]) -> None:
        """Swap a Python function's code, which reaches every reference to it, however held."""
        code = function.__code__
        original = types.FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        original.__kwdefaults__ = function.__kwdefaults__

        def forward(*args: Any, _flops_around: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return _flops_around(*args, **kwargs)

        self.set(function, "__signature__", inspect.signature(function))
        self.callback(setattr, function, "__code__", code)
        self.callback(setattr, function, "__kwdefaults__", function.__kwdefaults__)
        # A function takes only code with as many free variables as it has cells.
        function.__code__ = forward.__code__.replace(co_freevars=code.co_freevars)
        function.__kwdefaults__ = {"_flops_around": functools.partial(around, original)}


def _accessors(owner: Any) -> tuple[Callable[..., None], Callable[..., None]]:
    # A metaclass may refuse or act on assignments.
    return (type.__setattr__, type.__delattr__) if isinstance(owner, type) else (setattr, delattr)


def wrapped(original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return around(original, *args, **kwargs)

    return wrapper


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A count makes many small objects and little garbage, so collecting it only costs time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def own_methods(cls: type, base: type, main: str, only_main: bool = False) -> list[tuple[str, Any]]:
    """The ways into a module that `cls` defines: `main`, and public methods that `base` lacks."""
    return [
        (name, method)
        for name, method in vars(cls).items()
        if (name == main and hasattr(method, "__get__"))
        or (
            type(method) is types.FunctionType
            and not (only_main or name.startswith("_") or hasattr(base, name))
        )
    ]


def _resolve(path: str) -> tuple[Any, str]:
    parts = path.split(".")
    problem = "its module cannot be imported"
    for split in range(len(parts) - 1, 0, -1):
        try:
            owner = importlib.import_module(".".join(parts[:split]))
        except (ImportError, ValueError) as error:
            problem = str(error)
            continue
        try:
            owner = functools.reduce(getattr, parts[split:-1], owner)
            if callable(getattr(owner, parts[-1])):
                return owner, parts[-1]
            problem = "it is not a function"
        except AttributeError as error:
            problem = str(error)
        break
    raise ArgumentError(
        f"A cost is declared for {path!r}, but {problem}. Give the dotted path of a function."
    )

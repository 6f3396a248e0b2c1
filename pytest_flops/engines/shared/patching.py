"""Temporary replacement of attributes and functions."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pytest_flops.common.errors import ArgumentError
from pytest_flops.costs.targets import resolve
from pytest_flops.engines.shared.interrupts import interruptible, uninterruptible

# Patches are process-wide, so counts in different threads take turns.
LOCK = threading.RLock()
# This lock is held by the one thread that lets others patch on top of its own patches.
_LENDER = threading.RLock()

_Result = TypeVar("_Result")
Function = Callable[..., object]


class Patches(contextlib.ExitStack):
    """An ExitStack that also sets attributes until it closes."""

    ABSENT = object()  # Setting an attribute to this removes it.

    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, self.ABSENT)
        _assign(owner, name, value)
        self.callback(_assign, owner, name, before)

    def wrap(self, owner: object, name: str, around: Function) -> None:
        """Send calls of a function or method to `around(original, *args, **kwargs)`."""
        self.set(owner, name, wrapped(getattr(owner, name), around))

    def intercept(self, target: object, around: Function) -> None:
        """Wrap a callable, or the one at a dotted path, under every name that it was
        imported as.
        """
        function = resolve(target) if isinstance(target, str) else target
        if not callable(function):
            raise ArgumentError(
                f"A cost is declared for {target!r}, but it is not a function. "
                "Give the dotted path of a function."
            )
        if isinstance(function, types.FunctionType):
            self.redirect(function, around)
        elif isinstance(function, types.MethodType) and inspect.isfunction(function.__func__):
            self.redirect(function.__func__, _only_for(function.__self__, around))
        elif inspect.isfunction(type(function).__call__):
            self.wrap(type(function), "__call__", _only_for(function, around))
        elif isinstance(function, functools.partial):
            self._redirect_partial(function, around)
        else:
            self._intercept_compiled(target, function, around)

    def redirect(self, function: types.FunctionType, around: Function) -> None:
        """Swap a Python function's code, which reaches every reference to it, however held."""
        code = function.__code__
        original = types.FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        original.__kwdefaults__ = function.__kwdefaults__

        def forward(*args: object, _flops_around: Function, **kwargs: object) -> object:
            __tracebackhide__ = True
            return _flops_around(*args, **kwargs)

        self.set(function, "__signature__", inspect.signature(function))
        self.callback(setattr, function, "__code__", code)
        self.callback(setattr, function, "__kwdefaults__", function.__kwdefaults__)
        # A function takes only code with as many free variables as it has cells.
        function.__code__ = forward.__code__.replace(co_freevars=code.co_freevars)
        function.__kwdefaults__ = {"_flops_around": functools.partial(around, original)}

    def _redirect_partial(self, partial: functools.partial[object], around: Function) -> None:
        # A partial's fields are read-only, except to the method that unpickles it.
        set_state = partial.__setstate__  # type: ignore[attr-defined]
        original = functools.partial(partial.func, *partial.args, **partial.keywords)
        self.callback(set_state, (partial.func, partial.args, partial.keywords, vars(partial)))
        set_state((around, (original,), {}, vars(partial)))

    def _intercept_compiled(self, target: object, function: Function, around: Function) -> None:
        """Replace every name for a compiled function, since its code cannot be swapped."""
        names: list[tuple[object, str]] = [
            (module, name)
            for module in list(sys.modules.values())
            for name, value in list(getattr(module, "__dict__", {}).items())
            if value is function
        ]
        if isinstance(target, str):
            owner, _, name = target.rpartition(".")
            names.append((pkgutil.resolve_name(owner), name))
        replacement = wrapped(function, around)
        for holder, name in names:
            self.set(holder, name, replacement)
        if names:
            return
        if not hasattr(function, "__wrapped__"):
            raise ArgumentError(
                f"A cost is declared for {function!r}, which is compiled code that no module has "
                "a name for. Call it from a Python function, and declare the cost of that."
            )
        self.intercept(function.__wrapped__, around)


def _only_for(instance: object, around: Function) -> Function:
    """Return a handler that intercepts a method only when it is called on this instance."""

    def on_call(original: Function, /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        if args and args[0] is instance:
            return around(functools.partial(original, instance), *args[1:], **kwargs)
        return original(*args, **kwargs)

    return on_call


def _assign(owner: object, name: str, value: object) -> None:
    # The methods of `type` bypass a metaclass, which may refuse an assignment or act on it.
    is_class = isinstance(owner, type)
    if value is not Patches.ABSENT:
        (type.__setattr__ if is_class else setattr)(owner, name, value)
    elif name in vars(owner):
        (type.__delattr__ if is_class else delattr)(owner, name)


def wrapped(original: Function, around: Callable[..., _Result]) -> Callable[..., _Result]:
    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> _Result:
        __tracebackhide__ = True
        return around(original, *args, **kwargs)

    return wrapper


@contextlib.contextmanager
def exclusive() -> Iterator[Patches]:
    """Yield patches that neither another thread's count nor Ctrl-C can interrupt.

    Run the user's code under `interruptible()`, or under `shared()` if it is a `watch` block.
    """
    with uninterruptible():
        while not LOCK.acquire(timeout=0.1):
            with interruptible():  # This lets a Ctrl-C end the wait.
                pass
        try:
            with Patches() as patches:
                yield patches
        finally:
            LOCK.release()


@contextlib.contextmanager
def shared() -> Iterator[None]:
    """Let Ctrl-C work, and other threads count on top of our patches, right inside `exclusive`.

    The block's end waits for those threads, so that patches are taken off in the reverse order.
    """
    with contextlib.ExitStack() as stack:
        if _LENDER.acquire(blocking=False):
            stack.callback(_LENDER.release)
            LOCK.release()
            stack.callback(LOCK.acquire)
        with interruptible():
            yield


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the garbage collector off. It would free tensors at arbitrary points of the step."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def collect_import_garbage() -> None:
    """Free the cycles that an import has left while the collector is off.

    One may hold a stack frame, and through its callers every tensor that was in use then. The
    first count of a process would then have a higher peak than the others.
    """
    gc.collect(0)


def own_methods(cls: type, base: type, main: str, only_main: bool = False) -> list[tuple[str, Any]]:
    """Return the entry points that `cls` defines: `main`, and public methods that `base` lacks."""
    return [
        (name, method)
        for name, method in vars(cls).items()
        if (name == main and hasattr(method, "__get__"))
        or (
            type(method) is types.FunctionType
            and not (only_main or name.startswith("_") or hasattr(base, name))
        )
    ]

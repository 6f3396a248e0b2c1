"""Catching an operator above autograd. The dispatcher takes one such kernel, so counts share it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.activity import Activity

_Function = Callable[..., object]
_wrappers: dict[compat.OpOverload, dict[Activity, _Function]] = {}


def is_tracing() -> bool:
    """Return whether the compiler is tracing the call, which is then no work of the model."""
    context = compat.loaded("torch._guards", "TracingContext")
    return context is not None and context.try_get() is not None


class WrappedKernels:
    """The operators that one count catches."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._libraries: dict[str, Any] = {}
        self._wrapped: set[compat.OpOverload] = set()

    def wrap(self, op: compat.OpOverload, around: _Function) -> None:
        """While the count is on, calls of `op` go to `around(op, original, *args, **kwargs)`."""
        if op in self._wrapped:
            return
        self._wrapped.add(op)
        wrappers = _wrappers.setdefault(op, {})
        wrappers[self._activity] = functools.partial(around, op)
        if len(wrappers) == 1:
            if op.namespace not in self._libraries:
                self._libraries[op.namespace] = compat.kernel_library(op.namespace)
            compat.wrap_kernel(
                self._libraries[op.namespace], op, functools.partial(_call, wrappers)
            )

    def close(self) -> None:
        while self._wrapped:
            del _wrappers[self._wrapped.pop()][self._activity]
        while self._libraries:
            self._libraries.popitem()[1].reset()


def _call(
    wrappers: dict[Activity, _Function], original: _Function, /, *args: object, **kwargs: object
) -> object:
    __tracebackhide__ = True
    for activity, around in list(wrappers.items()):
        if activity.is_on:
            return around(original, *args, **kwargs)
    return original(*args, **kwargs)

"""Catching an operator above autograd. The dispatcher takes one such kernel, so counts share it."""

from __future__ import annotations

import functools
from collections.abc import Callable

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.activity import Activity

_Function = Callable[..., object]
_wrappers: dict[compat.OpOverload, dict[Activity, _Function]] = {}


def is_tracing() -> bool:
    """Return whether the compiler is tracing the call, which is then no work of the model."""
    context = compat.loaded("torch._guards", "TracingContext")
    return context is not None and context.try_get() is not None


def wrap_kernel(
    patches: Patches, op: compat.OpOverload, activity: Activity, around: _Function
) -> None:
    """While `activity` is on, calls of `op` go to `around(original, *args, **kwargs)`."""
    if op not in _wrappers:
        _wrappers[op] = {}
        patches.callback(_wrappers.pop, op)
        patches.enter_context(compat.kernel_wrapped(op, functools.partial(_call, _wrappers[op])))
    _wrappers[op][activity] = around
    patches.callback(_wrappers[op].pop, activity)


def _call(
    wrappers: dict[Activity, _Function], original: _Function, /, *args: object, **kwargs: object
) -> object:
    __tracebackhide__ = True
    for activity, around in list(wrappers.items()):
        if activity.is_on:
            return around(original, *args, **kwargs)
    return original(*args, **kwargs)

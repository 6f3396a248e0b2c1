"""Numbers that a training step reads only to log them, such as `loss.item()`.

A count from shapes has no value for such a number, so the step gets a stand-in. The stand-in can
be added up, printed and stored. If the step decides anything by it, the real value is needed after
all, and the count goes on as it does for any other value that the model reads.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import NoReturn

import torch

from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.torch import callers
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.forms import stored_tensors

# Compiled code such as `math.isfinite` reads a float's value directly, and finds a healthy loss.
_ASSUMED = 1.0
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_DECISIONS = ("bool", "eq", "ne", "lt", "le", "gt", "ge", "int", "index", "trunc", "floor", "ceil")


class _Unknown:
    """A number without a value. It is no `int`, since PyTorch would take an `int` for a size."""

    require: Callable[[], NoReturn]

    def __float__(self) -> float:
        return _ASSUMED

    def __format__(self, format_spec: str) -> str:
        return "?"

    def __repr__(self) -> str:
        return "?"


class _UnknownFloat(_Unknown, float):
    """This one is a `float`, because loggers check for that."""


def _derive(number: _Unknown, other: object = 0) -> _Unknown:
    __tracebackhide__ = True
    if not isinstance(other, numbers.Real | _Unknown):
        number.require()
    return number


def _decide(number: _Unknown, other: object = None) -> NoReturn:
    __tracebackhide__ = True
    number.require()


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "pos", "abs", "round"):
    setattr(_Unknown, f"__{_name}__", _derive)
for _name in _DECISIONS:
    setattr(_Unknown, f"__{_name}__", _decide)


class LoggedNumbers:
    """Hands out those stand-ins, and counts each as a host sync."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._meters = context.meters

    def install(self, patches: PatchTable) -> None:
        settings = self._context.settings
        is_needed = settings.is_step and not (settings.executes or settings.samples)
        patches.apply(
            Patch("torch:Tensor.item", self._item, is_needed),
            Patch("torch:Tensor.__float__", self._float, is_needed),
        )

    def _item(self, original: Callable[[torch.Tensor], object], tensor: torch.Tensor) -> object:
        __tracebackhide__ = True
        ownership = self._meters.ownership
        # Before the backward pass a number may well steer the step, so running it is safer.
        is_outside = ownership.running_module is None and self._context.settings.options.step
        is_outside &= not self._context.values.can_execute
        if not ((ownership.saw_backward or is_outside) and self._is_unknown(tensor)):
            return original(tensor)
        number = _UnknownFloat(_ASSUMED) if tensor.is_floating_point() else _Unknown()
        number.require = functools.partial(self._context.values.require, "item()")
        self._record(tensor)
        return number

    def _float(self, original: Callable[[torch.Tensor], float], tensor: torch.Tensor) -> float:
        """`float()` must return a plain float, whose uses cannot be seen, so this comes last."""
        __tracebackhide__ = True
        is_late = self._meters.ownership.saw_backward and not self._context.values.can_execute
        if not (is_late and self._is_unknown(tensor)):
            return original(tensor)
        self._record(tensor)
        return _ASSUMED

    def _is_unknown(self, tensor: torch.Tensor) -> bool:
        if tensor.numel() != 1 or tensor.dtype is torch.bool or tensor.is_complex():
            return False
        parts = map(self._context.values.form_of, stored_tensors(tensor))
        return any(form is not None and not form.deferred for form in parts)

    def _record(self, tensor: torch.Tensor) -> None:
        meters, line = self._meters, callers.model_line()
        if awaited := [one for one in meters.storages.under(tensor) if one.is_awaited]:
            meters.recorder.record_host_sync(meters.ownership.here(), awaited)
        self._context.values.note_stand_in(line)
        meters.tree.remark(
            f"The step reads a computed number, which is taken to be only logged, at {line}"
        )

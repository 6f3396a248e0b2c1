"""Reads and writes of tensors that the dispatcher does not see."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.utils.dlpack

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.abstract.weightless import HasNoValues, Weightless
from pytest_flops.engines.torch.forms import Form
from pytest_flops.engines.torch.intercept.context import Context
from pytest_flops.engines.torch.intercept.escapes import Escapes

_COPIES = ("tolist", "numpy")
_ADDRESSES = ("numpy", "data_ptr", "__dlpack__")
# The dispatch mode sees these, except where `torch.tensor` reads the items of a list.
_NUMBERS = ("__float__", "__int__", "__index__", "__complex__")


class Readers:
    """Gives such a read real values or ends the pass, and counts it as a host sync."""

    def __init__(self, context: Context, escapes: Escapes) -> None:
        self._context = context
        self._meters = context.meters
        self._escapes = escapes

    def install(self, patches: Patches) -> None:
        for name in dict.fromkeys(_COPIES + _ADDRESSES):
            patches.wrap(torch.Tensor, name, functools.partial(self._read, name))
        if hasattr(torch.Tensor, "const_data_ptr"):
            patches.wrap(torch.Tensor, "const_data_ptr", functools.partial(self._read, "data_ptr"))
        for holder in (torch, torch.utils.dlpack):
            patches.wrap(holder, "to_dlpack", functools.partial(self._read, "__dlpack__"))
        if not self._context.settings.is_watching:
            for name in _NUMBERS:
                patches.wrap(torch.Tensor, name, functools.partial(self._read_number, name))
            setter = functools.partial(self._set_data, torch.Tensor.data.__set__)  # type: ignore[attr-defined]
            patches.set(torch.Tensor, "data", property(compat.TENSOR_DATA.__get__, setter))

    def _read(
        self,
        name: str,
        original: Callable[..., object],
        tensor: torch.Tensor,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        __tracebackhide__ = True
        context, how = self._context, name.strip("_")
        if not self._meters.activity.is_on:
            return original(tensor, *args, **kwargs)
        if name in _COPIES and any(part.is_awaited for part in self._meters.storages.under(tensor)):
            self._meters.recorder.record_host_sync(self._meters.ownership.here())
        form = None if context.settings.executes else context.values.form_of(tensor)
        if form is not None:
            if context.sampler is None or name != "tolist":
                context.values.require(f"{how}()", form.deferred)
            return original(context.sampler.read(tensor, f"{how}()"), *args, **kwargs)
        if isinstance(tensor, Weightless):
            raise HasNoValues(f"{how}()")
        self._escapes.on_escape(tensor, how)
        return original(tensor, *args, **kwargs)

    def _read_number(
        self, name: str, original: Callable[[torch.Tensor], object], tensor: torch.Tensor
    ) -> object:
        __tracebackhide__ = True
        context = self._context
        if self._meters.activity.is_on and not context.settings.executes and not context.sampler:
            form = context.values.form_of(tensor)
            if form is not None:
                context.values.require(f"{name.strip('_')}()", form.deferred)
        return original(tensor)

    def _set_data(
        self,
        original: Callable[[torch.Tensor, torch.Tensor], None],
        tensor: torch.Tensor,
        source: torch.Tensor,
    ) -> None:
        if not self._meters.activity.is_on:
            original(tensor, source)
            return
        values, storages = self._context.values, self._meters.storages
        form = values.form_of(source)
        with compat.modes_paused():
            if isinstance(tensor, Weightless):
                tensor.become(form or Form.of(source), storages.of(source))
                return
            self._context.journal.before_rebinding(tensor)
            if form is not None:
                storage, source = storages.of(source), form.on(tensor.device)
                storages.bind(source, storage)
                values.mark_stale(source, form.deferred)
            compat.TENSOR_DATA.__set__(tensor, source)

"""Reads and writes of tensors that the dispatcher does not see."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack

from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.abstract.weightless import HasNoValues, Weightless
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.forms import Form
from pytest_flops.engines.torch.outside.escapes import Escapes

_COPIES = ("tolist", "numpy")
_ADDRESSES = ("data_ptr", "__dlpack__")
# The dispatch mode sees these methods, except where `torch.tensor` reads the items of a list.
_NUMBERS = ("__float__", "__int__", "__index__", "__complex__")


class Readers:
    """Gives such a read real values or ends the pass, and counts it as a host sync."""

    def __init__(self, context: Context, escapes: Escapes) -> None:
        self._context = context
        self._meters = context.meters
        self._escapes = escapes

    def install(self, patches: PatchTable) -> None:
        def reader(target: str, name: str, is_needed: bool = True) -> Patch:
            return Patch(target, functools.partial(self._read, name), is_needed)

        has_const = hasattr(torch.Tensor, "const_data_ptr")
        patches.apply(
            *(reader(f"torch:Tensor.{name}", name) for name in (*_COPIES, *_ADDRESSES)),
            reader("torch:Tensor.const_data_ptr", "data_ptr", has_const),
            reader("torch:to_dlpack", "__dlpack__"),
            reader("torch.utils.dlpack:to_dlpack", "__dlpack__"),
            Patch("torch:UntypedStorage.data_ptr", self._escapes.on_storage_address),
        )
        if not self._context.settings.is_watching:
            original = inspect.getattr_static(torch.Tensor, "data").__set__
            setter: Any = functools.partial(patches.guarded(self._set_data), original)
            patches.set(torch.Tensor, "data", property(compat.TENSOR_DATA.__get__, setter))
        # A weightless tensor has such methods of its own, so only stale real ones need these.
        self._context.values.on_first_stale = lambda: patches.apply(
            *(
                Patch(f"torch:Tensor.{name}", functools.partial(self._read_number, name))
                for name in _NUMBERS
            )
        )
        patches.callback(setattr, self._context.values, "on_first_stale", lambda: None)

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
        if not context.settings.executes and not context.sampler:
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
        values, storages = self._context.values, self._meters.storages
        form = values.form_of(source)
        with compat.modes_paused():
            if isinstance(tensor, Weightless):
                tensor.become(form or Form.of(source), storages.of(source))
                return
            self._context.journal.before_rebinding(tensor)
            if form is not None:
                storage, source = storages.of(source), form.on(tensor.device)
                storages.real.bind(source, storage)
                values.mark_stale(source, form.deferred)
            compat.TENSOR_DATA.__set__(tensor, source)

"""Tensors with a shape and no storage, which report a real device."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

import torch

from pytest_flops.common.errors import FlopsError
from pytest_flops.engines.torch import active, compat

CPU = torch.device("cpu")

# Ways to read a tensor's values that do not pass through the dispatcher.
READERS = (
    "tolist",
    "numpy",
    "data_ptr",
    "__dlpack__",
    "__float__",
    "__int__",
    "__index__",
    "__complex__",
)


class Form:
    """All that is known of a weightless tensor. Equal forms are one object, which hashes fast."""

    __slots__ = ("__weakref__", "deferred", "device", "dtype", "shape", "stride")
    _interned: weakref.WeakValueDictionary[Any, Form] = weakref.WeakValueDictionary()

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    deferred: bool  # the values need no weights, and were skipped only for their size or cost

    @classmethod
    def of(cls, like: torch.Tensor, device: Any = None, deferred: bool = False) -> Form:
        key = like.shape, like.stride(), like.dtype, real_device(device or like.device), deferred
        form = cls._interned.get(key)
        if form is None:
            form = cls._interned[key] = cls()
            form.shape, form.stride, form.dtype, form.device, form.deferred = key
        return form

    @classmethod
    def dense(cls, shape: Any, dtype: torch.dtype, device: Any, deferred: bool = False) -> Form:
        with compat.modes_paused():
            return cls.of(torch.empty(shape, dtype=dtype, device="meta"), device, deferred)

    def tensor(self) -> Weightless:
        tensor: Weightless = compat.make_wrapper(
            Weightless, self.shape, self.stride, 0, None, self.dtype, torch.strided, self.device
        )
        tensor.form = self
        return tensor

    def on(self, device: Any) -> torch.Tensor:
        """An uninitialised plain tensor of this form."""
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


def real_device(device: torch.device) -> torch.device:
    return CPU if device.type == "meta" else device


class Weightless(torch.Tensor):
    form: Form

    __torch_function__ = compat.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, *rest: Any, **keywords: Any) -> Any:  # type: ignore[override]
        if "_has_compatible_shallow_copy_type" in str(func):  # asked by `become`
            return True
        if session := active.local.session:  # code that switches dispatch modes off
            session.values.require(str(func))
        _refuse(str(func))  # during a count, its mode answers before this is asked

    def become(self, form: Form) -> None:
        compat.TENSOR_DATA.__set__(self, form.tensor())
        self.form = form

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Weightless(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __deepcopy__(self, memo: Any) -> Any:
        copy = self.form.tensor().requires_grad_(self.requires_grad)
        copy.__dict__.update(self.__dict__)
        return copy


def _refuse(use: str) -> NoReturn:
    raise FlopsError(
        f"{use} was given a weightless tensor, which pytest_flops.count made and which has no "
        "values. The model kept it somewhere that the count could not restore, such as a global "
        "or an lru_cache, or passed it to another thread. Clear that cache, or count with "
        ".using(execute='always')."
    )


def _reader(name: str) -> Any:
    def read(tensor: Weightless, *args: Any, **kwargs: Any) -> NoReturn:
        if session := active.local.session:
            session.values.require(f"{name.strip('_')}()", tensor.form.deferred)
        _refuse(name)

    return read


for _name in READERS:
    setattr(Weightless, _name, _reader(_name))

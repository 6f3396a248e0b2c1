"""Tensors with a shape and no memory, which report a real device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from pytest_flops.common.errors import FlopsError
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.forms import Form
from pytest_flops.engines.torch.memory.allocations import Backed, Storage
from pytest_flops.engines.torch.rules.operators import operator_of
from pytest_flops.model.peak import MemoryKind

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class HasNoValues(FlopsError):
    """A weightless tensor was used where no count could answer for it."""

    def __init__(self, use: str, is_work: bool = False) -> None:
        """`is_work` says that the use is arithmetic, which the count cannot see."""
        super().__init__(
            f"{use} was given a weightless tensor, which pytest_flops.count made and which has no "
            "values. The model kept it somewhere that the count could not restore, such as a "
            "global, or passed it to another thread. Clear that, or count with "
            ".using(execute='always')."
        )
        self.use, self.is_work = use, is_work


def weightless(form: Form, storage: Storage) -> Weightless:
    tensor: Weightless = compat.make_wrapper(
        Weightless, form.shape, form.stride, 0, None, form.dtype, torch.strided, form.device
    )
    compat.refuse_data_pointer(tensor)  # C++ code then gets an error, and not a null pointer.
    tensor.form = form
    tensor.backing = storage
    return tensor


def _as_number(name: str) -> Callable[[torch.Tensor], Any]:
    """`torch.tensor` reads the items of a list through such a method, with dispatch turned off."""

    def read(tensor: torch.Tensor) -> Any:
        __tracebackhide__ = True
        if compat.is_dispatch_off():
            raise HasNoValues(f"{name.strip('_')}()")
        return getattr(torch.Tensor, name)(tensor)

    return read


class Weightless(Backed):
    """Stands for a weight, or for anything computed from one. `weightless` makes these."""

    __slots__ = ("backing", "form")  # A long loop keeps many of these, and a dict is large.
    form: Form

    __torch_function__ = compat.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: object,
        types: Sequence[type],
        args: Sequence[Weightless] = (),
        kwargs: object = None,
    ) -> object:
        """Handle an operator that no count sees. During a count, its dispatch mode
        answers first.
        """
        # PyTorch asks this when `become` sets the tensor's data.
        if func is compat.SHALLOW_COPY_PROBE:
            return True
        if func in _ALIASES:
            return weightless(args[0].form, args[0].backing)
        if any(other is not Weightless for other in types):
            return NotImplemented  # A subclass among the other operands must unwrap itself first.
        operator = operator_of(func)
        is_look = operator.reads_values or operator.name in ("_to_copy", "clone")
        raise HasNoValues(str(func), is_work=not is_look)

    def become(self, form: Form, storage: Storage) -> None:
        compat.TENSOR_DATA.__set__(self, weightless(form, storage))
        self.form, self.backing = form, storage

    def untyped_storage(self) -> torch.UntypedStorage:
        self.backing.allocations.was_exposed = True
        memory = _WeightlessStorage(self.backing.nbytes, device="meta")  # type: ignore[no-untyped-call]
        memory.backing = self.backing
        return memory

    __float__ = _as_number("__float__")
    __int__ = _as_number("__int__")
    __index__ = _as_number("__index__")
    __complex__ = _as_number("__complex__")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Weightless(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __deepcopy__(self, memo: object) -> Weightless:
        copy = weightless(self.form, self.backing)
        copy.requires_grad_(self.requires_grad).__dict__.update(self.__dict__)
        return copy

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise HasNoValues("pickle")

    def as_subclass(self, cls: type) -> NoReturn:
        raise HasNoValues(f"as_subclass({cls.__name__})")

    def map_(self, *arguments: object) -> NoReturn:
        raise HasNoValues("map_()", is_work=True)

    def map2_(self, *arguments: object) -> NoReturn:
        raise HasNoValues("map2_()", is_work=True)

    def share_memory_(self) -> NoReturn:
        raise HasNoValues("share_memory_()")


class _ParameterFlag:
    """Marks a storage as a weight when `nn.Parameter` sets this flag, as in FSDP's gathering."""

    def __get__(self, tensor: Weightless, owner: type) -> object:
        return vars(tensor).get(compat.PARAMETER_FLAG, False)

    def __set__(self, tensor: Weightless, is_parameter: bool) -> None:
        vars(tensor)[compat.PARAMETER_FLAG] = is_parameter
        tensor.backing.classify(MemoryKind.WEIGHTS)


setattr(Weightless, compat.PARAMETER_FLAG, _ParameterFlag())


class _WeightlessStorage(torch.UntypedStorage):
    """A storage without an address. FSDP changes its size to free a gathered weight."""

    backing: Storage

    def resize_(self, size: int) -> _WeightlessStorage:
        self.backing.resize(size)
        super().resize_(size)
        return self

    def data_ptr(self) -> NoReturn:
        raise HasNoValues("data_ptr()")

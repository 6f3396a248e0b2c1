"""Work that is done outside PyTorch, on memory that a tensor has handed out.

Handing values out is no work, since the model may only log them. It becomes hidden work when
something comes back: other memory, a change to memory that was handed out, or an output.
"""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

import torch
from torch.autograd import Function

from pytest_flops.common import nest
from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.torch import activity, callers, compat
from pytest_flops.engines.torch.abstract.values import is_abstract
from pytest_flops.engines.torch.abstract.weightless import Weightless, weightless
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.forms import tensors_in
from pytest_flops.engines.torch.rules.operators import Operator
from pytest_flops.engines.torch.rules.registry import is_inexact, is_plain
from pytest_flops.model.tree import Uncounted

_OUTSIDE = {"numpy": "NumPy", "tolist": "Python", "dlpack": "DLPack", "data_ptr": "raw pointer"}
_LONGEST_LITERAL = 16  # A list of more numbers than this was hardly written out by hand.


class _Contents(NamedTuple):
    """A fingerprint that is equal for the same values, in any container and precision."""

    size: int
    checksum: int


@dataclass
class _Loan:
    """Memory whose address has been given to outside code, which can write to it at any time."""

    memory: weakref.ref[torch.UntypedStorage]
    checksum: int
    item: Uncounted  # This is listed as uncounted if the memory changes.
    is_derived: bool


class Escapes:
    """Lists such work as hidden, and keeps its writes from outliving a count."""

    def __init__(self, context: Context, modules: Sequence[torch.nn.Module]) -> None:
        self._context = context
        self._meters = context.meters
        self._storages = context.meters.storages
        self._modules = modules
        # While this is set, the mode must pass each operator through `around_operator`.
        self.is_open = False
        self._loans: dict[int, _Loan] = {}
        # This describes how a tensor with computed values last left PyTorch.
        self._latest: Uncounted | None = None
        # This module was the last to hand out new memory, which outside code may fill.
        self._blank: str | None = None
        # These values are copies, so their return to PyTorch is no sign of work.
        self._copied: set[_Contents] = set()
        self._backed: list[weakref.ref[Weightless]] | None = None
        # A result that is computed from the values which left is likely to have one of these sizes.
        self._sizes: set[int] = set()
        self._has_lists = self._has_values = False

    def on_storage_address(
        self, original: Callable[[torch.UntypedStorage], int], memory: torch.UntypedStorage
    ) -> int:
        storage = self._storages.real.storage_at(memory)
        if callers.is_models(callers.caller()):
            if storage is not None and storage.stale is not None:
                self._context.values.require("data_ptr()", storage.stale)
            with activity.paused():
                whole = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
            self.on_escape(whole, "data_ptr")
        return original(memory)

    def on_escape(self, tensor: torch.Tensor, how: str) -> None:
        """Note that a tensor's values or address leave PyTorch through the method `how`."""
        is_pointer, is_list = how == "data_ptr", how == "tolist"
        if not is_plain(tensor) or is_abstract(tensor) or compat.inner_tensors(tensor) is not None:
            return
        if is_pointer and not callers.is_models(callers.caller()):
            return
        storage, frame = self._storages.of(tensor), self._meters.ownership.here()
        if not is_list:
            self._context.journal.before_write(tensor, self._storages)
        if frame.muted or self._is_between_calls():
            return
        is_single = tensor.numel() <= 1 and not is_pointer
        if is_single or (is_list and not (storage.is_derived and is_inexact(tensor))):
            self._has_lists = True  # Sizes and single numbers only steer the model's own code.
            return
        item = self._item(how)
        if not is_list:
            self._lend(tensor.untyped_storage(), item, storage.is_derived)
        self.is_open = True
        if storage.is_derived:
            self._latest = item
            if not is_pointer:
                self._note_values(tensor, is_list)
        elif storage.is_new and tensor.numel() > 1 and (is_pointer or is_inexact(tensor)):
            self._blank = item.module
        # One module has handed out both an operand and new memory for a result. That is listed at
        # once, since work on a spec's zeros may leave the new memory unchanged.
        if self._latest is not None and self._latest.module == self._blank:
            self._meters.tree.cannot_count(self._latest)

    @contextlib.contextmanager
    def lending(self, tensors: list[torch.Tensor], extension: str) -> Iterator[None]:
        """Watch the operands during a call of a compiled function, which can write to
        any of them.
        """
        item, is_muted = self._extension_item(extension), self._meters.ownership.here().muted
        lent = list(filter(_has_memory, tensors))
        for tensor in lent:
            storage = self._storages.of(tensor)
            if storage.stale is not None:
                self._context.values.require(f"{extension}()", storage.stale)
            self._context.journal.before_write(tensor, self._storages)
            if not is_muted:
                self._lend(tensor.untyped_storage(), item, is_derived=True)
        self.is_open = True
        outer, self._backed = self._backed, []
        try:
            self._back(tensors)
            yield
        finally:
            backed, self._backed = self._backed, outer
            with activity.paused():
                for reference in backed:
                    if (alive := reference()) is not None:
                        alive.become(alive.form, alive.backing)
        for tensor in () if is_muted else lent:
            if (loan := self._loan_of(tensor)) is not None:
                self._check(loan)

    def _back(self, value: object) -> None:
        """Give weightless tensors memory while an extension runs, or it would read a
        null pointer.
        """
        if self._backed is not None:
            for tensor in nest.leaves(value, Weightless):
                with activity.paused():
                    backed = weightless(tensor.form, tensor.backing)
                    compat.back_with_blank_memory(backed, tensor.form.nbytes)
                    compat.TENSOR_DATA.__set__(tensor, backed)
                self._backed.append(weakref.ref(tensor))

    def list_extension(self, extension: str) -> None:
        if not self._meters.ownership.here().muted:
            self._meters.tree.cannot_count(self._extension_item(extension))

    def _extension_item(self, extension: str) -> Uncounted:
        name, path = _function_name(), self._meters.ownership.here().node.path
        reason = f"it computes outside PyTorch, in {extension}()"
        return Uncounted(name or extension, path, reason, target=name or extension)

    def _is_between_calls(self) -> bool:
        """Return whether a step is outside its model, where it loads batches and
        computes metrics.
        """
        return (
            self._context.settings.is_step
            and self._meters.ownership.running_module is None
            and compat.graph_task() < 0
            and _applying() is None
        )

    def _item(self, how: str) -> Uncounted:
        name, path = _function_name(), self._meters.ownership.here().node.path
        reason = f"it computes outside PyTorch, through {how}()"
        return Uncounted(name or _OUTSIDE[how], path, reason, target=name)

    def _lend(self, memory: torch.UntypedStorage, item: Uncounted, is_derived: bool) -> None:
        key = compat.storage_id(memory)
        loan = self._loans.get(key)
        if loan is not None and loan.memory() is memory:
            loan.item = item
        elif memory.device.type == "cpu":
            self._loans[key] = _Loan(weakref.ref(memory), _checksum(memory), item, is_derived)

    def _note_values(self, tensor: torch.Tensor, is_list: bool) -> None:
        if not self._has_values:  # Tables that the model holds already are no results.
            arrays = loaded_types("numpy:ndarray")
            held = (v for m in self._modules for v in vars(m).values() if isinstance(v, arrays))
            self._copied.update(filter(None, map(_contents, held)))
        self._has_values = True
        self._has_lists |= is_list
        self._copied.update(filter(None, [_contents(tensor)]))
        if is_inexact(tensor):
            self._sizes |= {tensor.numel(), *tensor.shape} - {1}

    def around_operator(
        self,
        operator: Operator,
        args: Sequence[object],
        kwargs: dict[str, object],
        run: Callable[[], object],
    ) -> object:
        """Run an operator, and check whether outside code has made or changed its operands."""
        __tracebackhide__ = True
        if self._is_between_calls():
            self._latest = self._blank = None
            self._loans.clear()
            self.is_open = False
            return run()
        is_literal = operator.name == "lift_fresh"
        operands = list(filter(_has_memory, tensors_in((args, kwargs))))
        if not self._meters.ownership.here().muted:
            for tensor in operands:
                self._on_operand(tensor, is_literal, not operator.is_view)
        result = run()
        self._back(result)
        if operator.written and not operator.is_view:
            for tensor in filter(_has_memory, operator.written_tensors(args, kwargs)):
                if (loan := self._loan_of(tensor)) and (memory := loan.memory()) is not None:
                    loan.checksum = _checksum(memory)
        return result

    def _on_operand(self, tensor: torch.Tensor, is_literal: bool, is_read: bool) -> None:
        if (loan := self._loan_of(tensor)) is not None:
            if is_read or is_literal:
                self._check(loan)
            return
        if (
            self._latest is None
            or not self._has_values
            or self._storages.real.storage_of(tensor) is not None
        ):
            return
        is_foreign = not tensor.untyped_storage().resizable()
        is_like = tensor.numel() in self._sizes or tensor.numel() > _LONGEST_LITERAL
        is_computed = is_literal and is_like and bool(self._sizes) and is_inexact(tensor)
        if (is_foreign or is_computed) and _contents(tensor) not in self._copied:
            self._meters.tree.cannot_count(self._latest)

    def _loan_of(self, tensor: torch.Tensor) -> _Loan | None:
        memory = tensor.untyped_storage()
        loan = self._loans.get(compat.storage_id(memory))
        if loan is not None and loan.memory() is memory:
            return loan
        return None if memory.resizable() else self._loan_at(compat.address_of(memory))

    def _loan_at(self, address: int) -> _Loan | None:
        for key, loan in list(self._loans.items()):
            if (memory := loan.memory()) is None:
                del self._loans[key]
            elif 0 <= address - compat.address_of(memory) < memory.nbytes():
                return loan
        return None

    def _check(self, loan: _Loan) -> None:
        memory = loan.memory()
        if memory is None or (checksum := _checksum(memory)) == loan.checksum:
            return
        loan.checksum = checksum
        # A change that needs no computed values is only bookkeeping, such as a step counter.
        if loan.is_derived or self._latest is not None:
            self._meters.tree.cannot_count(loan.item)
            if (storage := self._storages.real.storage_at(memory)) is not None:
                storage.is_derived = True

    def on_output(self, output: object) -> None:
        """Check the model's output for outside work. A mere conversion of a tensor is none."""
        if not self.is_open:
            return
        tensors = list(nest.leaves(output, torch.Tensor, nest.is_data))
        for tensor in filter(_has_memory, tensors):
            self._on_operand(tensor, is_literal=False, is_read=False)
        for loan in list(self._loans.values()):
            self._check(loan)
        if self._latest is None or not self._has_values:
            return
        arrays = list(nest.leaves(output, loaded_types("numpy:ndarray"), nest.is_data))
        results = [array for array in arrays if self._loan_at(array.ctypes.data) is None]
        if not (tensors or arrays or self._has_lists) and (numbers := _numbers_in(output)):
            results.append(numbers)
        if any(_contents(result) not in self._copied for result in results):
            self._meters.tree.cannot_count(self._latest)


def _has_memory(tensor: torch.Tensor) -> bool:
    is_whole = is_plain(tensor) and compat.inner_tensors(tensor) is None
    return is_whole and not is_abstract(tensor) and compat.has_storage(tensor)


def _checksum(memory: torch.UntypedStorage) -> int:
    size = memory.nbytes()
    return size and zlib.crc32((ctypes.c_char * size).from_address(compat.address_of(memory)))


def _contents(values: object) -> _Contents | None:
    """Return a fingerprint of an array, or None if it does not hold numbers.

    An array of zeros gives None too. Most work on a spec's zeros gives zeros, so they prove no
    copy.
    """
    if isinstance(values, loaded_types("numpy:ndarray")):
        if values.dtype.kind not in "biuf":  # type: ignore[attr-defined]
            return None
        values = values.astype("float32", order="C")  # type: ignore[attr-defined]
    with activity.paused(), torch.no_grad():
        flat = torch.real(torch.as_tensor(values).cpu().flatten())
        flat = flat.to(torch.float32, copy=True)
        return _Contents(len(flat), _checksum(flat.untyped_storage())) if flat.any() else None


def _numbers_in(output: object) -> list[float]:
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [number for part in output for number in _numbers_in(part)]
    is_number = isinstance(output, (float, *loaded_types("numpy:floating")))
    return [float(output)] if is_number else []  # type: ignore[arg-type]


def _function_name() -> str | None:
    """Return the name of the model's running autograd Function, the best target for a cost."""
    cls = _applying() or compat.running_function()
    return None if cls is None or cls.__module__.startswith("torch.") else cls.__name__


def _applying() -> type | None:
    """Return the autograd Function whose `forward` is on the stack."""
    if torch.is_grad_enabled():
        return None
    owners = {
        getattr(inspect.unwrap(vars(cls)["forward"]), "__code__", None): cls
        for cls in _subclasses(Function)
        if "forward" in vars(cls)
    }
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code not in owners:
        frame = frame.f_back
    return None if frame is None else owners[frame.f_code]


def _subclasses(cls: type) -> Iterator[type]:
    subclass: type
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)

"""The emulated GPU between counts, where `fake_device` lets a model be built without memory.

Small tensors are really computed. An operator that would make or touch a large one is skipped, and
its results are blank: they have their shapes and no values.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from pytest_flops.common import nest
from pytest_flops.devices import Device
from pytest_flops.engines.torch import activity
from pytest_flops.engines.torch import compat as torch_compat
from pytest_flops.engines.torch.abstract import blank
from pytest_flops.engines.torch.abstract.weightless import Weightless
from pytest_flops.engines.torch.cuda import compat, gpu
from pytest_flops.engines.torch.forms import stored_tensors, tensors_in
from pytest_flops.engines.torch.rules import shapes
from pytest_flops.engines.torch.rules.operators import Operator, operator_of
from pytest_flops.engines.torch.rules.registry import is_plain

_ALWAYS_REAL = 1 << 18  # A tensor of up to this many bytes keeps its values.
_MOST_EACH = 1 << 22  # So does one of up to this many, while all such tensors together ...
_MOST_TOGETHER = 1 << 27  # ... take no more than this.

# This says of a tensor's memory whether it was put on the host or on the GPU.
_places: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()


def is_open() -> bool:
    return any(isinstance(one, IdleGpu) for one in gpu.opened)


def moved_to_host() -> list[torch.UntypedStorage]:
    """Return the memory that was pinned or taken off the GPU, which a count leaves on the host."""
    return [memory for memory, on_host in list(_places.items()) if on_host] if is_open() else []


def _memory_of(tensors: object) -> list[torch.UntypedStorage]:
    with compat.functions_paused():
        parts = (part for tensor in tensors_in(tensors) for part in stored_tensors(tensor))
        real = (part for part in parts if not isinstance(part, Weightless) and part.is_cpu)
        return [part.untyped_storage() for part in real if torch_compat.has_storage(part)]


class IdleGpu(gpu.Gpu):
    """A tensor is on the host unless it was put on the GPU, as on a real machine."""

    def __init__(self, device: Device, count: int) -> None:
        super().__init__(device, count)
        self.executes = True
        self._thread = threading.get_ident()
        self._real: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @property
    def is_on(self) -> bool:
        # PyTorch's modes, which translate the device, hold only in the thread that entered them.
        return threading.get_ident() == self._thread and not activity.is_counting()

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        # PyTorch moves a tensor to its mesh's device when it shards it, which we do not see.
        unless_put = not torch_compat.has_dtensors(tensor)
        return all(_places.get(memory, unless_put) for memory in _memory_of(tensor))

    def put(self, tensors: object, on_host: bool) -> None:
        _places.update(dict.fromkeys(_memory_of(tensors), on_host))

    def made_from_data(self, tensor: torch.Tensor, on_host: bool) -> None:
        if not on_host:
            self.put(tensor, on_host)

    def note_read(self, tensor: torch.Tensor) -> None:
        if any(map(blank.is_blank, stored_tensors(tensor))):
            warnings.warn(
                "This tensor has no values, because fake_device skips the work on large tensors "
                "and all that follows from them. What is read from it here has no meaning.",
                stacklevel=3,
            )

    def synchronize(self) -> None:
        """Nothing is counted between counts."""

    def may_tell_import(self, module: str) -> bool:
        return True

    def can_afford(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Say whether these tensors may have real memory."""
        largest = max((tensor.untyped_storage().nbytes() for tensor in tensors), default=0)
        if not _ALWAYS_REAL < largest <= _MOST_EACH:
            return largest <= _ALWAYS_REAL
        return sum(memory.nbytes() for memory in self._real) + largest <= _MOST_TOGETHER

    def pay_for(self, tensors: object) -> None:
        self._real.update(one for one in _memory_of(tensors) if one.nbytes() > _ALWAYS_REAL)


class SkipLargeWork(torch_compat.DispatchMode):
    """Runs each operator between counts or skips it, and notes where its results are."""

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        __tracebackhide__ = True
        idle, kwargs = gpu.current(), kwargs or {}
        if torch_compat.wraps_tensors(types, Weightless):
            return NotImplemented  # That subclass unwraps itself, and we see what it runs.
        has_no_memory = compat.is_faking() or {Weightless, torch_compat.FakeTensor} & set(types)
        if has_no_memory or not isinstance(idle, IdleGpu):
            return func(*args, **kwargs)
        operator = operator_of(func)
        if operator.is_view:
            return func(*args, **kwargs)
        with compat.functions_paused():
            return self._call(idle, operator, args, kwargs)

    def _call(self, idle: IdleGpu, operator: Operator, args: Sequence[Any], kwargs: Any) -> object:
        __tracebackhide__ = True
        operands = tensors_in((args, kwargs))
        if operator.is_composite and not any(one.is_nested for one in operands):
            with self:  # Inference mode skips autograd, where such operators are taken apart.
                return torch_compat.decompose(operator.func, *args, **kwargs)
        device = kwargs.get("device")
        if device.type != "cpu" if device else any(not one.is_cpu for one in operands):
            return operator.func(*args, **kwargs)  # The result is on the meta device.
        from_gpu = any(_places.get(memory) is False for memory in _memory_of(operands))
        on_host = not from_gpu if idle.makes_on_host is None else idle.makes_on_host
        written = operator.written_tensors(args, kwargs)
        has_blank = any(map(blank.is_blank, operands))
        # Weights that come from the meta device or from the GPU would take as much on the host.
        is_limited = from_gpu or not on_host or any(one.is_meta for one in operands)
        result = _SMALL
        if has_blank or (is_limited and not written):
            result = _skipped(idle, operator, args, kwargs, written, has_blank)
        if result is _SMALL:
            result = operator.func(*args, **kwargs)
            if is_limited:
                idle.pay_for(result)
        if not written and (from_gpu or not on_host):
            idle.put(result, on_host)
        return result


_SMALL = object()  # This stands for the result of a call that has to be run after all.


def drop_large_weight(module: torch.nn.Module, name: str, weight: torch.Tensor | None) -> None:
    """A model that is built on the host and then moved must not fill the host's memory."""
    idle = gpu.current()
    if not isinstance(idle, IdleGpu) or type(weight) is not torch.nn.Parameter:
        return
    with compat.functions_paused(), torch_compat.modes_paused():
        if not (weight.is_cpu and is_plain(weight)) or blank.is_blank(weight):
            return
        if not idle.is_on_host(weight) or idle.can_afford([weight]):
            idle.pay_for(weight)
        else:
            weight.data = blank.blank_like(weight)


def _skipped(
    idle: IdleGpu,
    operator: Operator,
    args: Sequence[Any],
    kwargs: Any,
    written: list[torch.Tensor],
    has_blank: bool,
) -> object:
    __tracebackhide__ = True
    if not has_blank and shapes.size_bound((args, list(kwargs.values()))) * 16 <= _ALWAYS_REAL:
        return _SMALL
    for tensor in written:
        blank.mark(tensor)
    if len(written) == 1 and written[0] is args[0] and operator.qualified_name.endswith("_"):
        return args[0]  # Most initializers come this way, and their meta kernels are slow.
    try:
        twins, result = shapes.infer(operator, args, kwargs)
    except shapes.ShapeNeedsValues:
        return _SMALL  # Pages that were never written can be read, and take no memory for it.
    if not has_blank and idle.can_afford(tensors_in(result)):
        return _SMALL
    operands = dict(zip(map(id, twins), tensors_in((args, kwargs)), strict=True))

    def real(twin: torch.Tensor) -> torch.Tensor:
        return operands[id(twin)] if id(twin) in operands else blank.blank_like(twin)

    return nest.mapped(real, result, torch.Tensor)

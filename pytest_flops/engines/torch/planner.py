"""Deciding, once for each operator and signature, what a weightless count does with a call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from pytest_flops.common import nest
from pytest_flops.engines.torch import compat, shapes
from pytest_flops.engines.torch.operators import Operator
from pytest_flops.engines.torch.rules.registry import is_plain, is_sparse
from pytest_flops.engines.torch.values import Values
from pytest_flops.engines.torch.weightless import CPU, Form, Weightless
from pytest_flops.model.operation import FREE, Work

_CHEAP_ELEMENTS = 1 << 20
_AS_THEY_ARE = frozenset(
    {int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
)
# These take only a shape, dtype or device from their operand, so their values can be known. The
# number is the share of the size limit up to which they are: dropout's masks are not worth making.
_FACTORIES = {
    **dict.fromkeys(("zeros_like", "ones_like", "full_like"), 8),
    **dict.fromkeys(("new_zeros", "new_ones", "new_full"), 8),
    **dict.fromkeys(("empty_like", "new_empty", "new_empty_strided"), 2048),
    **dict.fromkeys(("rand_like", "randn_like", "randint_like"), 2048),
}
_RESHAPES = frozenset({"view", "_unsafe_view", "t", "transpose", "permute", "slice", "unsqueeze"})


@dataclass(frozen=True, slots=True)
class Operand:
    """In a result: the tensor operand at this position."""

    position: int


@dataclass(slots=True)
class Plan:
    result: Any = None  # Forms, Operands and plain values, nested as the operator returns them
    work: Work | None = None  # None if the rule must see each call
    written: tuple[tuple[int, Form], ...] = ()
    runs: bool = False
    free_result: Form | None = None  # set for a mere reshape, whose owner does not matter


RUN = Plan(runs=True)


class Planner:
    def __init__(self, values: Values, limit: int) -> None:
        self._values = values
        self._limit = limit
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._is_frugal = False

    @contextlib.contextmanager
    def frugal(self) -> Iterator[None]:
        """For a block whose tensors nobody can read or keep, so that none need be real."""
        before, self._is_frugal = self._is_frugal, True
        try:
            yield
        finally:
            self._is_frugal = before

    def plan(self, operator: Operator, args: Any, kwargs: Any) -> tuple[Plan, list[torch.Tensor]]:
        """The plan for a call, and its tensor operands."""
        tensors: list[torch.Tensor] = []
        key: list[Any] = [id(operator), self._is_frugal]
        self._describe(args, key, tensors)
        if kwargs:
            key.extend(kwargs)
            self._describe(kwargs.values(), key, tensors)
        signature = tuple(key)
        plan = self._plans.get(signature)
        if plan is None:
            plan = self._plans[signature] = self._decide(operator, args, kwargs, tensors)
        return plan, tensors

    def _describe(self, items: Any, key: list[Any], tensors: list[torch.Tensor]) -> None:
        for item in items:
            cls = type(item)
            if cls is Weightless:
                key.append(item.form)
                tensors.append(item)
            elif cls in _AS_THEY_ARE:
                key.append(item)
            elif cls is list or cls is tuple:
                key.append((len(item),))
                self._describe(item, key, tensors)
            elif isinstance(item, torch.Tensor):
                key.append((cls, item.is_meta, self._unknown(item) or _describe_real(item)))
                tensors.append(item)
            else:  # 1, 1.0 and True are equal, but promote differently
                key.append((cls, item) if cls in nest.ATOMS else cls)

    def _unknown(self, tensor: torch.Tensor) -> Form | None:
        form = self._values.form_of(tensor)
        if form is None and isinstance(tensor, torch.nn.Parameter) and is_plain(tensor):
            # A weight that the count could not reach to replace.
            return None if is_lazy(tensor) else Form.of(tensor)
        return form

    def _decide(self, operator: Operator, args: Any, kwargs: Any, tensors: list[Any]) -> Plan:
        unknown = [form for form in map(self._unknown, tensors) if form is not None]
        if operator.is_view and tensors and not _has_no_storage(tensors[0]):
            is_weight = isinstance(tensors[0], torch.nn.Parameter) and unknown
            if not is_weight and not any(map(_has_no_storage, tensors)):
                return RUN  # a view of a stale tensor is stale by its storage
        bound = shapes.size_bound(args) * shapes.size_bound(kwargs.values())
        is_cheap = operator.is_builtin and bound <= (1 if self._is_frugal else _CHEAP_ELEMENTS)
        if not unknown and (is_cheap or operator.reads_values):
            return RUN
        deferred = operator.name in _FACTORIES or all(form.deferred for form in unknown)
        try:
            twins, result = shapes.infer(operator, args, kwargs)
        except Exception as error:
            if not unknown:
                return RUN
            if not isinstance(error, shapes.ShapeNeedsValues):
                raise
            name = operator.name.replace("_local_scalar_dense", "item")
            self._values.require(f"{name}()", deferred)
        cost = operator.rule and operator.rule(operator.call(args, kwargs, result))
        if not self._is_frugal and self._is_worth_running(operator, bool(unknown), result, cost):
            return RUN
        device = kwargs.get("device") or _device_of(tensors)
        positions = {id(twin): position for position, twin in enumerate(twins)}
        written = {id(tensor) for tensor in operator.written_tensors(args, kwargs)}

        def output(tensor: torch.Tensor) -> Form | Operand:
            position = positions.get(id(tensor))
            if position is not None and id(tensors[position]) in written:
                return Operand(position)
            return Form.of(tensor, device, deferred)

        plan = Plan(
            nest.mapped(output, result, torch.Tensor),
            cost if isinstance(cost, Work) and not any(map(is_sparse, tensors)) else None,
            tuple(
                (position, Form.of(twin, tensor.device, deferred))
                for position, (tensor, twin) in enumerate(zip(tensors, twins, strict=True))
                if id(tensor) in written
            ),
        )
        if plan.work is FREE and type(plan.result) is Form and operator.name in _RESHAPES:
            plan.free_result = plan.result
        return plan

    def _is_worth_running(self, operator: Operator, unknown: bool, result: Any, cost: Any) -> bool:
        """Real results are kept real if they are cheap: they may be read, or cached for later."""
        size = shapes.largest_bytes(result)
        if unknown:
            share = _FACTORIES.get(operator.name)
            return share is not None and size * share <= self._limit and compat.graph_task() < 0
        work = getattr(cost, "forward", cost)
        is_dear = not isinstance(work, Work) or sum(work) > 4 * self._limit
        return size <= self._limit and not (is_dear and (cost or not operator.is_builtin))

    def real_arguments(self, operator: Operator, args: Any) -> Any:
        """A factory's arguments, with a plain tensor in place of a weightless one."""
        form = self._unknown(args[0]) if operator.name in _FACTORIES else None
        if form is None:
            return args
        if operator.name.startswith("new_"):
            return (torch.empty(0, dtype=form.dtype, device=form.device), *args[1:])
        return (form.on(form.device), *args[1:])


def _has_no_storage(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Weightless) or tensor.is_meta


def _describe_real(tensor: torch.Tensor) -> tuple[Any, ...]:
    if is_lazy(tensor):
        return ()
    if is_plain(tensor):
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    return tensor.layout, tensor.dtype, None if tensor.is_nested else tensor.shape


def _device_of(tensors: list[torch.Tensor]) -> torch.device:
    """Scalars and indices on the CPU may meet tensors on an accelerator."""
    return next((t.device for t in tensors if t.device.type not in ("cpu", "meta")), CPU)

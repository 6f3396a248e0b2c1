"""Deciding, once for each operator and signature, what a weightless count does with a call."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.nn.parameter import is_lazy

from pytest_flops.common import nest
from pytest_flops.engines.shared.patching import collect_import_garbage
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.abstract.values import Values, is_abstract
from pytest_flops.engines.torch.abstract.weightless import Weightless
from pytest_flops.engines.torch.forms import CPU, Form, tensors_in
from pytest_flops.engines.torch.memory.storages import Storages
from pytest_flops.engines.torch.rules import shapes
from pytest_flops.engines.torch.rules.operations import operation_of
from pytest_flops.engines.torch.rules.operators import NoKnowledge, Operator
from pytest_flops.engines.torch.rules.registry import is_plain, is_sparse
from pytest_flops.engines.torch.settings import Limits
from pytest_flops.model.operation import Operation, Work

_CHEAP_ELEMENTS = 1 << 20
_MOST_PLANS = 10_000
# A result of up to this many bytes is really computed even when the total limit is used up.
_ALWAYS_AFFORDABLE = 1 << 16
_AS_THEY_ARE = frozenset(
    {int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
)
# These operators take only a shape, dtype or device from their operand, so their values can be
# known. They really run if their result is at most the size limit divided by the number here. The
# divisor is large for random and empty tensors, since dropout's masks are not worth making.
FACTORIES = {
    **dict.fromkeys(("zeros_like", "ones_like", "full_like"), 8),
    **dict.fromkeys(("new_zeros", "new_ones", "new_full"), 8),
    **dict.fromkeys(("empty_like", "new_empty", "new_empty_strided"), 2048),
    **dict.fromkeys(("rand_like", "randn_like", "randint_like"), 2048),
}


@dataclass(frozen=True, slots=True)
class Operand:
    """The part of a planned result that is the tensor operand at this position."""

    position: int


@dataclass(frozen=True, slots=True)
class Output:
    """The part of a planned result that is a new tensor, or a view of the operand at `base`."""

    form: Form
    nbytes: int
    base: int | None


@dataclass(slots=True)
class Plan:
    """The decision for every call of an operator with the same shapes and arguments."""

    # This has Outputs, Operands and plain values, nested as the operator's result is.
    result: object = None
    operation: Operation | None = None  # This is None if the operator's rule must see each call.
    written: tuple[tuple[int, Form], ...] = ()
    view: Form | None = None  # This is set if the result is just one view of the first operand.
    output: Output | None = None  # This is set if the call only reads, and makes one new tensor.
    runs: bool = False
    # The call really runs, and the `operation` of its first run holds for the others.
    is_steady: bool = False
    needs_values: bool = False
    deferred: bool = False


RUN = Plan(runs=True)
_Plans = dict[tuple[object, ...], Plan]


@functools.lru_cache(maxsize=8)
def _plans_for(limits: Limits, device: object, default_dtype: torch.dtype) -> _Plans:
    """Return the plans that earlier counts with these settings have made."""
    return {}


class Planner:
    """Runs what is cheap and known, and works out the shapes of everything else."""

    def __init__(self, values: Values, storages: Storages, limits: Limits, device: object) -> None:
        self._values = values
        self._storages = storages
        self._limits = limits
        # A user's operator may get another kernel or formula, so its plans end with the count.
        self._own_plans: _Plans = {}
        self._lasting_plans = _plans_for(limits, device, torch.get_default_dtype())
        if len(self._lasting_plans) > _MOST_PLANS:
            self._lasting_plans.clear()
        self._is_frugal = False

    @contextlib.contextmanager
    def frugal(self) -> Iterator[None]:
        """Compute nothing in a block whose tensors nobody can read or keep."""
        before, self._is_frugal = self._is_frugal, True
        try:
            yield
        finally:
            self._is_frugal = before

    def plan(
        self, operator: Operator, args: Sequence[object], kwargs: dict[str, object]
    ) -> tuple[Plan, list[torch.Tensor]]:
        """Return the plan for a call, and its tensor operands."""
        tensors: list[torch.Tensor] = []
        real, limits = self._storages.real, self._limits
        is_full = real.bytes_alive >= limits.together or real.bytes_ever >= limits.ever
        key: list[object] = [id(operator), self._is_frugal, is_full]
        self._describe(args, key, tensors)
        if kwargs:
            key.extend(kwargs)
            self._describe(kwargs.values(), key, tensors)
        signature = tuple(key)
        plans = self._lasting_plans if operator.is_builtin else self._own_plans
        plan = plans.get(signature)
        if plan is None:
            limit = _ALWAYS_AFFORDABLE if is_full else limits.each
            modules = len(sys.modules)
            plan = self._decide(operator, args, kwargs, tensors, limit)
            if len(sys.modules) != modules:  # Meta kernels import what they need on first use.
                collect_import_garbage()
            if plan is RUN and _depends_on_signature_alone(operator, tensors):
                plan = Plan(runs=True, is_steady=True)
            plans[signature] = plan
        return plan, tensors

    def _describe(
        self, items: Iterable[object], key: list[object], tensors: list[torch.Tensor]
    ) -> None:
        for item in items:
            if type(item) is Weightless:
                key.append(item.form)
                tensors.append(item)
            elif type(item) in _AS_THEY_ARE:
                key.append(item)
            elif type(item) is list or type(item) is tuple:
                if _AS_THEY_ARE.issuperset(map(type, item)):  # The list is a shape.
                    key.append(tuple(item))
                else:
                    key.append((list, len(item)))
                    self._describe(item, key, tensors)
            elif isinstance(item, torch.Tensor):
                key.append((type(item), item.is_meta, self.unknown(item) or _describe_real(item)))
                tensors.append(item)
            # The type is part of the key, since 1, 1.0 and True are equal but promote differently.
            else:
                key.append((type(item), item) if type(item) in nest.ATOMS else type(item))

    def unknown(self, tensor: torch.Tensor) -> Form | None:
        form = self._values.form_of(tensor)
        if form is None and isinstance(tensor, torch.nn.Parameter) and is_plain(tensor):
            # The count could not reach this weight to replace it, and treats it as weightless
            # anyway.
            return None if is_lazy(tensor) else Form.of(tensor)
        return form

    def _decide(
        self,
        operator: Operator,
        args: Sequence[object],
        kwargs: dict[str, object],
        tensors: list[torch.Tensor],
        limit: int,
    ) -> Plan:
        unknown = [form for form in map(self.unknown, tensors) if form is not None]
        if operator.is_view and tensors and not any(map(is_abstract, tensors)):
            is_weight = isinstance(tensors[0], torch.nn.Parameter) and unknown
            if not is_weight:
                # Even a view of a stale tensor can be real, since it shares the stale storage.
                return RUN
        bound = shapes.size_bound(args) * shapes.size_bound(kwargs.values())
        most = 1 if self._is_frugal else min(_CHEAP_ELEMENTS, limit // 16)
        is_cheap = operator.is_builtin and bound <= most and not operator.needs_accelerator
        if not unknown and (is_cheap or operator.reads_values):
            return RUN
        deferred = operator.name in FACTORIES or all(form.deferred for form in unknown)
        try:
            twins, result = shapes.infer(operator, args, kwargs)
        except shapes.ShapeNeedsValues:
            return Plan(needs_values=True, deferred=deferred) if unknown else RUN
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            if unknown:
                raise
            # The real kernel may accept the call, and otherwise its error is the familiar one.
            return RUN
        knowledge = NoKnowledge()
        call = operator.call(*_with_twins(args, kwargs, twins), result, knowledge)
        cost = operator.rule and operator.rule(call)
        may_run = not (self._is_frugal or operator.needs_accelerator)
        if may_run and _is_worth_running(operator, bool(unknown), result, cost, limit):
            return RUN
        plan = _skipped(operator, args, kwargs, tensors, twins, result, deferred)
        if isinstance(cost, Work) and not knowledge.was_asked and not any(map(is_sparse, tensors)):
            plan.operation = operation_of(operator, call, cost)
        return plan

    def real_arguments(self, operator: Operator, args: Sequence[object]) -> Sequence[object]:
        """Return a factory's arguments, with a plain tensor in place of a weightless one."""
        like = args[0] if operator.name in FACTORIES else None
        form = self.unknown(like) if isinstance(like, torch.Tensor) else None
        if form is None:
            return args
        if operator.name.startswith("new_"):
            return (torch.empty(0, dtype=form.dtype, device=form.device), *args[1:])
        return (form.on(form.device), *args[1:])


def _depends_on_signature_alone(operator: Operator, tensors: list[torch.Tensor]) -> bool:
    is_simple = not tensors or (operator.is_view and len(tensors) == 1 and is_plain(tensors[0]))
    return is_simple and operator.is_builtin


def _with_twins(
    args: Sequence[object], kwargs: dict[str, object], twins: list[torch.Tensor]
) -> tuple[Sequence[object], dict[str, object]]:
    """Return the arguments with meta tensors, since a rule may compute with them."""
    remaining = iter(twins)

    def twin(item: object) -> object:
        if isinstance(item, list | tuple):
            return [twin(part) for part in item]
        if not isinstance(item, torch.Tensor):
            return item
        meta = next(remaining)
        return item if is_sparse(item) else meta

    return [twin(arg) for arg in args], {name: twin(arg) for name, arg in kwargs.items()}


def _skipped(
    operator: Operator,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    tensors: list[torch.Tensor],
    twins: list[torch.Tensor],
    result: object,
    deferred: bool,
) -> Plan:
    asked = kwargs.get("device")
    device = asked if isinstance(asked, torch.device) else _device_of(tensors)
    positions = {id(twin): position for position, twin in enumerate(twins)}
    bases = {_storage_id(twin): position for position, twin in enumerate(twins)}
    written = {id(tensor) for tensor in operator.written_tensors(args, dict(kwargs))}

    def output(tensor: torch.Tensor) -> Output | Operand:
        position = positions.get(id(tensor))
        if position is not None and id(tensors[position]) in written:
            return Operand(position)
        base = bases.get(_storage_id(tensor), 0 if operator.is_view and tensors else None)
        return Output(Form.of(tensor, device, deferred), tensor.untyped_storage().nbytes(), base)

    plan = Plan(nest.mapped(output, result, torch.Tensor), deferred=deferred)
    plan.written = tuple(
        (position, Form.of(twin, tensor.device, deferred))
        for position, (tensor, twin) in enumerate(zip(tensors, twins, strict=True))
        if id(tensor) in written
    )
    if isinstance(plan.result, Output) and not plan.written:
        if plan.result.base == 0:
            plan.view = plan.result.form
        elif plan.result.base is None and operator.name not in FACTORIES:
            plan.output = plan.result
    return plan


def _storage_id(tensor: torch.Tensor) -> int:
    return compat.storage_id(tensor.untyped_storage())


def _is_worth_running(
    operator: Operator, has_unknown: bool, result: object, cost: object, limit: int
) -> bool:
    """Return whether to compute a result. A cheap one is, since the model may read or cache it."""
    size = max((tensor.nbytes for tensor in tensors_in(result)), default=0)
    if has_unknown:
        share = FACTORIES.get(operator.name)
        return share is not None and size * share <= limit and compat.graph_task() < 0
    work = getattr(cost, "forward", cost)
    is_expensive = not isinstance(work, Work) or sum(work) > 4 * limit
    return size <= limit and not (is_expensive and (cost or not operator.is_builtin))


def _describe_real(tensor: torch.Tensor) -> tuple[object, ...]:
    if is_lazy(tensor):
        return ()
    if is_plain(tensor):
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    return tensor.layout, tensor.dtype, None if tensor.is_nested else tensor.shape


def _device_of(tensors: list[torch.Tensor]) -> torch.device:
    """Return the device of a result. Scalars and indices on the CPU do not decide it."""
    return next((t.device for t in tensors if t.device.type not in ("cpu", "meta")), CPU)

"""The dispatch mode that sees every operator, and runs it or makes up its result."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from pytest_flops.common import nest
from pytest_flops.engines.torch import compat, composites, known_indices
from pytest_flops.engines.torch.ledger import Frame, makes_node
from pytest_flops.engines.torch.operators import Operator, operator_of
from pytest_flops.engines.torch.planner import Operand, Plan, Planner
from pytest_flops.engines.torch.rules.registry import Fused, is_inexact
from pytest_flops.engines.torch.weightless import CPU, Form, Weightless
from pytest_flops.model.operation import FREE, Work
from pytest_flops.model.tree import Uncounted, join_path

if TYPE_CHECKING:
    from pytest_flops.engines.torch.session import Session


class CountingMode(compat.DispatchMode):
    def __init__(self, session: Session, planner: Planner | None) -> None:
        """Without a planner, everything really runs."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._session = session
        self._ledger = session.ledger
        self._planner = planner
        self._operators: dict[int, Operator] = {}
        self._special: set[int] = set()
        # A declared call's backward pass is charged at its first operator, which may be a reshape.
        self._may_skip_reshapes = not session.declared.rules

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if types and (len(types) > 1 or types[0] is not Weightless) and _has_foreign(types):
            return NotImplemented  # that subclass unwraps itself, and we see what it runs
        operator = self._operators.get(id(func)) or self._learn(func)
        kwargs = kwargs or {}
        if id(func) in self._special:
            return self._dispatch_special(operator, self._frame(args), args, kwargs)
        return self._dispatch(operator, args, kwargs)

    def _frame(self, args: Any) -> Frame:
        frame = self._ledger.here()
        if frame is not self._ledger.marked and makes_node(args):
            self._ledger.claim_new_node(frame)
        return frame

    def _learn(self, func: Any) -> Operator:
        operator = self._operators[id(func)] = operator_of(func)
        if (
            operator.is_composite
            or composites.handles(func)
            or operator.name in ("_linalg_check_errors", "_nested_tensor_from_mask")
            or operator.name in known_indices.HANDLERS
            or operator.qualified_name in self._session.declared.operators
        ):
            self._special.add(id(func))
        return operator

    def _dispatch_special(self, operator: Operator, frame: Frame, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        session = self._session
        rule = session.declared.operators.get(operator.qualified_name)
        if rule is not None and not session.declared.is_running(rule):
            with self:
                return session.declared.call(rule, operator.func, args, kwargs)
        # Inference mode skips autograd, where composite operators are taken apart.
        if operator.is_composite and not _has_nested_kernel(operator, args):
            with self:
                run = functools.partial(compat.decompose, operator.func)
                return composites.call(operator.func, run, *args, **kwargs)
        if composites.handles(operator.func) and not (operator.is_composite or frame.muted):
            with self:
                return composites.call(operator.func, operator.func, *args, **kwargs)
        if operator.name == "_linalg_check_errors" and session.has_placeholders:
            return None  # a matrix of zeros is singular, and that is no fault of the model
        if operator.name == "_nested_tensor_from_mask":
            session.padded_length = args[0].shape[1]
        if self._planner is not None and operator.name in known_indices.HANDLERS:
            args, result = known_indices.HANDLERS[operator.name](session.values, args)
            if result is not None:
                return result
        return self._dispatch(operator, args, kwargs)

    def _dispatch(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self._planner is None:
            return self._run(operator, self._frame(args), args, kwargs)
        if kwargs and getattr(kwargs.get("device"), "type", None) == "meta":
            kwargs = {**kwargs, "device": CPU}  # taken from a weight that is on the meta device
        plan, tensors = self._planner.plan(operator, args, kwargs)
        if (
            plan.free_result is not None
            and self._may_skip_reshapes
            and not torch.is_inference_mode_enabled()
        ):
            return plan.free_result.tensor()  # half of a model's operators
        frame = self._frame(args)
        if plan.runs:
            return self._run(operator, frame, self._planner.real_arguments(operator, args), kwargs)
        if plan.written:
            self._skip_writes(plan, tensors)
        if operator.is_view and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # a view shares its base's version counter
                result = _build(plan.result, tensors)
        else:
            result = (
                plan.result.tensor() if type(plan.result) is Form else _build(plan.result, tensors)
            )
        if plan.work is None:
            self._charge(operator, frame, args, kwargs, result)
        elif plan.work is not FREE:
            self._ledger.charge(frame, operator.name, plan.work)
        return result

    def _skip_writes(self, plan: Plan, tensors: list[torch.Tensor]) -> None:
        for position, form in plan.written:
            tensor = tensors[position]
            if isinstance(tensor, Weightless):
                if tensor.form is not form:
                    tensor.become(form)
            elif not tensor.is_meta:
                if tensor.shape != form.shape:  # an out= argument
                    tensor.resize_(form.shape)
                self._session.values.mark_stale(tensor, form.deferred)

    def _run(self, operator: Operator, frame: Frame, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        journal = self._session.journal
        if journal is not None and operator.written and not operator.is_view:
            for tensor in operator.written_tensors(args, kwargs):
                journal.before_write(tensor)
        try:
            result = operator.func(*args, **kwargs)
        except NotImplementedError as error:
            if not operator.is_builtin:
                error.add_note(
                    f"If {operator.qualified_name} cannot run here, declare its cost and outputs "
                    "with pytest_flops.register_cost."
                )
            raise
        if journal is not None and not operator.is_view:
            journal.note_new(result, args)
        self._charge(operator, frame, args, kwargs, result)
        return result

    def _charge(
        self, operator: Operator, frame: Frame, args: Any, kwargs: Any, result: Any
    ) -> None:
        if frame.muted:
            return
        if operator.rule is None:
            if not operator.is_builtin or any(
                map(is_inexact, nest.leaves((args, result), torch.Tensor))
            ):
                self._ledger.tree.cannot_count(_without_rule(operator, frame))
            return
        cost = operator.rule(operator.call(args, kwargs, result))
        if isinstance(cost, Work):
            self._ledger.charge(frame, operator.name, cost)
        elif isinstance(cost, Fused):
            self._ledger.charge_fused(frame, operator.name, cost)
        else:
            for child, work in cost.items():
                node = self._ledger.tree.nodes.get(join_path(frame.node.path, child))
                self._ledger.charge(frame, operator.name, work, node if child else None)


def _without_rule(operator: Operator, frame: Frame) -> Uncounted:
    if operator.is_builtin:
        reason = "pytest-flops has no rule for this PyTorch operator"
    else:
        reason = "a custom operator hides its work"
    name = operator.qualified_name
    return Uncounted(name, frame.node.path, reason, not operator.is_builtin, repr(name))


def _has_foreign(types: Any) -> bool:
    return any(
        cls is not Weightless and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        for cls in types
    )


def _has_nested_kernel(operator: Operator, args: Any) -> bool:
    return any(tensor.is_nested for tensor in nest.leaves(args, torch.Tensor)) and (
        compat.has_kernel(operator.func, "NestedTensorCPU")
        or compat.has_kernel(operator.func, "CompositeImplicitAutogradNestedTensor")
    )


def _build(result: Any, tensors: list[torch.Tensor]) -> Any:
    cls = type(result)
    if cls is Form:
        return result.tensor()
    if cls is Operand:
        return tensors[result.position]
    if isinstance(result, tuple | list):
        return (list if cls is list else tuple)(_build(part, tensors) for part in result)
    return result

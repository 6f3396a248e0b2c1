"""The dispatch mode that sees every operator, and runs it or makes up its result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.abstract import known_indices
from pytest_flops.engines.torch.abstract.planner import FACTORIES, RUN, Operand, Output, Plan
from pytest_flops.engines.torch.abstract.weightless import Weightless, weightless
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.declared.calls import Declared
from pytest_flops.engines.torch.forms import CPU, Form, tensors_in
from pytest_flops.engines.torch.intercept.composites import Composites
from pytest_flops.engines.torch.memory.allocations import Storage
from pytest_flops.engines.torch.outside.escapes import Escapes
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.engines.torch.recording.operators import OperatorMeter, any_derived
from pytest_flops.engines.torch.rules.operators import Operator, operator_of

Args = Sequence[object]
Kwargs = dict[str, object]
Handler = Callable[[Operator, Frame, Args, Kwargs], object]


class CountingMode(compat.DispatchMode):
    """Decides what becomes of each call, and records it."""

    def __init__(
        self, context: Context, declared: Declared, composites: Composites, escapes: Escapes
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._context = context
        self._declared = declared
        self._composites = composites
        self._escapes = escapes
        self._planner = context.planner
        self._ownership = context.meters.ownership
        self._storages = context.meters.storages
        self._allocations = context.meters.storages.allocations
        self._recorder = context.meters.recorder
        self._tree = context.meters.tree
        self._meter = OperatorMeter(context.meters, context.masks)
        self._handlers: dict[int, tuple[Operator, Handler]] = {}
        # Each of these is asked once for each operator, and may return a handler that takes its
        # calls.
        self.extensions: list[Callable[[Operator], Handler | None]] = []
        # This runs an operator on real tensors. An emulated GPU replaces it.
        self.run_kernel: Callable[[Operator, Args, Kwargs], object] = _run_kernel

    def __torch_dispatch__(
        self, func: object, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        __tracebackhide__ = True
        is_usual = not types or (len(types) == 1 and types[0] is Weightless)
        if not is_usual and compat.wraps_tensors(types, Weightless):
            # That subclass unwraps itself, and this mode then sees the operators that it runs.
            return NotImplemented
        operator, handler = self._handlers.get(id(func)) or self._learn(func)
        frame, kwargs = self._ownership.of_operator(args), kwargs or {}
        if self._escapes.is_open:
            run = functools.partial(handler, operator, frame, args, kwargs)
            return self._escapes.around_operator(operator, args, kwargs, run)
        return handler(operator, frame, args, kwargs)

    def _learn(self, func: object) -> tuple[Operator, Handler]:
        operator = operator_of(func)
        handler: Handler | None = None
        if operator.qualified_name not in self._declared.operators:
            handler = next(filter(None, (ask(operator) for ask in self.extensions)), None)
        # These only ask for properties, such as a fake tensor's device.
        if operator.func.namespace == "prim":
            handler = _unseen
        handler = handler or self.own_handler(operator)
        self._handlers[id(func)] = operator, handler
        return operator, handler

    def own_handler(self, operator: Operator) -> Handler:
        if (
            operator.is_composite
            or self._composites.handles(operator.func)
            or operator.reads_values
            or operator.name in ("_linalg_check_errors", "_nested_tensor_from_mask")
            or operator.name in known_indices.HANDLERS
            or operator.qualified_name in self._declared.operators
        ):
            return self._dispatch_special
        if operator.is_view and self._planner is not None and not operator.written:
            return functools.partial(self._dispatch_view, {})
        return self.dispatch

    def _dispatch_special(
        self, operator: Operator, frame: Frame, args: Args, kwargs: Kwargs
    ) -> object:
        __tracebackhide__ = True
        context, func = self._context, operator.func
        if (rule := self._declared.for_operator(operator.qualified_name)) is not None:
            with self:
                return self._declared.call(rule, func, args, kwargs)
        # Inference mode skips autograd, where composite operators are taken apart.
        if operator.is_composite and not _has_nested_kernel(operator, args):
            with self:
                run = functools.partial(compat.decompose, func)
                return self._composites.call(func, run, *args, **kwargs)
        if self._composites.handles(func) and not (operator.is_composite or frame.muted):
            with self:
                return self._composites.call(func, func, *args, **kwargs)
        has_placeholders = context.substitutes.has_specs or not context.settings.executes
        if operator.name == "_linalg_check_errors" and has_placeholders:
            return None  # A spec's matrix of zeros is singular, and that is no fault of the model.
        if operator.name == "_nested_tensor_from_mask":
            context.masks.padded_length = tensors_in(args)[0].shape[1]
        if operator.reads_values:
            self._meter.note_host_read(operator, frame, args, kwargs)
        if self._planner is not None and operator.name in known_indices.HANDLERS:
            args, result = known_indices.HANDLERS[operator.name](context.values, *args)
            if result is not None:
                return result
        return self.dispatch(operator, frame, args, kwargs)

    def _dispatch_view(
        self,
        plans: dict[object, Form],
        operator: Operator,
        frame: Frame,
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        """Make a view of a weightless tensor. Half of a model's operators take this shortcut."""
        __tracebackhide__ = True
        base = args[0]
        if type(base) is not Weightless or kwargs or torch.is_inference_mode_enabled():
            return self.dispatch(operator, frame, args, kwargs)
        key = base.form, *[tuple(arg) if type(arg) is list else arg for arg in args[1:]]
        known = plans.get(key)
        if known is None:
            assert self._planner is not None
            plan, tensors = self._planner.plan(operator, args, kwargs)
            if plan.view is None or plan.operation is None or len(tensors) > 1:
                return self.dispatch(operator, frame, args, kwargs)
            known = plans[key] = plan.view
        self._tree.steps += 1
        return weightless(known, base.backing)

    def dispatch(self, operator: Operator, frame: Frame, args: Args, kwargs: Kwargs) -> object:
        """Run an ordinary operator or make up its result, as its plan says."""
        __tracebackhide__ = True
        if self._planner is None:
            return self._run(operator, frame, args, kwargs, tensors_in((args, kwargs)))
        if kwargs and getattr(kwargs.get("device"), "type", None) == "meta":
            # The model has taken that device from one of its meta weights.
            kwargs = {**kwargs, "device": CPU}
        plan, tensors = self._planner.plan(operator, args, kwargs)
        if plan.output is not None and plan.operation and self._context.sampler is None:
            # Most calls that are no views come this way, so it is worth a path of its own.
            reads = self._meter.read(tensors, frame)
            made = self._allocations.new(plan.output.nbytes, frame, any_derived(reads))
            self._recorder.record(plan.operation, frame, reads, (made,))
            return weightless(plan.output.form, made)
        if plan.runs:
            args = self._planner.real_arguments(operator, args)
            return self._run(operator, frame, args, kwargs, tensors, plan)
        if plan.needs_values:
            return self._run_on_samples(operator, frame, args, kwargs, plan)
        reads = []
        writes: list[Storage] = []
        if operator.is_view and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # A view shares its base's version counter.
                result = self._build(plan.result, tensors, frame, True, writes)
        elif plan.view is not None:
            result = weightless(plan.view, self._storages.of(tensors[0]))
        else:
            if operator.name not in FACTORIES:
                reads = self._meter.read(tensors, frame)
            is_derived = any_derived(reads)
            if plan.written:
                writes = self._skip_writes(plan, tensors, is_derived)
            result = self._build(plan.result, tensors, frame, is_derived, writes)
        if plan.operation is None:
            self._meter.charge(operator, frame, args, kwargs, result, reads, writes)
        else:
            self._recorder.record(plan.operation, frame, reads, writes)
        sampler = self._context.sampler
        return result if sampler is None else sampler.decide(operator, args, kwargs, result)

    def _build(
        self,
        result: object,
        tensors: list[torch.Tensor],
        frame: Frame,
        is_derived: bool,
        made: list[Storage],
    ) -> object:
        """Return the weightless result that a plan describes, and add its storages to `made`."""
        if type(result) is Output:
            if result.base is not None:
                return weightless(result.form, self._storages.of(tensors[result.base]))
            made.append(self._allocations.new(result.nbytes, frame, is_derived))
            return weightless(result.form, made[-1])
        if type(result) is Operand:
            return tensors[result.position]
        if isinstance(result, tuple | list):
            parts = [self._build(part, tensors, frame, is_derived, made) for part in result]
            return parts if type(result) is list else tuple(parts)
        return result

    def _skip_writes(
        self, plan: Plan, tensors: list[torch.Tensor], is_derived: bool
    ) -> list[Storage]:
        """Mark the operands that a skipped operator would have written. Return their storages."""
        written = []
        for position, form in plan.written:
            tensor = tensors[position]
            written.append(storage := self._storages.of(tensor))
            storage.is_derived |= is_derived
            if isinstance(tensor, Weightless):
                if tensor.form is not form:
                    tensor.become(form, storage)
            elif not tensor.is_meta:
                if tensor.shape != form.shape:  # The tensor is an `out=` argument.
                    tensor.resize_(form.shape)
                self._context.values.mark_stale(tensor, form.deferred)
            if storage.nbytes < form.nbytes:
                storage.resize(form.nbytes)
        return written

    def _run_on_samples(
        self, operator: Operator, frame: Frame, args: Args, kwargs: Kwargs, plan: Plan
    ) -> object:
        __tracebackhide__ = True
        sampler = self._context.sampler
        if sampler is None or operator.written:
            self._context.values.require(operator.qualified_name, plan.deferred)
        args, kwargs = sampler.read((args, kwargs), operator.qualified_name)
        return self._run(operator, frame, args, kwargs, tensors_in((args, kwargs)))

    def _run(
        self,
        operator: Operator,
        frame: Frame,
        args: Args,
        kwargs: Kwargs,
        tensors: list[torch.Tensor],
        plan: Plan = RUN,
    ) -> object:
        __tracebackhide__ = True
        reads = [] if operator.name in FACTORIES else self._meter.read(tensors, frame)
        is_derived, writes = any_derived(reads), []
        if operator.written and not operator.is_view:
            for tensor in operator.written_tensors(args, kwargs):
                self._context.journal.before_write(tensor, self._storages)
                writes += self._storages.under(tensor)
            for storage in writes:
                storage.is_derived |= is_derived
        try:
            result = self.run_kernel(operator, args, kwargs)
        except NotImplementedError as error:
            if not operator.is_builtin:
                error.add_note(
                    f"If {operator.qualified_name} cannot run here, declare its cost and outputs "
                    "with pytest_flops.register_cost."
                )
            raise
        made = self._storages.adopt(result, frame, is_derived)
        writes += [] if operator.is_view else [one for one in made if one not in writes]
        if plan.operation is not None:
            self._recorder.record(plan.operation, frame, reads, writes)
        else:
            operation = self._meter.charge(operator, frame, args, kwargs, result, reads, writes)
            plan.operation = operation if plan.is_steady else None
        return result


def _run_kernel(operator: Operator, args: Args, kwargs: Kwargs) -> object:
    __tracebackhide__ = True
    return operator.func(*args, **kwargs)


def _unseen(operator: Operator, frame: Frame, args: Args, kwargs: Kwargs) -> object:
    return operator.func(*args, **kwargs)


def _has_nested_kernel(operator: Operator, args: Args) -> bool:
    return any(tensor.is_nested for tensor in tensors_in(args)) and (
        compat.has_kernel(operator.func, "NestedTensorCPU")
        or compat.has_kernel(operator.func, "CompositeImplicitAutogradNestedTensor")
    )

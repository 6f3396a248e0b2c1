"""Launches of Triton kernels, which need no driver during a count."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytest_flops.common import nest
from pytest_flops.common.loaded import loaded_types
from pytest_flops.costs import targets
from pytest_flops.costs.registry import Rule
from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.torch import activity
from pytest_flops.engines.torch.abstract.weightless import HasNoValues, Weightless
from pytest_flops.engines.torch.compat import is_on_gpu
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.declared.calls import Declared
from pytest_flops.engines.torch.forms import Form, stored_tensors
from pytest_flops.engines.torch.intercept.mode import CountingMode, Handler
from pytest_flops.engines.torch.kernels import compat
from pytest_flops.engines.torch.kernels.triton_programs import Pointer
from pytest_flops.engines.torch.kernels.triton_sampling import CannotSample, Estimate, estimate
from pytest_flops.engines.torch.kernels.triton_source import reachable, written_names
from pytest_flops.engines.torch.recording.operators import OperatorMeter, any_derived
from pytest_flops.engines.torch.rules.operations import fused_operation
from pytest_flops.engines.torch.rules.operators import Operator
from pytest_flops.model.operation import FREE, Kernel, Operation

Kwargs = dict[str, Any]
# Tensors of these dtypes and up to this size may hold offsets or lengths, which steer a kernel.
_INDEX_DTYPES, _MOST_INDICES = (torch.int64, torch.int32, torch.int16, torch.bool), 1 << 20


class Triton:
    """Charges a launch its declared cost, or else what a sample of its programs shows."""

    def __init__(self, context: Context, declared: Declared) -> None:
        self._context = context
        self._meters = context.meters
        self._declared = declared
        self._meter = OperatorMeter(context.meters, context.masks)
        self._samples: dict[object, Estimate | str] = {}  # A string says why there is none.
        self._estimated: dict[str, None] = {}

    def install(self, patches: PatchTable) -> None:
        interpreted = [compat.INTERPRETED] if compat.has_interpreted_launches() else []
        launchers = compat.COMPILED, *interpreted, *compat.TUNERS
        patches.apply(*(Patch(f"{cls}.run", self._on_launch) for cls in launchers))
        patches.apply(Patch(f"{compat.DESCRIPTOR}.__post_init__", _check_descriptor))
        patches.callback(self._remark_on_estimates)

    def _on_launch(
        self, original: Callable[..., object], launched: object, /, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        kernel: Any = targets.innermost_kernel(launched)
        named: Kwargs = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        tensors, frame = _tensors_of(named), self._meters.ownership.here()
        runs = self._context.settings.executes and (
            isinstance(kernel, loaded_types(compat.INTERPRETED)) or any(map(is_on_gpu, tensors))
        )
        if not kwargs.get("warmup"):
            operation, written = self._operation(launched, kernel, args, kwargs, named)
            if written is None:
                names = written_names(compat.source_of(kernel))
                written = _tensors_of([value for name, value in named.items() if name in names])
            reads = self._meter.read(tensors, frame)
            self._meters.recorder.record(
                operation, frame, reads, self._meters.storages.under(written)
            )
            for part in (part for tensor in written for part in stored_tensors(tensor)):
                self._write(part, any_derived(reads), runs)
        if runs:
            with activity.paused():
                return original(launched, *args, **kwargs)
        if self._context.settings.executes:
            self._meters.tree.remark(
                f"The Triton kernel {targets.name_of(kernel)} cannot run without a GPU, so the "
                "model went on without the values that the kernel computes."
            )
        return None

    def _operation(
        self, launched: object, kernel: Any, args: Sequence[object], kwargs: Kwargs, named: Kwargs
    ) -> tuple[Operation, list[torch.Tensor] | None]:
        """Returns the launch's record, and the tensors that it writes if a sample shows them."""
        __tracebackhide__ = True
        rule, name = self._context.rules.for_kernel(kernel), targets.name_of(kernel)
        tensors, work, written, changes = _tensors_of(named), FREE, None, Kwargs()
        if rule is not None:
            given = _keywords_for(rule, launched, kernel.arg_names, args, kwargs)
            work = self._declared.ask(rule, args, given).cost.work
        elif not self._meters.ownership.here().muted:
            with activity.paused():
                sample = self._sample(launched, kernel, named, tensors)
            if isinstance(sample, str):
                self._meters.hidden_work(name, f"it is a Triton kernel, and {sample}", name)
                changes["is_uncounted"] = True
            else:
                self._estimated[name] = None
                work, changes["product_dtype"] = sample.work, sample.product_dtype
                if sample.product_dtype == "tf32" and self._meters.tree.device is None:
                    changes["product_dtype"] = "float32"
                if sample.stored is not None:
                    written = [one for at, one in enumerate(tensors) if at in sample.stored]
        operation = dataclasses.replace(
            fused_operation(name, tensors, [], work),
            kernel=Kernel.PRODUCT if work.matmul else Kernel.POINTWISE,
            details={"triton": True},
            **changes,
        )
        return operation, written

    def _sample(
        self, launched: object, kernel: Any, named: Kwargs, tensors: list[torch.Tensor]
    ) -> Estimate | str:
        try:
            tuned = _tuned(launched, named, prunes=True)
        except Exception as error:  # The user's pruning or heuristics may ask a driver.
            return f"its configuration cannot be chosen ({type(error).__name__}: {error})"
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}

        def pointer(argument: Any) -> Pointer:
            return Pointer(positions[id(_tensors_of(argument)[0])], argument.dtype)

        kinds = torch.Tensor, *loaded_types(compat.REINTERPRETED)
        arguments = {name: tuned[name] for name in kernel.arg_names if name in tuned}
        arguments = nest.mapped(pointer, arguments, kinds)
        known = {
            at: values
            for at, one in enumerate(tensors)
            if (values := self._indices(one)) is not None
        }
        contents = [(position, hash(values.tobytes())) for position, values in known.items()]
        signature = kernel.fn, repr((arguments, tuned["grid"], contents))
        if signature not in self._samples:
            try:
                self._samples[signature] = estimate(kernel, arguments, tuned["grid"], known)
            except CannotSample as error:
                self._samples[signature] = str(error)
        return self._samples[signature]

    def _indices(self, tensor: torch.Tensor) -> Any:
        """Returns the NumPy array that starts at a tensor's address, or None if it is unknown."""
        if tensor.dtype not in _INDEX_DTYPES or self._context.values.form_of(tensor) is not None:
            return None
        length = Form.of(tensor).nbytes // tensor.itemsize
        if length > _MOST_INDICES:
            return None
        values = tensor.as_strided((length,), (1,)).cpu()
        return values.numpy() if values.any() else None  # Zeros are what a spec is filled with.

    def _write(self, tensor: torch.Tensor, is_derived: bool, runs: bool) -> None:
        context, storage = self._context, self._meters.storages.of(tensor)
        is_blank = storage.is_new and not storage.is_derived
        storage.is_derived |= is_derived
        if runs:
            context.journal.before_write(tensor, self._meters.storages)
        elif not context.settings.executes:
            if not isinstance(tensor, Weightless):
                context.values.mark_stale(tensor, deferred=False)
        elif is_blank:  # Uninitialised memory would give every count other values to go on with.
            with activity.paused():
                tensor.data.zero_()

    def _remark_on_estimates(self) -> None:
        if self._estimated:
            self._meters.tree.remark(
                "The FLOPs of these Triton kernels are an estimate, from a sample of their "
                f"programs: {', '.join(self._estimated)}. A declared cost would replace it."
            )


def open_wrapper(mode: CountingMode, operator: Operator) -> Handler | None:
    """A custom operator that launches Triton kernels is counted by running its Python body."""

    def is_users(item: object) -> bool:
        return inspect.isfunction(item) and not str(item.__module__).startswith("torch.")

    def run(operator: Operator, frame: object, args: Sequence[object], kwargs: Kwargs) -> object:
        __tracebackhide__ = True
        with mode:
            return body(*args, **kwargs)

    body: Any = compat.python_body(operator.qualified_name)
    if body is not None and operator.rule is None and loaded_types(compat.COMPILED):
        with contextlib.suppress(
            OSError, SyntaxError, ValueError
        ):  # The source may not be at hand.
            if any(targets.is_kernel(found) for _, found in reachable([body], is_users)):
                return run
    return None


def _tensors_of(arguments: object) -> list[torch.Tensor]:
    """A launch may hold tensors in tuples, in descriptors and in what `reinterpret` returns."""
    wrappers = loaded_types(compat.DESCRIPTOR, compat.REINTERPRETED)
    return list(nest.leaves(arguments, torch.Tensor, lambda item: isinstance(item, wrappers)))


def _check_descriptor(original: Callable[[object], None], descriptor: Any) -> None:
    """Triton checks the alignment of the tensor's address, and a count has no addresses."""
    probe = copy.copy(descriptor)
    probe.base = Pointer(0, descriptor.base.dtype)
    original(probe)


def _tuned(launched: Any, named: Kwargs, prunes: bool) -> Kwargs:
    """Adds what autotuners and heuristics supply. Timing configurations would take a GPU."""
    known = dict(named)
    while targets.is_kernel(launched):
        if configs := getattr(launched, "configs", None):
            config = compat.first_config(launched, known) if prunes else configs[0]
            known |= config.all_kwargs()
            if prunes and config.pre_hook is not None:
                # A hook sets the block shapes of descriptors, or clears an output without values.
                with contextlib.suppress(HasNoValues):
                    config.pre_hook(known)
        for name, heuristic in getattr(launched, "values", {}).items():
            known[name] = heuristic(known)
        launched = launched.fn
    if callable(grid := known["grid"]):
        parameters = inspect.signature(launched).parameters.values()
        known["grid"] = grid({one.name: one.default for one in parameters} | known)
    return known


def _keywords_for(
    rule: Rule, launched: Any, names: Sequence[str], args: Sequence[object], kwargs: Kwargs
) -> Kwargs:
    """A rule gets the launch's keywords, and the grid and tuned values that it has names for."""
    given = {name: value for name, value in kwargs.items() if name in names}
    positional = dict(zip(names, args, strict=False))
    wanted = inspect.signature(rule.function).parameters.keys()
    missing = wanted & ({*names, *kwargs} - {*positional, *given})
    if not missing:
        return given
    known = _tuned(launched, positional | kwargs, prunes=False)
    return given | {name: known[name] for name in missing & known.keys()}

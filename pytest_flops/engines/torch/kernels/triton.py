"""Launches of Triton kernels, which need no driver during a count."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytest_flops.common.loaded import loaded_types
from pytest_flops.costs import targets
from pytest_flops.costs.registry import Rule
from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.torch import activity, compat
from pytest_flops.engines.torch.abstract.weightless import Weightless
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.declared.calls import Declared
from pytest_flops.engines.torch.forms import stored_tensors, tensors_in
from pytest_flops.engines.torch.kernels.triton_source import written_names
from pytest_flops.engines.torch.recording.operators import OperatorMeter, any_derived
from pytest_flops.engines.torch.recording.recorder import DATAFLOW
from pytest_flops.engines.torch.rules.operations import fused_operation

_INTERPRETED = "triton.runtime.interpreter:InterpretedFunction"
_LAUNCHERS = (
    "triton.runtime.jit:JITFunction",
    "triton.runtime.autotuner:Autotuner",
    "triton.runtime.autotuner:Heuristics",
    _INTERPRETED,
)
Kwargs = dict[str, object]


class Triton:
    """Charges a launch its declared cost, or lists it as hidden work."""

    def __init__(self, context: Context, declared: Declared) -> None:
        self._context = context
        self._meters = context.meters
        self._declared = declared
        self._meter = OperatorMeter(context.meters, context.masks)

    def install(self, patches: PatchTable) -> None:
        patches.apply(*(Patch(f"{cls}.run", self._on_launch) for cls in _LAUNCHERS))

    def _on_launch(
        self, original: Callable[..., object], launched: object, /, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        meters = self._meters
        kernel: Any = targets.innermost_kernel(launched)
        tensors, frame = tensors_in((args, kwargs)), meters.ownership.here()
        is_interpreted = isinstance(kernel, loaded_types(_INTERPRETED))
        runs = self._context.settings.executes and (
            is_interpreted or any(map(compat.is_on_gpu, tensors))
        )
        written = []
        if not kwargs.get("warmup"):
            self._charge(launched, kernel, args, kwargs)
            source = inspect.getsource(kernel.fn) if is_interpreted else kernel.src
            named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            written = tensors_in([named[name] for name in written_names(source) & named.keys()])
        reads = self._meter.read(tensors, frame)
        meters.recorder.write(DATAFLOW, frame.node, frame.phase, reads, repeats=0)
        is_derived = any_derived(reads)
        for part in (part for tensor in written for part in stored_tensors(tensor)):
            self._write(part, is_derived, runs)
        if runs:
            with activity.paused():
                return original(launched, *args, **kwargs)
        if self._context.settings.executes:
            meters.tree.remark(
                f"The Triton kernel {targets.name_of(kernel)} cannot run without a GPU, so the "
                "model went on without the values that the kernel computes."
            )
        return None

    def _charge(
        self, launched: object, kernel: Any, args: Sequence[object], kwargs: Kwargs
    ) -> None:
        __tracebackhide__ = True
        rule, name = self._context.rules.for_kernel(kernel), targets.name_of(kernel)
        if rule is None:
            self._meters.hidden_work(name, "it is a Triton kernel", name)
            return
        given = _keywords_for(rule, launched, kernel.arg_names, args, kwargs)
        cost = self._declared.ask(rule, args, given).cost
        operation = fused_operation(name, tensors_in((args, given)), [], cost.work)
        self._meters.recorder.record(operation, self._meters.ownership.here())

    def _write(self, tensor: torch.Tensor, is_derived: bool, runs: bool) -> None:
        context, storage = self._context, self._meters.storages.of(tensor)
        is_blank = storage.is_new and not storage.is_derived
        storage.is_derived |= is_derived
        if runs:
            context.journal.before_write(tensor, self._meters.storages)
        elif not context.settings.executes:
            if not isinstance(tensor, Weightless):
                context.values.mark_stale(tensor, deferred=False)
        elif is_blank:  # so that every count goes on with the same values
            with activity.paused():
                tensor.data.zero_()


def _keywords_for(
    rule: Rule, launched: Any, names: Sequence[str], args: Sequence[object], kwargs: Kwargs
) -> Kwargs:
    """The launch's own, and the grid and tuned values if the rule has a parameter for them."""
    given = {name: value for name, value in kwargs.items() if name in names}
    positional = dict(zip(names, args, strict=False))
    wanted = inspect.signature(rule.function).parameters.keys()
    missing = wanted & ({*names, *kwargs} - {*positional, *given})
    if not missing:
        return given
    known = positional | kwargs
    while targets.is_kernel(launched):
        if configs := getattr(launched, "configs", None):  # choosing one would take a GPU
            known |= configs[0].all_kwargs()
        for name, heuristic in getattr(launched, "values", {}).items():
            known[name] = heuristic(known)
        launched = launched.fn
    if callable(grid := known["grid"]):
        known["grid"] = grid(known)
    return given | {name: known[name] for name in missing & known.keys()}

"""The costs of flash-attn 2 and 3, whether they are installed or stand-ins."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pytest_flops.costs import formulas
from pytest_flops.costs.formulas import Window
from pytest_flops.engines.torch import activity, compat
from pytest_flops.engines.torch.forms import Form, bytes_of, tensors_in
from pytest_flops.engines.torch.intercept.mode import Args, Handler, Kwargs
from pytest_flops.engines.torch.intercept.wiring import Wiring
from pytest_flops.engines.torch.kernels import flash_interface
from pytest_flops.engines.torch.kernels.stand_ins import FUNCTION_NAMES
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.engines.torch.recording.operators import OperatorMeter
from pytest_flops.engines.torch.rules.attention import attention
from pytest_flops.engines.torch.rules.operations import fused_operation
from pytest_flops.engines.torch.rules.operators import Operator, operator_of
from pytest_flops.engines.torch.rules.registry import Call
from pytest_flops.model.operation import AttentionKernel, Kernel

# These modules define the attention functions of each major version.
_MODULES = {
    "flash_attn.flash_attn_interface": 2,
    "flash_attn_interface": 3,
    "flash_attn_3.flash_attn_interface": 3,
}
_FORWARD, _BACKWARD = "pytest_flops::flash_attention", "pytest_flops::flash_attention_backward"


class _Pairs(NamedTuple):
    """The query-key pairs of one call, over all its sequences and heads."""

    charged: int
    computed: int  # The kernel skips those that a causal mask or a window hides.
    keys: int  # This many keys are read, which may be a small part of a cache.


class FlashAttention:
    """Turns the library's calls into our operator, and charges that as the kernel it stands for."""

    def __init__(self, wiring: Wiring) -> None:
        self._context = wiring.context
        self._meters = wiring.context.meters
        self._patches = wiring.patches
        self._meter = OperatorMeter(self._meters, self._context.masks)
        self._mode = wiring.mode

    def install(self) -> None:
        self._mode.extensions.append(self._handler_of)
        for module, version in _MODULES.items():
            self._patches.when_imported(module, functools.partial(self._redirect, module, version))

    def _redirect(self, module: str, version: int) -> None:
        for name in FUNCTION_NAMES:
            function: Any = getattr(sys.modules[module], name, None)
            # A stand-in is defined elsewhere, and calls our operator by itself.
            is_installed = inspect.isfunction(function) and function.__module__ == module
            if is_installed and not self._context.rules.has_rule(function):
                handler = functools.partial(self._on_call, version, inspect.signature(function))
                self._patches.redirect(function, self._patches.guarded(handler))

    def _on_call(
        self,
        version: int,
        signature: inspect.Signature,
        original: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        __tracebackhide__ = True
        given, tensors = signature.bind(*args, **kwargs).arguments, tensors_in((args, kwargs))
        settings = self._context.settings
        if not (settings.is_watching or (settings.executes and compat.is_on_gpu(tensors[0]))):
            return flash_interface.attend(version, given)
        operator = operator_of(torch.ops.pytest_flops.flash_attention.default)
        call = operator.call(
            flash_interface.operands_of(version, given), {}, None, self._context.masks
        )
        cost = attention(self._pairs(call).charged, call["query"], call["key"], call["value"])
        run = functools.partial(original, *args, **kwargs)
        return self._meters.fused.run("flash_attention", cost, tensors, run, None, False)

    def _handler_of(self, operator: Operator) -> Handler | None:
        return self._charge if operator.qualified_name in (_FORWARD, _BACKWARD) else None

    def _charge(self, operator: Operator, frame: Frame, args: Args, kwargs: Kwargs) -> object:
        __tracebackhide__ = True
        context, operands = self._context, tensors_in(args)
        call = operator.call(args, kwargs, None, context.masks)
        query, key, value = call["query"], call["key"], call["value"]
        pairs, reads = self._pairs(call), self._meter.read(operands, frame)
        widths = query.shape[-1] + (call["qv"] is not None) * value.shape[-1], value.shape[-1]
        if operator.qualified_name == _FORWARD:
            like, work = flash_interface.results_like, formulas.attention(pairs.charged, *widths)
        else:
            needs = dict(zip(("query", "key", "value"), call["needs"], strict=True))
            like = flash_interface.gradients_like
            work = formulas.attention_backward(pairs.charged, *widths, **needs)
        with activity.paused():
            shapes = like(*(Form.of(tensor).on("meta") for tensor in (query, key, value)))
        results = [context.values.make(Form.of(shape, query.device)) for shape in shapes]
        operation = fused_operation("flash_attention", operands, results, work)
        unread = max(1 - pairs.keys / max(key.shape[:-2].numel(), 1), 0)
        appended = sum(map(bytes_of, tensors_in([call["new_key"], call["new_value"]])))
        sizes = {"queries": call["max_q"], "keys": call["max_k"], "head_dim": query.shape[-1]}
        operation = dataclasses.replace(
            operation,
            moved_bytes=operation.moved_bytes
            + appended
            - round(unread * (bytes_of(key) + bytes_of(value))),
            kernel=Kernel.ATTENTION,
            attention=AttentionKernel("flash", pairs.computed / max(pairs.charged, 1)),
            details={**sizes, "has_mask": False, "version": call["version"]},
        )
        self._meters.recorder.record(operation, frame, reads, self._meters.storages.under(results))
        if context.settings.executes:
            self._meters.tree.remark(
                "flash-attn cannot run without a GPU, so the model went on with zeros in place of "
                "its results."
            )
        return tuple(results)

    def _pairs(self, call: Call) -> _Pairs:
        query, offsets = call["query"], call["cu_seq_q"]
        batch = query.shape[0] if offsets is None else offsets.shape[0] - 1
        queries = self._lengths(offsets) or [call["max_q"]] * batch
        keys = self._lengths(call["cu_seq_k"]) or [call["max_k"]] * batch
        if call["seqused_k"] is not None:  # This is the filled part of a cache.
            appended = 0 if call["new_key"] is None else call["new_key"].shape[-3]
            used = self._context.masks.integers(call["seqused_k"], may_be_zeros=appended > 0)
            keys = keys if used is None else [length + appended for length in used]
        left, right = (None if side is None or side < 0 else side for side in call["window_size"])
        window = Window(left, 0 if call["is_causal"] else right, ends_align=True)
        lengths = list(zip(queries, keys, strict=False))
        computed = query.shape[-2] * sum(window.pairs(*both) for both in lengths)
        dense = query.shape[-2] * sum(rows * columns for rows, columns in lengths)
        seen = sum(min(n, n if left is None else rows + left) for rows, n in lengths)
        return _Pairs(computed if self._context.masks.counts_masks else dense, computed, seen)

    def _lengths(self, offsets: Any) -> list[int]:
        values = None if offsets is None else self._context.masks.integers(offsets)
        return [stop - start for start, stop in itertools.pairwise(values or [])]

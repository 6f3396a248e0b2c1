"""Running `scaled_dot_product_attention` with the kernel that a GPU would choose.

The call's FLOPs are always those of one formula. The kernel decides its memory and its traffic.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad
from torch.utils.checkpoint import CheckpointPolicy

from pytest_flops.common.errors import FlopsError
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.cuda.attention_choice import Attention, Choice, choose
from pytest_flops.engines.torch.forms import tensors_in
from pytest_flops.engines.torch.intercept.kernels import is_tracing
from pytest_flops.engines.torch.intercept.sharded_attention import attend_on_shards
from pytest_flops.engines.torch.intercept.wiring import Wiring
from pytest_flops.engines.torch.recording.fused import Unfused
from pytest_flops.engines.torch.rules import attention as rules
from pytest_flops.engines.torch.rules.operators import operator_of
from pytest_flops.engines.torch.rules.registry import Call, Fused
from pytest_flops.model.operation import AttentionKernel, Operation

_aten = torch.ops.aten
_Function = Callable[..., Any]
_ATTENTION = _aten.scaled_dot_product_attention.default
_ON_CPU = _aten._scaled_dot_product_flash_attention_for_cpu.default
_ON_GPU = {
    name: getattr(_aten, f"_scaled_dot_product_{name}_attention").default
    for name in ("flash", "efficient", "cudnn")
}
_SAVES = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
_A100 = (8, 0)  # Without a device, memory is that of this GPU's kernels.


class AttentionCalls:
    """Chooses each call's kernel, and charges the call as a whole."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._context = context = wiring.context
        self._gpu = context.settings.options.accelerator
        self._capability = _A100 if self._gpu is None else self._gpu.capability
        self._running: str | None = None  # This is the kernel of the call that is running.

    def install(self) -> None:
        patches = self._wiring.patches
        self._wiring.composites.take_over(_ATTENTION, self._on_call)
        # `checkpoint` imports Dynamo before it makes the contexts of a selective checkpoint.
        wrap = functools.partial(compat.wrap_checkpoint_policies, patches, self._widened)
        patches.when_imported(compat.DYNAMO, wrap)

    def _on_call(self, original: _Function, /, *args: Any, **kwargs: Any) -> object:
        __tracebackhide__ = True
        call, context = Attention(*args, **kwargs), self._context
        if not call.is_valid:
            return original(*args, **kwargs)  # PyTorch says best what is wrong.
        choice = self._choose(call)
        if is_tracing():
            return _on_gpu(choice.kernel, call) if choice.kernel else original(*args, **kwargs)
        given = operator_of(_ATTENTION).call(args, kwargs, None, context.masks)
        has_no_values = self._gpu is not None and not context.settings.executes
        if compat.has_dtensors(call):  # Their shapes are global, so the local calls count.
            is_dense = not (context.settings.executes or context.masks.counts_masks)
            result = attend_on_shards(given, has_no_values, is_dense)
            if result is None and has_no_values and choice.kernel:
                with Patches() as patches:
                    patches.set(context.meters.fused, "is_on_shards", True)
                    return _on_gpu(choice.kernel, call)
            return original(*args, **kwargs) if result is None else result
        try:
            cost = rules.scaled_dot_product(given)
        except (IndexError, ValueError):
            return original(*args, **kwargs)
        is_abstract = has_no_values and any(map(context.values.form_of, tensors_in(call)))
        run: Callable[[], object]
        if choice.kernel == "math" or (choice.kernel and is_abstract):
            run = functools.partial(_on_gpu, choice.kernel, call)
        else:
            run = functools.partial(self._on_cpu, original, choice.kernel, call)
        with self._running_kernel(choice.kernel):
            return self._charge(given, cost, choice, run)

    def _choose(self, call: Attention) -> Choice:
        __tracebackhide__ = True
        if any(one.is_nested for one in call.operands):
            return Choice(None)
        choice = choose(call.batched() if call.gains_batch else call, self._capability)
        if choice.kernel is None and (gpu := self._context.settings.options.named_device):
            raise FlopsError(
                f"No attention kernel that is turned on can run this call on the {gpu.label}, so "
                f"PyTorch would raise an error there ({choice.reason}). Change the call, or allow "
                "another kernel in `sdpa_kernel`."
            )
        return choice

    def _charge(
        self, given: Call, cost: Fused, choice: Choice, run: Callable[[], object]
    ) -> object:
        __tracebackhide__ = True
        is_math = choice.kernel == "math"
        share = rules.computed_share(rules.scaled_dot_product, given, cost.forward, not is_math)
        if is_math:  # It is many kernels, and keeps what they keep.
            cost = Unfused(cost.forward, cost.operands, cost.backward)

        def describe(operation: Operation) -> Operation:
            if choice.kernel is None:
                return operation
            kernel = AttentionKernel(choice.kernel, share)
            operation = dataclasses.replace(operation, attention=kernel, reason=choice.reason)
            is_widened = is_math and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
            if is_widened and self._gpu is not None and given[0].element_size() < 4:
                return dataclasses.replace(operation, product_dtype="float32")
            return operation

        return self._wiring.composites.charge(_ATTENTION, given, cost, run, describe)

    def _on_cpu(self, original: _Function, kernel: str | None, call: Attention) -> object:
        """Run the CPU's kernel in place of a GPU's fused one, for a count that needs its values."""
        __tracebackhide__ = True
        is_watching = self._context.settings.is_watching
        if not is_watching:  # With dropout, a CPU leaves its fused kernel, which a GPU does not.
            call = call._replace(dropout_p=0.0)
        flags = torch.backends.cuda
        has_no_kernel = kernel and not flags.math_sdp_enabled() and not compat.is_on_gpu(call.query)
        on_cpu = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(on_cpu) if has_no_kernel else contextlib.nullcontext():
            result = original(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)
        if kernel and self._gpu is not None and result.ndim == 4 and _puts_heads_last(kernel, call):
            return result.transpose(1, 2).contiguous().transpose(1, 2)
        return result

    @contextlib.contextmanager
    def _running_kernel(self, kernel: str | None) -> Iterator[None]:
        before, self._running = self._running, kernel
        try:
            yield
        finally:
            self._running = before

    def _widened(self, policy: _Function) -> _Function:
        is_ours = self._context.meters.activity.is_on
        return functools.partial(self._ask, policy) if is_ours else policy

    def _ask(
        self, policy: _Function, context: object, op: object, /, *args: object, **kwargs: object
    ) -> object:
        """Ask a checkpoint's policy about the GPU's kernel too, where the CPU's runs in its place.

        Without a device, a policy that saves any fused attention kernel saves this one.
        """
        answer = policy(context, op, *args, **kwargs)
        if answer in _SAVES or op not in (_ON_CPU, _ON_GPU.get(self._running or "")):
            return answer
        names = [name for name in _ON_GPU if self._gpu is None or name == self._running]
        kernels = [kernel for kernel in (_ON_CPU, *map(_ON_GPU.get, names)) if kernel is not op]
        others = (policy(context, kernel, *args, **kwargs) for kernel in kernels)
        return next((other for other in others if other in _SAVES), answer)


def _puts_heads_last(kernel: str, call: Attention) -> bool:
    """The efficient kernel always lays its result out so. The others follow the query."""
    return kernel == "efficient" or call.query.stride(1) < call.query.stride(2)


def _on_gpu(kernel: str, call: Attention) -> Any:
    """Call the kernel's operator as ATen/native/transformers/attention.cpp does."""
    __tracebackhide__ = True
    if call.gains_batch:
        return _on_gpu(kernel, call.batched()).squeeze(0)
    query, key, value, mask, dropout, is_causal, scale, enable_gqa = call
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(
            mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype, device=mask.device)
        )
    if kernel == "math":
        operands = query, key, value, mask, dropout, is_causal
        result, _ = _aten._scaled_dot_product_attention_math(
            *operands, scale=scale, enable_gqa=enable_gqa
        )
    elif kernel == "flash":
        width = query.size(-1)
        padded = [pad(one, (0, -width % 8)) if width % 8 else one for one in call.operands]
        result = _ON_GPU[kernel](*padded, dropout, is_causal, scale=scale)[0]
        result = result[..., :width] if width % 8 else result
    else:
        if mask is not None and kernel == "efficient":
            mask = mask.expand(*query.shape[:3], key.size(2))
        options = call.needs_gradient, dropout, is_causal
        result = _ON_GPU[kernel](query, key, value, mask, *options, scale=scale)[0]
    return result

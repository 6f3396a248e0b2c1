"""Following backward passes, which tell what each storage is for."""

from __future__ import annotations

from collections.abc import Callable

import torch

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.intercept.context import Context
from pytest_flops.model.operation import Phase
from pytest_flops.model.peak import MemoryKind


class BackwardPasses:
    """Shows the meters where a backward pass begins and ends."""

    def __init__(self, context: Context, leaves: list[torch.Tensor]) -> None:
        """`leaves` is where the running pass lists the tensors that get a `.grad`."""
        self._context = context
        self._meters = context.meters
        self._leaves = leaves

    def install(self, patches: Patches) -> None:
        compat.wrap_recomputation(patches, self._as_recomputation)
        compat.wrap_backward_passes(patches, self._on_backward)

    def _as_recomputation(self, function: Callable[..., object]) -> Callable[..., object]:
        is_ours = self._meters.activity.is_on
        return self._meters.ownership.as_recomputation(function) if is_ours else function

    def _on_backward(
        self,
        original: Callable[..., object],
        roots: object,
        seeds: object,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        __tracebackhide__ = True
        meters = self._meters
        if not meters.activity.is_on:
            return original(roots, seeds, *args, **kwargs)
        is_step = (
            meters.ownership.here().gradient_phase is Phase.BACKWARD and compat.graph_task() < 0
        )
        if not is_step or meters.activations.is_reading:
            return original(roots, seeds, *args, **kwargs)
        meters.activations.begin(storage.block for storage in meters.storages.under(seeds))
        try:
            result = original(roots, seeds, *args, **kwargs)
        finally:
            meters.storages.settle()
        gradients = [leaf.grad for leaf in self._leaves]
        self._remark_on_strays()
        self._leaves.clear()
        meters.storages.classify([gradients, result], MemoryKind.GRADIENTS)
        if self._context.settings.is_step:  # otherwise the count first lets go of the outputs
            meters.activations.end()
        return result

    def _remark_on_strays(self) -> None:
        # A step's inputs may ask for a gradient, and a sharded model trains copies of its weights.
        is_sharded = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self._context.settings.is_step or is_sharded:
            return
        sizes = {
            storage: leaf.numel()
            for leaf in self._leaves
            for storage in self._meters.storages.under(leaf)
            if not (storage.is_new or storage.is_held)
            and not (storage.kind is MemoryKind.INPUTS and storage.is_derived)
        }
        if total := sum(sizes.values()):
            self._meters.tree.remark(
                f"{total:,} values get a gradient, but no module of the model has registered "
                "them, so params and weight_bytes leave them out."
            )

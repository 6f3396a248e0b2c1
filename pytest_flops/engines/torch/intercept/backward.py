"""Following backward passes, which tell what each storage is for."""

from __future__ import annotations

from collections.abc import Callable

import torch

from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.context import Context
from pytest_flops.model.operation import Phase
from pytest_flops.model.peak import MemoryKind


class BackwardPasses:
    """Shows the meters where a backward pass begins and ends."""

    def __init__(self, context: Context, leaves: list[torch.Tensor]) -> None:
        """The running pass lists each tensor that gets a `.grad` in `leaves`."""
        self._context = context
        self._meters = context.meters
        self._leaves = leaves

    def install(self, patches: PatchTable) -> None:
        patches.apply(
            Patch(compat.CHECKPOINT_FRAME, self._on_checkpoint),
            Patch(compat.RUN_BACKWARD, self._on_backward),
        )

    def _on_checkpoint(
        self,
        original: Callable[..., None],
        frame: object,
        recompute: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> None:
        original(frame, self._meters.ownership.as_recomputation(recompute), *args, **kwargs)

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
        is_step = (
            meters.ownership.here().gradient_phase is Phase.BACKWARD and compat.graph_task() < 0
        )
        if not is_step or meters.recorder.is_in_backward:
            return original(roots, seeds, *args, **kwargs)
        meters.recorder.start_backward(meters.storages.under(seeds))
        try:
            result = original(roots, seeds, *args, **kwargs)
        finally:
            meters.storages.allocations.end_fused_gradient(meters.ownership.here())
        gradients = [leaf.grad for leaf in self._leaves]
        self._remark_on_strays()
        self._leaves.clear()
        meters.storages.classify([gradients, result], MemoryKind.GRADIENTS)
        if self._context.settings.is_step:  # Any other count first lets go of the outputs.
            meters.recorder.end_backward()
        return result

    def _remark_on_strays(self) -> None:
        # The remark would be wrong for a step, whose inputs may ask for a gradient, and for a
        # sharded model, which trains copies of its weights.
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

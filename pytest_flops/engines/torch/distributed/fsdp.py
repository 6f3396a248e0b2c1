"""FSDP2 gathers weights into memory that it resizes, often while another module is running."""

from __future__ import annotations

from collections.abc import Callable

import torch

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.distributed import compat
from pytest_flops.engines.torch.module_tree import ModuleTree
from pytest_flops.model.peak import MemoryKind


class FullySharded:
    """Charges each transfer to the module whose weights it moves, and follows their memory."""

    def __init__(self, context: Context, modules: ModuleTree) -> None:
        self._journal = context.journal
        self._meters = context.meters
        self._modules = modules

    def install(self, patches: Patches) -> None:
        if compat.wrap_fsdp_transfers(patches, self._transfer):
            patches.wrap(torch.UntypedStorage, "resize_", self._resize)

    def _transfer(
        self, original: Callable[..., object], state: object, /, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        meters = self._meters
        if not meters.activity.is_on:
            return original(state, *args, **kwargs)
        group, frame = compat.FsdpGroup(state), meters.ownership.here()
        node = self._modules.nodes.get(id(group.modules[0]), frame.node)
        meters.storages.classify(group.gathered(), MemoryKind.WEIGHTS)
        # A hook may start this from inside a fused call, or while a gradient is accumulated.
        with meters.ownership.changed(
            node=node, muted=frame.aside, hidden=frame.aside and frame.hidden, region=None
        ):
            result = original(state, *args, **kwargs)
        meters.storages.classify(group.gathered(), MemoryKind.WEIGHTS)
        meters.storages.classify(group.gradients(), MemoryKind.GRADIENTS)
        return result

    def _resize(
        self, original: Callable[..., object], memory: torch.UntypedStorage, size: int
    ) -> object:
        storage = (
            self._meters.storages.real.storage_at(memory) if self._meters.activity.is_on else None
        )
        if storage is not None:
            if not storage.is_new:
                self._journal.before_change(memory)
            storage.resize(size)
        return original(memory, size)

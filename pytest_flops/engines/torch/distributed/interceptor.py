"""Everything that follows `torch.distributed`, for a run to install."""

from __future__ import annotations

import torch

from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.distributed.collectives import Collectives
from pytest_flops.engines.torch.distributed.ddp import Replicated
from pytest_flops.engines.torch.distributed.dtensor import DTensors
from pytest_flops.engines.torch.distributed.fsdp import FullySharded
from pytest_flops.engines.torch.distributed.sync_batch_norm import SyncBatchNorms
from pytest_flops.engines.torch.intercept.context import Context
from pytest_flops.engines.torch.intercept.mode import CountingMode
from pytest_flops.engines.torch.module_tree import ModuleTree


class Distributed:
    """Patches nothing in a build of PyTorch that has no process groups."""

    def __init__(self, context: Context, mode: CountingMode, modules: ModuleTree) -> None:
        self._context = context
        self._mode = mode
        self._modules = modules

    def install(self, patches: Patches) -> None:
        context = self._context
        if not torch.distributed.is_available():
            return
        self._mode.extensions.append(Collectives(context, self._mode).handler_of)
        DTensors(context.meters.activity).install(patches)
        FullySharded(context, self._modules).install(patches)
        SyncBatchNorms(context.meters).install(patches)
        first_version = loaded_types("torch.distributed.fsdp:FullyShardedDataParallel")
        if any(isinstance(module, first_version) for module in self._modules.modules):
            context.meters.tree.remark(
                "FullyShardedDataParallel flattens its weights, so params is this rank's share, "
                "and not the whole model's. With fully_shard, it is the whole model's."
            )
        if not context.settings.is_watching:
            Replicated(context.meters).install(patches)

"""Everything that follows `torch.distributed`, for a run to install."""

from __future__ import annotations

import torch

from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.torch.distributed.collectives import Collectives
from pytest_flops.engines.torch.distributed.ddp import Replicated
from pytest_flops.engines.torch.distributed.dtensor import DTensors
from pytest_flops.engines.torch.distributed.fsdp import FullySharded
from pytest_flops.engines.torch.distributed.sync_batch_norm import SyncBatchNorms
from pytest_flops.engines.torch.intercept.wiring import Wiring


def install(wiring: Wiring) -> None:
    context, modules, patches = wiring.context, wiring.modules, wiring.patches
    if not torch.distributed.is_available():
        return
    wiring.mode.extensions.append(Collectives(context, wiring.mode).handler_of)

    def follow_sharding() -> None:
        DTensors(context.meters.activity).install(patches)
        FullySharded(context, modules).install(patches)
        SyncBatchNorms(context.meters).install(patches)
        if not context.settings.is_watching:
            Replicated(context.meters).install(patches)

    # Nothing can be sharded without a process group, unless the counted code starts one itself.
    if torch.distributed.is_initialized() or not isinstance(wiring.model, torch.nn.Module):
        follow_sharding()
    first_version = loaded_types("torch.distributed.fsdp:FullyShardedDataParallel")
    if any(isinstance(module, first_version) for module in modules.modules):
        context.meters.tree.remark(
            "FullyShardedDataParallel flattens its weights, so params is this rank's share, "
            "and not the whole model's. With fully_shard, it is the whole model's."
        )

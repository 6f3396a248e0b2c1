"""Everything that follows `torch.distributed`, for a run to install."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist

from pytest_flops.common.errors import FlopsError
from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.shared.patch_table import Patch
from pytest_flops.engines.torch.distributed import compat
from pytest_flops.engines.torch.distributed.collectives import Collectives
from pytest_flops.engines.torch.distributed.ddp import Replicated
from pytest_flops.engines.torch.distributed.dtensor import DTensors
from pytest_flops.engines.torch.distributed.fsdp import FullySharded
from pytest_flops.engines.torch.distributed.sync_batch_norm import SyncBatchNorms
from pytest_flops.engines.torch.intercept.wiring import Wiring


def install(wiring: Wiring) -> None:
    """Nothing can be sharded without a process group, so nothing is patched until there is one."""
    if not dist.is_available():
        return
    collectives = Collectives(wiring.context, wiring.mode)
    wiring.mode.extensions.append(collectives.handler_of)
    is_following = False

    def follow() -> None:
        nonlocal is_following
        if dist.is_initialized() and not is_following:
            is_following = True
            _follow_sharding(wiring, collectives)

    def on_new_group(original: Callable[[object], None], group: object) -> None:
        original(group)
        follow()

    follow()
    may_start_ranks = not isinstance(wiring.model, torch.nn.Module)
    wiring.patches.apply(
        Patch(compat.NEW_WORLD, on_new_group, may_start_ranks and not is_following)
    )


def _follow_sharding(wiring: Wiring, collectives: Collectives) -> None:
    context, patches = wiring.context, wiring.patches
    collectives.install(patches)
    DTensors().install(patches)
    FullySharded(context, wiring.modules).install(patches)
    SyncBatchNorms(context.meters).install(patches)
    if not context.settings.is_watching:
        Replicated(context).install(patches)
    is_real_run = context.settings.is_watching and not compat.is_fake(dist.group.WORLD)
    for schedule in ("PipelineScheduleSingle", "PipelineScheduleMulti"):
        target = f"torch.distributed.pipelining.schedules:{schedule}.step"
        patches.apply(
            Patch(target, _refuse_pipeline, dist.get_world_size() > 1 and not is_real_run)
        )
    first_version = loaded_types("torch.distributed.fsdp:FullyShardedDataParallel")
    if any(isinstance(module, first_version) for module in wiring.modules.modules):
        context.meters.tree.remark(
            "FullyShardedDataParallel flattens its weights, so params is this rank's share, and "
            "the model has to be executed. With fully_shard, params is the whole model's, and "
            "shapes are enough."
        )


def _refuse_pipeline(*args: object, **kwargs: object) -> None:
    __tracebackhide__ = True
    raise FlopsError(
        "Pipeline schedules cannot be counted, because a stage waits for shapes and tensors that "
        "the other ranks never send here. Count one stage's module on one microbatch instead, as "
        "in count(stage.submod, spec(...)), or use watch on real ranks."
    )

"""`SyncBatchNorm`, which refuses to run on a CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.compat import is_on_gpu
from pytest_flops.engines.torch.recording.meters import Meters
from pytest_flops.model.spec import Spec
from pytest_flops.model.tree import Node


class SyncBatchNorms:
    """Runs it as a plain batch norm, and counts the statistics that it would exchange."""

    def __init__(self, meters: Meters) -> None:
        self._meters = meters

    def install(self, patches: Patches) -> None:
        patches.wrap(nn.SyncBatchNorm, "forward", self._forward)

    def _forward(
        self, original: Callable[..., object], layer: nn.SyncBatchNorm, input: torch.Tensor
    ) -> object:
        __tracebackhide__ = True
        is_synced = layer.training and dist.is_initialized()
        if not (self._meters.activity.is_on and is_synced) or is_on_gpu(input):
            return original(layer, input)
        ranks, channels = dist.get_world_size(layer.process_group), layer.num_features
        record = functools.partial(self._record, self._meters.ownership.here().node, ranks)
        # Each channel's mean and deviation, and the size of the batch.
        record("all_gather", 2 * channels + 1, ranks * (2 * channels + 1))
        if input.requires_grad and torch.is_grad_enabled():
            input = input.view_as(input)  # so that the hook is for this call's gradient alone
            input.register_hook(lambda _: record("all_reduce", 2 * channels, 2 * channels))
        return super(nn.SyncBatchNorm, layer).forward(input)

    def _record(self, owner: Node, ranks: int, kind: str, sent: int, received: int) -> None:
        self._meters.collective(owner, kind, Spec((sent,)), Spec((received,)), ranks)

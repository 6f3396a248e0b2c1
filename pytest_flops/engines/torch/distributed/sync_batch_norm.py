"""`SyncBatchNorm` refuses to run on a CPU, so its exchanges are counted here."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist
from torch import nn

from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.torch.compat import is_on_gpu
from pytest_flops.engines.torch.distributed import exchanges
from pytest_flops.engines.torch.recording.meters import Meters
from pytest_flops.model.spec import Spec


class SyncBatchNorms:
    """Runs the layer as a plain batch norm, and counts the statistics that it would exchange."""

    def __init__(self, meters: Meters) -> None:
        self._meters = meters

    def install(self, patches: PatchTable) -> None:
        patches.apply(Patch("torch.nn:SyncBatchNorm.forward", self._forward))

    def _forward(
        self, original: Callable[..., object], layer: nn.SyncBatchNorm, input: torch.Tensor
    ) -> object:
        __tracebackhide__ = True
        if not (layer.training and dist.is_initialized()) or is_on_gpu(input):
            return original(layer, input)
        group = layer.process_group or cast(dist.ProcessGroup, dist.group.WORLD)
        channels, owner = layer.num_features, self._meters.ownership.here().node

        def record(kind: str, sent: int, received: int) -> None:
            operation = exchanges.operation_of(kind, [Spec((sent,))], [Spec((received,))], group)
            frame = dataclasses.replace(self._meters.ownership.here(), node=owner)
            exchanges.record(self._meters, operation, frame)

        # Each rank sends the mean and the deviation of each channel, and the size of its batch.
        record("all_gather", 2 * channels + 1, group.size() * (2 * channels + 1))
        if input.requires_grad and torch.is_grad_enabled():
            input = input.view_as(input)  # A hook on the view sees this call's gradient alone.
            input.register_hook(lambda _: record("all_reduce", 2 * channels, 2 * channels))
        return super(nn.SyncBatchNorm, layer).forward(input)

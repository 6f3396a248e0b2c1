"""DTensor turns each operator into local ones and collectives, which the dispatch mode sees."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import activity
from pytest_flops.engines.torch.distributed import compat

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class DTensors:
    """Leaves out DTensor's own planning, and has it communicate as it does on accelerators."""

    def __init__(self, switch: activity.Activity) -> None:
        self._activity = switch

    def install(self, patches: Patches) -> None:
        for function in compat.planning_functions():
            patches.redirect(function, self._unseen)
        if (swap := compat.shard_swap_function()) is not None:
            patches.redirect(swap, self._swap_shards)

    def _unseen(
        self, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """It is cached too, so counting it would make a count depend on those before it."""
        __tracebackhide__ = True
        if not self._activity.is_on:
            return original(*args, **kwargs)
        with activity.paused():
            return original(*args, **kwargs)

    def _swap_shards(
        self,
        original: Callable[..., torch.Tensor],
        tensor: torch.Tensor,
        gather_dim: int,
        shard_dim: int,
        mesh: DeviceMesh,
        mesh_dim: int,
    ) -> torch.Tensor:
        """On a CPU, PyTorch would gather the whole tensor in place of this all-to-all."""
        ranks = mesh.size(mesh_dim)
        if not self._activity.is_on or mesh.device_type != "cpu" or tensor.size(shard_dim) % ranks:
            return original(tensor, gather_dim, shard_dim, mesh, mesh_dim)
        parts = torch.stack(tensor.tensor_split(ranks, shard_dim))
        return torch.cat(compat.all_to_all(parts, mesh.get_group(mesh_dim)).unbind(), gather_dim)

"""DTensor turns each operator into local ones and collectives, which the dispatch mode sees."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from pytest_flops.engines.shared.patch_table import PatchTable
from pytest_flops.engines.torch import activity
from pytest_flops.engines.torch.distributed import compat

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class DTensors:
    """Leaves out DTensor's own planning, and has it communicate as it does on accelerators."""

    def install(self, patches: PatchTable) -> None:
        def redirect(module: str, paths: tuple[str, ...], handler: Callable[..., object]) -> None:
            for function in compat.functions_at(module, paths):
                patches.redirect(function, patches.guarded(handler))

        for table, handler in (compat.PLANNING, self._unseen), (compat.SWAPS, self._swap_shards):
            for module, paths in table.items():
                patches.when_imported(module, functools.partial(redirect, module, paths, handler))

    def _unseen(
        self, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """DTensor caches its plans, so counting them would make a count depend on earlier ones."""
        __tracebackhide__ = True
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
        if mesh.device_type != "cpu" or tensor.size(shard_dim) % ranks:
            return original(tensor, gather_dim, shard_dim, mesh, mesh_dim)
        parts = torch.stack(tensor.tensor_split(ranks, shard_dim))
        return torch.cat(compat.all_to_all(parts, mesh.get_group(mesh_dim)).unbind(), gather_dim)

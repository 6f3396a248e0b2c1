"""Modules that only stand for another: compiled, replicated, sharded or checkpointed ones."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.adapters.plain import Plain
from pytest_flops.engines.torch.adapters.protocol import Child

_WRAPPERS = (
    "torch._dynamo.eval_frame:OptimizedModule",
    "torch.nn:DataParallel",
    "torch.nn.parallel:DistributedDataParallel",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:ActivationWrapper",
    "torch.distributed.fsdp:FullyShardedDataParallel",
)


class Wrappers(Plain):
    """Leaves wrappers out of paths, so that adding one does not make every module look new."""

    def __init__(self) -> None:
        self._classes = loaded_types(*_WRAPPERS)

    def accepts(self, module: torch.nn.Module) -> bool:
        return isinstance(module, self._classes) and len(compat.children_of(module)) == 1

    def children(self, module: torch.nn.Module) -> Iterable[Child]:
        return [Child("", child, name) for name, child in compat.children_of(module)]

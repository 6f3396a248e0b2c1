"""The adapter for `torch.nn.Module` itself."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.nn.utils import parametrize

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.adapters.protocol import Child, Weight


class Plain:
    """Reads any module. The other adapters change only what their library does differently."""

    def accepts(self, module: torch.nn.Module) -> bool:
        return True

    def kind(self, module: torch.nn.Module) -> str:
        cls = type(module)
        if "parametrizations" in compat.child_names(module):
            cls = parametrize.type_before_parametrizations(module)
        sharded = compat.loaded("torch.distributed.fsdp", "FSDPModule")
        # `fully_shard` has made this class from the user's.
        if sharded in cls.__bases__ and len(cls.__bases__) == 2:
            cls = cls.__bases__[1]
        return cls.__name__

    def is_built(self, module: torch.nn.Module) -> bool:
        return True

    def children(self, module: torch.nn.Module) -> Iterable[Child]:
        return [Child(name, child) for name, child in compat.children_of(module)]

    def weights(self, module: torch.nn.Module) -> Iterable[Weight]:
        for parameter in compat.own_parameters(module):
            yield Weight(parameter, True)
        for buffer in compat.own_buffers(module):
            yield Weight(buffer, False)
        for held in vars(module).values():
            # The first version of FSDP leaves views of its flat weight here, which are no leaves.
            is_trained = isinstance(held, torch.Tensor) and held.requires_grad
            if is_trained and not compat.is_view_of_trained(held) and held.grad_fn is None:
                yield Weight(held, True)

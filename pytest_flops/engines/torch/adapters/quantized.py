"""The quantized modules of `torch.ao`, which pack their weights into opaque objects."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.adapters.plain import Plain
from pytest_flops.engines.torch.adapters.protocol import Weight
from pytest_flops.engines.torch.forms import tensors_in


class Quantized(Plain):
    """Reads a module that holds such an object, by unpacking its tensors."""

    def accepts(self, module: torch.nn.Module) -> bool:
        return torch.ScriptObject in map(type, vars(module).values())

    def weights(self, module: torch.nn.Module) -> Iterable[Weight]:
        yield from super().weights(module)
        for packed in vars(module).values():
            if isinstance(packed, torch.ScriptObject):
                for position, tensor in enumerate(tensors_in(compat.unpacked(packed))):
                    yield Weight(tensor, True, (id(packed), position))

"""Scripted, traced and frozen modules."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.adapters.plain import Plain
from pytest_flops.engines.torch.adapters.protocol import Child, Weight
from pytest_flops.engines.torch.rules.registry import is_inexact


class TorchScript(Plain):
    """Reads a scripted module. A frozen one has its weights as constants of its graph."""

    def accepts(self, module: torch.nn.Module) -> bool:
        return isinstance(module, torch.jit.ScriptModule)

    def kind(self, module: torch.nn.Module) -> str:
        return str(getattr(module, "original_name", type(module).__name__))

    def children(self, module: torch.nn.Module) -> Iterable[Child]:
        return [Child(name, child) for name, child in compat.children_of(module)]

    def weights(self, module: torch.nn.Module) -> Iterable[Weight]:
        yield from super().weights(module)
        if not hasattr(module, "training"):  # Freezing removes this attribute too.
            for constant in compat.graph_constants(module):
                yield Weight(constant, is_inexact(constant) and constant.ndim > 0)

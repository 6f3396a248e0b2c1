"""Choosing the adapter of a module."""

from __future__ import annotations

import torch

from pytest_flops.engines.torch.adapters.keras import Keras
from pytest_flops.engines.torch.adapters.plain import Plain
from pytest_flops.engines.torch.adapters.protocol import Adapter
from pytest_flops.engines.torch.adapters.quantized import Quantized
from pytest_flops.engines.torch.adapters.torchscript import TorchScript
from pytest_flops.engines.torch.adapters.wrappers import Wrappers


class Catalogue:
    """The adapters, for the libraries that are imported now. The first that accepts is used."""

    def __init__(self) -> None:
        self._adapters: list[Adapter] = [Wrappers(), TorchScript(), Keras(), Quantized()]
        self._plain = Plain()

    def adapter_of(self, module: torch.nn.Module) -> Adapter:
        for adapter in self._adapters:
            if adapter.accepts(module):
                return adapter
        return self._plain

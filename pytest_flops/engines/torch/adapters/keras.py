"""Keras 3 on its PyTorch back end."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.shared.keras_layers import named_layers, own_variables
from pytest_flops.engines.torch.adapters.plain import Plain
from pytest_flops.engines.torch.adapters.protocol import Child, Weight


class Keras(Plain):
    """Asks a Keras layer for its layers and variables, since its module tables are incomplete."""

    def __init__(self) -> None:
        self._classes = loaded_types("keras.layers:Layer")

    def accepts(self, module: torch.nn.Module) -> bool:
        return isinstance(module, self._classes)

    def is_built(self, module: Any) -> bool:
        return bool(module.built)

    def children(self, module: torch.nn.Module) -> Iterable[Child]:
        return [Child(name, layer) for name, layer in named_layers(module)]

    def weights(self, module: torch.nn.Module) -> Iterable[Weight]:
        return [Weight(variable.value, is_one) for variable, is_one in own_variables(module)]

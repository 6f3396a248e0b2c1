"""Keras 3 on its PyTorch back end."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.shared.keras_layers import named_layers
from pytest_flops.engines.torch.adapters.plain import Plain
from pytest_flops.engines.torch.adapters.protocol import Child, Weight


class Keras(Plain):
    """A layer lists its own layers and variables, and its tables as a module are incomplete."""

    def __init__(self) -> None:
        self._classes = loaded_types("keras.layers:Layer")

    def accepts(self, module: torch.nn.Module) -> bool:
        return isinstance(module, self._classes)

    def children(self, module: torch.nn.Module) -> Iterable[Child]:
        return [Child(name, layer) for name, layer in named_layers(module)]

    def weights(self, module: Any) -> Iterable[Weight]:
        # As in Flax, statistics are no parameters, and a frozen layer's weights are.
        for variable in module._trainable_variables:
            yield Weight(variable.value, True)
        for variable in module._non_trainable_variables:
            yield Weight(variable.value, False)

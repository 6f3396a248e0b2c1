"""The layers and variables of a Keras model, on any back end."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pytest_flops.common.loaded import loaded_types

# Normalization layers give these names to the variables that no gradient ever updates.
_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance")


def own_variables(layer: Any) -> Iterator[tuple[Any, bool]]:
    """Yield a layer's variables, each with whether it is a parameter rather than a statistic."""
    for variable in layer._trainable_variables:  # Freezing a layer leaves its weights in this list.
        yield variable, True
    for variable in layer._non_trainable_variables:
        # Quantized weights, and those of a layer that was frozen when it was built, are here too.
        is_statistic = variable.name in _STATISTICS or not variable.shape
        yield variable, variable.trainable or not is_statistic


def named_layers(layer: Any) -> Iterator[tuple[str, Any]]:
    """Yield a layer's children, named by their given name, their attribute or else their class.

    Keras numbers unnamed layers across the process, so its names depend on the order of tests.
    """
    attributes = {id(value): name for name, value in reversed(list(_attributes(layer)))}
    children = [
        child
        for child in layer._flatten_layers(include_self=False, recursive=False)
        if not isinstance(child, loaded_types("keras.layers:InputLayer"))
    ]
    taken: set[str] = set()
    numbers: Counter[str] = Counter()
    for child in children:
        name = stem = _automatic_stem(child) or child.name.replace(".", "_")
        if _automatic_stem(child):
            name = stem = attributes.get(id(child), stem)
        while name in taken:
            numbers[stem] += 1
            name = f"{stem}_{numbers[stem]}"
        taken.add(name)
        yield name, child


def _automatic_stem(layer: Any) -> str | None:
    """Return a layer's name without its number if Keras made it from the class, or else None."""
    stem = re.sub(r"_\d+$", "", layer.name)
    is_automatic = stem.replace("_", "") == type(layer).__name__.replace("_", "").lower()
    return stem if is_automatic else None


def _attributes(layer: object) -> Iterator[tuple[str, object]]:
    # PyTorch keeps the attributes that are modules in `_modules`.
    for name, value in {**vars(layer), **vars(layer).get("_modules", {})}.items():
        if not name.startswith("_"):
            yield from _items(name, value)


def _items(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _items(f"{name}.{key}", item)
    else:
        yield name, value

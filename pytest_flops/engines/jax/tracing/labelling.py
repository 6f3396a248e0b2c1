"""Labelling products and tokamax's operations with what their equations would not show."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.jax.rules import labels, products
from pytest_flops.engines.shared.patch_table import Patch, PatchTable

_TOKAMAX_CLASSES = {
    "tokamax._src.ops.attention.base:DotProductAttention": labels.TOKAMAX_ATTENTION,
    "tokamax._src.ops.attention.base:DotProductAttentionVjp": labels.TOKAMAX_BACKWARD,
    "tokamax._src.ops.ragged_dot.base:RaggedDot": labels.TOKAMAX_RAGGED,
}


def install(patches: PatchTable) -> None:
    patches.apply(Patch("tokamax._src.ops.op:Op.__call__", _call_tokamax))
    patches.wrap(lax.dot_general_p, "bind", _bind_product)
    patches.wrap(lax.conv_general_dilated_p, "bind", _bind_convolution)


def _call_tokamax(
    original: Callable[..., object], operation: object, /, *args: object, **kwargs: object
) -> object:
    __tracebackhide__ = True
    for cls, label in _TOKAMAX_CLASSES.items():
        if isinstance(operation, loaded_types(cls)):
            with labels.labelled(label):
                return original(operation, *args, **kwargs)
    return original(operation, *args, **kwargs)


def _bind_product(original: Callable[..., object], *operands: jax.Array, **params: Any) -> object:
    __tracebackhide__ = True
    (contracted, _), _ = params["dimension_numbers"]
    with labels.labelled(labels.CONTRACTED, len(contracted)):
        return original(*operands, **params)


def _bind_convolution(
    original: Callable[..., object], source: jax.Array, kernel: jax.Array, **params: object
) -> object:
    __tracebackhide__ = True
    with labels.labelled(labels.TAPS, products.taps_of(source.shape, kernel.shape, params)):
        return original(source, kernel, **params)

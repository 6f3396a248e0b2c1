"""Labelling each product as it is bound, with what its gradients would no longer show."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from pytest_flops.engines.jax.rules import labels, products
from pytest_flops.engines.shared.patching import Patches


def install(patches: Patches) -> None:
    patches.wrap(lax.dot_general_p, "bind", _bind_product)
    patches.wrap(lax.conv_general_dilated_p, "bind", _bind_convolution)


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

"""Equinox."""

from __future__ import annotations

from typing import Any

import equinox

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.adapters.instances import Family
from pytest_flops.engines.jax.arguments import ARRAYS, is_inexact


def _weights(module: Any, part: Any) -> list[Any]:
    is_state = isinstance(module, equinox.nn.StateIndex)
    return [part] if isinstance(part, ARRAYS) and is_inexact(part) and not is_state else []


FAMILY = Family(
    module_type=equinox.Module,
    weights=_weights,
    attach=compat.attach_to_equinox,
    attached=compat.attached_to_equinox,
    evaluation_flags=("inference",),
)

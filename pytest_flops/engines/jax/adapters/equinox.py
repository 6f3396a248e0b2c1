"""The modules of Equinox, whose arrays are their attributes."""

from __future__ import annotations

import equinox

from pytest_flops.engines.jax.adapters import compat
from pytest_flops.engines.jax.adapters.instances import Family
from pytest_flops.engines.jax.arrays import ARRAYS, is_inexact, is_quantized
from pytest_flops.engines.jax.tracing.protocol import Role


def _role(module: object, part: object) -> Role | None:
    if not isinstance(part, ARRAYS) or isinstance(module, equinox.nn.StateIndex):
        return None
    return Role.TRAINABLE if is_inexact(part) or is_quantized(part) else Role.BUFFER


FAMILY = Family(
    module_type=equinox.Module,
    role=_role,
    attach=compat.attach_to_equinox,
    attached=compat.attached_to_equinox,
    evaluation_flags=("inference",),
)

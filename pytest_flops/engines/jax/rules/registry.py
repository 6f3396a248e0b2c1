"""The table from primitive names to rules."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from pytest_flops.engines.shared.rule_table import registrar
from pytest_flops.model.operation import Work

RULES: dict[str, Callable[[Any], Work]] = {}
rule = registrar(RULES)


def operand(eqn: Any, position: int = 0) -> Any:
    return eqn.invars[position].aval


def result(eqn: Any) -> Any:
    return eqn.outvars[0].aval


def size(array: Any) -> int:
    return int(math.prod(array.shape))


def is_complex(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.complexfloating))

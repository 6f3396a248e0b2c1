"""Facts about single equations, kept in their name stacks so that they survive transforms."""

from __future__ import annotations

from contextlib import AbstractContextManager

import jax
from jax.extend.core import JaxprEqn

from pytest_flops.engines.jax import compat

PREFIX = "flops#"  # of every named scope that is ours


def labelled(key: str, value: int = 1) -> AbstractContextManager[object]:
    """Label the equations made in the block. Those that their gradient makes inherit it."""
    return jax.named_scope(f"{PREFIX}{key}={value}")


def label_of(eqn: JaxprEqn, key: str) -> int | None:
    """The first label is the original equation's."""
    start = f"{PREFIX}{key}="
    names = (entry.name for entry in compat.stack_of(eqn))
    return next((int(name[len(start) :]) for name in names if name.startswith(start)), None)

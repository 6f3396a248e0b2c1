"""Facts about single equations, kept in their name stacks so that they survive transforms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager

import jax
from jax.extend.core import JaxprEqn

from pytest_flops.engines.jax import compat

PREFIX = "flops#"  # Every named scope of ours starts with this.

CONTRACTED = "contracted"  # The original product contracts this many dimensions.
TAPS = "taps"  # This is the original convolution's positions times its kernel's elements.
TRIPS = "trips"  # A `while` makes this many trips, as the values of inputs decide.
# This has a bit for each gradient that a kernel pays for: query, key, value and bias.
GRADIENTS = "gradients"
# Attention has QUERIES times KEYS pairs, of which its mask leaves LIVE in every OUT_OF.
QUERIES, KEYS, LIVE, OUT_OF = "queries", "keys", "live", "out_of"
CHARGED_DENSE = "charged_dense"  # The share of LIVE pairs shortens the time, but not the FLOPs.
# These mark the operations of tokamax, whose kernels cannot be told by their source.
TOKAMAX_ATTENTION, TOKAMAX_BACKWARD, TOKAMAX_RAGGED = _TOKAMAX = "attention", "backward", "ragged"
# The equations inside a body take these labels from the equation around them.
INHERITED = QUERIES, KEYS, LIVE, OUT_OF, CHARGED_DENSE, GRADIENTS, *_TOKAMAX


def labelled(key: str, value: int = 1) -> AbstractContextManager[object]:
    """Label the equations made in the block. Those that their gradient makes inherit it."""
    return jax.named_scope(f"{PREFIX}{key}={value}")


def labels_of(eqn: JaxprEqn) -> tuple[str, ...]:
    """Return an equation's labels. A rule reads nothing else but its operands and parameters."""
    names = (entry.name for entry in compat.stack_of(eqn))
    return tuple(name for name in names if name.startswith(PREFIX) and "=" in name)


def label_of(eqn: JaxprEqn, key: str) -> int | None:
    return label_among(compat.stack_of(eqn), key)


def label_among(stack: Iterable[compat.StackEntry], key: str) -> int | None:
    """Return the first label with this key, which is the one that the original equation got."""
    start = f"{PREFIX}{key}="
    for entry in stack:
        if entry.name.startswith(start):
            return int(entry.name[len(start) :])
    return None


def relabelled(eqn: JaxprEqn, labels: Mapping[str, int | None]) -> JaxprEqn:
    """Return a copy of an equation with these labels replaced. A value of None removes one."""
    starts = tuple(f"{PREFIX}{key}=" for key in labels)
    kept = [entry for entry in compat.stack_of(eqn) if not entry.name.startswith(starts)]
    added = [compat.scope_entry(f"{PREFIX}{key}={n}") for key, n in labels.items() if n is not None]
    return compat.with_stack(eqn, [*kept, *added])

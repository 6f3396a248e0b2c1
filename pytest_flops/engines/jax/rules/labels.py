"""Facts about single equations, kept in their name stacks so that they survive transforms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager

import jax
from jax.extend.core import JaxprEqn

from pytest_flops.engines.jax import compat

PREFIX = "flops#"  # of every named scope that is ours

CONTRACTED = "contracted"  # how many dimensions the original product contracts
TAPS = "taps"  # positions times kernel elements of the original convolution
TRIPS = "trips"  # of a `while`, as the values of inputs decide them
GRADIENTS = "gradients"  # a bit each for the query, key, value and bias that a kernel pays for
# Of attention over QUERIES x KEYS pairs, a mask leaves LIVE in every OUT_OF.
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
    """All that a rule can learn from an equation beyond its operands and parameters."""
    names = (entry.name for entry in compat.stack_of(eqn))
    return tuple(name for name in names if name.startswith(PREFIX) and "=" in name)


def label_of(eqn: JaxprEqn, key: str) -> int | None:
    return label_among(compat.stack_of(eqn), key)


def label_among(stack: Iterable[compat.StackEntry], key: str) -> int | None:
    """The first label is the original equation's."""
    start = f"{PREFIX}{key}="
    for entry in stack:
        if entry.name.startswith(start):
            return int(entry.name[len(start) :])
    return None


def relabelled(eqn: JaxprEqn, labels: Mapping[str, int | None]) -> JaxprEqn:
    """A copy with these labels in place of any that it had. None removes one."""
    starts = tuple(f"{PREFIX}{key}=" for key in labels)
    kept = [entry for entry in compat.stack_of(eqn) if not entry.name.startswith(starts)]
    added = [compat.scope_entry(f"{PREFIX}{key}={n}") for key, n in labels.items() if n is not None]
    return compat.with_stack(eqn, [*kept, *added])

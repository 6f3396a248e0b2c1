"""Weights in pytrees, whose keys spell the paths of their modules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax

from pytest_flops.engines.jax.tracing.arguments import Containers
from pytest_flops.engines.jax.tracing.protocol import Role, Weight


def key_names(keys: Sequence[object]) -> list[str]:
    return [name for key in keys for name in segments(jax.tree_util.keystr((key,), simple=True))]


def segments(name: str) -> list[str]:
    """Split a Haiku name into the segments of a path.

    Haiku writes `mlp/~/linear` for a child that `__init__` made, and `~f` for a child of the method
    `f`.
    """
    if "/" not in name:
        return [name]
    return [part.removeprefix("~") for part in name.split("/") if part != "~"]


def weights_in(tree: object, containers: Containers, role: Role) -> Iterator[Weight]:
    for keys, leaf in jax.tree.leaves_with_path(tree, containers.is_variable):
        names = key_names(keys)
        yield from (Weight(array, role, names) for array in containers.arrays_in(leaf))

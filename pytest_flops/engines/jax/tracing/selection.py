"""Choosing the weights that get a gradient, for the option `trainable=`."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable, Hashable, Sequence

from pytest_flops.common.errors import ArgumentError
from pytest_flops.engines.jax.tracing.protocol import Role, Weight
from pytest_flops.model.patterns import module_pattern
from pytest_flops.model.tree import join_path

_PARAMETERS = (Role.TRAINABLE, Role.FROZEN)


def with_trainable(weights: Sequence[Weight], trainable: object) -> Sequence[Weight]:
    """Return the weights, with every parameter frozen that no pattern or filter selects."""
    if trainable is None:
        return weights
    items = trainable if isinstance(trainable, list | tuple | set | frozenset) else [trainable]
    chosen: set[Hashable] = set()
    for item in items:
        # A type selects its variables even if they are no `Param`, as it does in `nnx.grad`.
        roles = (*_PARAMETERS, Role.BUFFER) if isinstance(item, type) else _PARAMETERS
        selects = _predicate(item)
        found = {weight.key for weight in weights if weight.role in roles and selects(weight)}
        if not found and item is not False:
            raise _selects_nothing(item, weights)
        chosen |= found

    def role(weight: Weight) -> Role:
        if weight.key in chosen:
            return Role.TRAINABLE
        return Role.FROZEN if weight.role in _PARAMETERS else weight.role

    return [weight._replace(role=role(weight)) for weight in weights]


def _predicate(item: object) -> Callable[[Weight], bool]:
    if isinstance(item, bool):
        return lambda weight: item
    if isinstance(item, str):
        matches = module_pattern(item).fullmatch
        return lambda weight: (
            any(map(matches, itertools.accumulate(weight.keys, join_path)))
            or getattr(weight.variable, "tag", None) == item
        )
    try:
        accepts = importlib.import_module("flax.nnx.filterlib").to_predicate(item)
    except (ImportError, ValueError) as error:
        raise ArgumentError(
            f"trainable={item!r} cannot be used. Give path patterns, such as ['**.lora_*'], or "
            "an NNX filter, such as nnx.LoRAParam."
        ) from error
    return lambda weight: accepts(
        tuple(int(key) if key.isdecimal() else key for key in weight.keys),
        weight.array if weight.variable is None else weight.variable,
    )


def _selects_nothing(item: object, weights: Sequence[Weight]) -> ArgumentError:
    paths = [".".join(weight.keys) for weight in weights if weight.role in _PARAMETERS]
    examples = ", ".join(map(repr, list(filter(None, paths))[:4]))
    known = f"Parameters have paths such as {examples}" if examples else "No parameter has a path"
    return ArgumentError(
        f"trainable={item!r} selects no parameter. {known}. In a pattern, * stands for one "
        "segment of a path and ** for any."
    )

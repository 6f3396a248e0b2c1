"""Telling parameters from other state in a function's argument, such as a `TrainState`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax

from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.jax.adapters.weights import key_names, segments
from pytest_flops.engines.jax.tracing.protocol import Role

# These fields of a training state belong to the optimizer.
_OPTIMIZER_FIELDS = ("opt_state", "step")


class Part(NamedTuple):
    """A leaf of an argument, with what it is if the argument is among the parameters."""

    value: object
    path: list[str]  # This is the path within the argument.
    keys: list[str]  # These keys leave out the collection's name, as the paths of modules do.
    role: Role
    is_named_params: bool = False
    outer_keys: int = 0  # This many of the keys lead to the training state or the variables.


def parts(argument: object, is_leaf: Callable[[object], bool]) -> Iterator[Part]:
    return _parts(Part(argument, [], [], Role.TRAINABLE), is_leaf)


def _parts(whole: Part, is_leaf: Callable[[object], bool]) -> Iterator[Part]:
    def stops(item: object) -> bool:
        is_dict = type(item) is dict  # JAX would sort its keys, or fail to.
        is_state = not whole.is_named_params and _has_collections(item)
        return is_dict or is_state or is_leaf(item) or _is_optax_state(item)

    for keys, value in jax.tree.leaves_with_path(whole.value, stops):
        part = _below(whole, key_names(keys), value)
        if _is_optax_state(value):
            yield part._replace(role=Role.OPTIMIZER_STATE)
        elif not is_leaf(value) and not part.is_named_params and _has_collections(value):
            yield from _collections(part, is_leaf)
        elif type(value) is dict:
            for key in sorted(value, key=str):
                yield from _parts(_below(part, segments(str(key)), value[key]), is_leaf)
        else:
            yield part


def _below(part: Part, names: list[str], value: object) -> Part:
    return part._replace(value=value, path=part.path + names, keys=part.keys + names)


def _collections(whole: Part, is_leaf: Callable[[object], bool]) -> Iterator[Part]:
    found = jax.tree.leaves_with_path(whole.value, lambda item: item is not whole.value)
    fields = {".".join(key_names(keys)): value for keys, value in found}
    if "params" not in fields:  # The state is no pytree, or its fields have no names.
        yield whole._replace(value=getattr(whole.value, "params", whole.value))
        return
    for name, value in fields.items():
        part = whole._replace(value=value, path=[*whole.path, name], outer_keys=len(whole.keys))
        if name == "params":
            # A training state may hold all of linen's variables there, and not one collection.
            holds_variables = "opt_state" in fields and _has_collections(value)
            part = part._replace(is_named_params=not holds_variables)
        elif name in _OPTIMIZER_FIELDS and "opt_state" in fields:
            part = part._replace(role=Role.OPTIMIZER_STATE)
        elif part.role is Role.TRAINABLE:
            part = part._replace(role=Role.BUFFER)
        yield from _parts(part, is_leaf)


def _has_collections(item: object) -> bool:
    """Return whether an item is linen's variables or a training state."""
    if isinstance(item, Mapping):
        return "params" in item and (isinstance(item["params"], Mapping) or "opt_state" in item)
    return hasattr(item, "params") and hasattr(item, "opt_state")


def _is_optax_state(item: object) -> bool:
    return isinstance(item, tuple) and type(item).__module__.partition(".")[0] == "optax"


def is_graph_definition(item: object) -> bool:
    return isinstance(item, loaded_types("flax.nnx:GraphDef"))


def is_plain_tree(item: object) -> bool:
    return isinstance(item, dict | list)

"""Arrays inside nested arguments and results."""

from __future__ import annotations

import copy
import dataclasses
import enum
import sys
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})
_OPAQUE_TYPES = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)
_OPAQUE_PACKAGES = (sys.stdlib_module_names | {"_pytest", "pytest", "pluggy", "pytest_flops"}) - {
    "argparse",
    "builtins",
    "collections",
    "functools",
    "types",
}


def leaves(
    value: Any, kind: Any, enter: Callable[[Any], bool] = dataclasses.is_dataclass
) -> Iterator[Any]:
    """Instances of `kind` in sequences, mappings and the objects that `enter` accepts."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if type(item) in ATOMS:
            continue
        if isinstance(item, kind):
            yield item
        elif isinstance(item, tuple):
            pending.extend(reversed(item))
        elif id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, list):
                pending.extend(reversed(item))
            elif isinstance(item, Mapping):
                pending.extend(reversed(list(item.values())))
            elif not isinstance(item, type) and enter(item):
                pending.extend(reversed(attributes(item).values()))


def is_opaque(cls: type) -> bool:
    """Whether instances are code, or belong to the process rather than to a model."""
    return issubclass(cls, _OPAQUE_TYPES) or cls.__module__.partition(".")[0] in _OPAQUE_PACKAGES


def is_data(item: Any) -> bool:
    """Whether this is an object that may hold a call's arrays, and is no model or function."""
    return not (callable(item) or is_opaque(type(item)))


def is_cache(item: Any) -> bool:
    """Whether this is a key-value cache, which is state rather than an output."""
    return any("Cache" in cls.__name__ for cls in type(item).__mro__)


def attributes(item: Any) -> dict[str, Any]:
    return {**getattr(item, "__dict__", {}), **slot_values(item)}


def slot_values(item: Any) -> dict[str, Any]:
    values = {}
    for cls in type(item).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if type(member).__name__ == "member_descriptor" and hasattr(item, name):
                    values[name] = member.__get__(item)
    return values


def rebuild_tuple(like: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    # A named tuple's own constructor may check its items, as a PackedSequence's does.
    return tuple.__new__(type(like), items) if hasattr(like, "_fields") else type(like)(items)


def mapped(
    convert: Callable[[Any], Any],
    value: Any,
    kind: Any,
    enter: Callable[[Any], bool] = dataclasses.is_dataclass,
) -> Any:
    """`value` with each instance of `kind` converted. Parts that hold none are not copied."""
    if isinstance(value, kind):
        return convert(value)
    if next(leaves(value, kind, enter), None) is None:
        return value
    if isinstance(value, tuple | list):
        items = [mapped(convert, item, kind, enter) for item in value]
        return rebuild_tuple(value, items) if isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        entries = {key: mapped(convert, item, kind, enter) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return type(value)(entries)  # type: ignore[call-arg]
        result = copy.copy(value)
        for key, item in entries.items():
            result[key] = item
        return result
    result = copy.copy(value)
    for name, item in attributes(value).items():
        object.__setattr__(result, name, mapped(convert, item, kind, enter))
    return result

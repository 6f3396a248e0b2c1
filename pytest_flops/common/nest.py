"""Arrays inside nested arguments and results."""

from __future__ import annotations

import array
import collections
import copy
import dataclasses
import enum
import functools
import io
import sys
import types
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, overload

from pytest_flops.common.loaded import loaded_types

ATOMS: frozenset[type] = frozenset({int, float, bool, complex, str, bytes, type(None)})
_COLLECTIONS = (abc.Mapping, abc.Sequence, abc.Set, abc.MappingView)
_FLAT_SEQUENCES = (str, bytes, bytearray, memoryview, range, array.array, collections.UserString)
_OPAQUE_TYPES = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)
_OPAQUE_PACKAGES = (sys.stdlib_module_names | {"_pytest", "pytest", "pluggy", "pytest_flops"}) - {
    "argparse",
    "builtins",
    "collections",
    "functools",
    "types",
}
_CACHES = (
    "flax.nnx:Cache",
    "transformers.cache_utils:Cache",
    "transformers.cache_utils:CacheLayerMixin",
    "transformers.cache_utils:LinearAttentionCacheLayerMixin",
    "transformers.generation.continuous_batching.cache:PagedAttentionCache",
    # The caches from here on share no base class with the others.
    "transformers.models.falcon_mamba.modeling_falcon_mamba:FalconMambaCache",
    "transformers.models.jamba.modeling_jamba:HybridMambaAttentionDynamicCache",
    "transformers.models.mamba.modeling_mamba:MambaCache",
    "transformers.models.mamba2.modeling_mamba2:Mamba2Cache",
    "transformers.models.mimi.modeling_mimi:MimiConv1dPaddingCache",
    "transformers.models.reformer.modeling_reformer:ReformerDynamicCache",
    "transformers.models.xlstm.modeling_xlstm:xLSTMCache",
    "diffusers.models.transformers.transformer_flux2:Flux2KVCache",
    "diffusers.models.transformers.transformer_glm_image:GlmImageKVCache",
)
_UNPRODUCED: dict[type, str] = {
    abc.Generator: "a generator",
    abc.AsyncGenerator: "an async generator",
    abc.Coroutine: "a coroutine",
    abc.Awaitable: "an awaitable",
    abc.AsyncIterator: "an async iterator",
    abc.Iterator: "a lazy iterator",
}

_Leaf = TypeVar("_Leaf")
Kind = type | tuple[type, ...]
Enter = Callable[[object], bool]


@overload
def leaves(value: object, kind: type[_Leaf], enter: Enter = ...) -> Iterator[_Leaf]: ...
@overload
def leaves(value: object, kind: tuple[type, ...], enter: Enter = ...) -> Iterator[Any]: ...
def leaves(value: object, kind: Kind, enter: Enter = dataclasses.is_dataclass) -> Iterator[object]:
    """Yield the instances of `kind` in nested collections, and in objects that `enter` accepts."""
    pending = [value]
    seen: dict[int, object] = {}  # This holds the items too, so that their ids are not used again.
    while pending:
        item = pending.pop()
        if type(item) in ATOMS:
            continue
        if type(item) is tuple:
            pending += item[::-1]
        elif isinstance(item, kind):
            yield item
        elif isinstance(item, tuple):
            pending.extend(reversed(item))
        elif id(item) not in seen:
            seen[id(item)] = item
            if type(item) is list:
                pending += item[::-1]
            elif type(item) is dict:
                pending.extend(reversed(item.values()))
            else:
                pending += _parts(item, enter)[::-1]


def _parts(item: object, enter: Enter) -> list[object]:
    cls: type = type(item)
    if _is_collection(cls) and isinstance(item, Iterable):
        return list(item.values() if isinstance(item, abc.Mapping) else item)
    return list(attributes(item).values()) if not isinstance(item, type) and enter(item) else []


@functools.lru_cache(maxsize=256)
def _is_collection(cls: type) -> bool:
    return issubclass(cls, _COLLECTIONS) and not issubclass(cls, _FLAT_SEQUENCES)


def unproduced(output: object) -> str | None:
    """Return words such as "a generator" if part of an output is computed only when asked for."""
    for item in leaves(output, tuple(_UNPRODUCED), dataclasses.is_dataclass):
        if not isinstance(item, io.IOBase):
            return next(words for cls, words in _UNPRODUCED.items() if isinstance(item, cls))
    return None


def is_opaque(cls: type) -> bool:
    """Return whether instances are code, or belong to the process rather than to a model."""
    # A class that `type()` makes from an abstract base claims to be from the module `abc`.
    home = next(base for base in cls.__mro__ if base.__module__ != "abc")
    package = str(home.__module__).partition(".")[0]
    return issubclass(cls, _OPAQUE_TYPES) or package in _OPAQUE_PACKAGES


def is_data(item: object) -> bool:
    """Return whether this object may hold a call's arrays, and is no model or function."""
    return not (callable(item) or is_opaque(type(item)))


def is_cache(item: object) -> bool:
    """Return whether this is a library's key-value cache, which is state rather than an output."""
    return isinstance(item, loaded_types(*_CACHES))


def attributes(item: object) -> dict[str, object]:
    return {**getattr(item, "__dict__", {}), **slot_values(item)}


def slot_values(item: object) -> dict[str, object]:
    cls: type = type(item)
    values = {}
    for name, member in _slots_of(cls):
        try:
            values[name] = member.__get__(item)
        except AttributeError:  # The slot is empty.
            continue
    return values


@functools.lru_cache(maxsize=256)
def _slots_of(cls: type) -> list[tuple[str, types.MemberDescriptorType]]:
    members = (
        item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [item for item in members if isinstance(item[1], types.MemberDescriptorType)]


def rebuild_tuple(like: tuple[object, ...], items: list[object]) -> tuple[object, ...]:
    # A named tuple's own constructor may check its items, as a PackedSequence's does, so it is
    # skipped.
    return tuple.__new__(type(like), items) if hasattr(like, "_fields") else type(like)(items)


def mapped(
    convert: Callable[[Any], object],
    value: object,
    kind: Kind,
    enter: Enter = dataclasses.is_dataclass,
) -> Any:
    """Return `value` with each instance of `kind` converted. Parts without one are not copied."""
    return _Mapper(convert, kind, enter).copy_of(value)


class _Mapper:
    """Copies a nested value and converts its leaves. A part that is there twice is copied once."""

    def __init__(self, convert: Callable[[object], object], kind: Kind, enter: Enter) -> None:
        self._convert = convert
        self._kind = kind
        self._enter = enter
        self._copies: dict[int, tuple[object, object]] = {}

    def copy_of(self, value: object) -> object:
        if isinstance(value, self._kind):
            return self._convert(value)
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if type(value) in ATOMS or not self._holds_leaves(value):
            return value
        if isinstance(value, tuple):
            return rebuild_tuple(value, list(map(self.copy_of, value)))
        if isinstance(value, list | collections.deque):
            items = [] if isinstance(value, list) else copy.copy(value)
            items.clear()
            self._start(value, items).extend(map(self.copy_of, value))
            return items
        if isinstance(value, dict):
            entries = self._start(value, copy.copy(value))
            for key, item in value.items():
                entries[key] = self.copy_of(item)
            return entries
        # Collections written in Python, such as UserList, keep their items in attributes too.
        if self._holds_leaves(held := attributes(value)):
            result = self._start(value, copy.copy(value))
            for name, item in held.items():
                object.__setattr__(result, name, self.copy_of(item))
            return result
        self._start(value, value)
        return self._start(value, _like(value, list(map(self.copy_of, _parts(value, self._enter)))))

    def _holds_leaves(self, value: object) -> bool:
        return next(leaves(value, self._kind, self._enter), None) is not None

    def _start(self, original: object, result: _Leaf) -> _Leaf:
        """Remember a copy before it is filled, so that a reference cycle leads back to it."""
        self._copies[id(original)] = original, result
        return result


def _like(original: object, items: list[Any]) -> object:
    """Return a built-in collection that behaves like `original`, with other items."""
    match original:
        case abc.Mapping():
            return types.MappingProxyType(dict(zip(original, items, strict=True)))
        case abc.ItemsView():
            return dict(items).items()
        case abc.KeysView():
            return dict.fromkeys(items).keys()
        case abc.ValuesView():
            return dict(enumerate(items)).values()
        case abc.MutableSet():
            return set(items)
        case abc.Set():
            return frozenset(items)
    return items

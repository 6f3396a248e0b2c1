"""Emptying function caches, whose tables would make a count depend on what ran before it."""

from __future__ import annotations

import functools
import gc
from collections.abc import Container, Iterator
from typing import NamedTuple

import torch

from pytest_flops.engines.torch.memory.allocations import Backed, Storage
from pytest_flops.engines.torch.memory.storages import Storages

_CACHED_FUNCTION = type(functools.cache(len))


class CachedTable(NamedTuple):
    """A function whose cache held a tensor that the count made or read."""

    function: object
    name: str
    # The tensor seems to be older than the count, which then has missed the work of building it.
    was_read: bool


def forget_cached_tables(storages: Storages, given: Container[Storage]) -> list[CachedTable]:
    """Clear every such cache. `given` is the memory of the model and its arguments."""
    read = {storage for storage in storages.real.inputs() if storage not in given}
    if not (read or storages.allocations.survivors):  # The search takes longer than most counts.
        return []
    cleared = []
    for function in [item for item in gc.get_objects() if type(item) is _CACHED_FUNCTION]:
        held = list(_held_by(function, storages)) if function.cache_info().currsize else []
        was_read = not read.isdisjoint(held)
        if was_read or any(storage.is_new for storage in held):
            function.cache_clear()
            name = getattr(function, "__qualname__", "a function")
            cleared.append(CachedTable(function, f"{function.__module__}.{name}", was_read))
    return cleared


def _held_by(function: object, storages: Storages) -> Iterator[Storage]:
    # The items of a bounded cache are its referents, and an unbounded one has a dict of them.
    items = gc.get_referents(function)
    for _ in range(2):
        items = [part for item in items for part in _parts(item)]
    for tensor in (item for item in items if issubclass(type(item), torch.Tensor)):
        storage = tensor.backing if isinstance(tensor, Backed) else storages.real.storage_of(tensor)
        if storage is not None:
            yield storage


def _parts(item: object) -> list[object]:
    if type(item) is dict:
        return list(item.values())
    return list(item) if isinstance(item, tuple) or type(item) is list else [item]

"""Emptying function caches, whose tables would make a count depend on what ran before it."""

from __future__ import annotations

import functools
import gc
from collections.abc import Container, Iterator

import torch

from pytest_flops.engines.torch.memory.allocations import Backed, Storage
from pytest_flops.engines.torch.memory.storages import Storages

_CACHED_FUNCTION = type(functools.cache(len))


def forget_cached_tables(storages: Storages, given: Container[Storage]) -> bool:
    """Clear each `lru_cache` that holds a tensor which the count made or read.

    `given` is the memory of the model and its arguments. Returns whether a table was there before
    the count, which has then missed the work of building it.
    """
    read = {storage for storage in storages.real.inputs() if storage not in given}
    if not (read or storages.allocations.survivors):  # the search takes longer than most counts
        return False
    was_filled = False
    for function in [item for item in gc.get_objects() if type(item) is _CACHED_FUNCTION]:
        held = list(_held_by(function, storages)) if function.cache_info().currsize else []
        is_read = not read.isdisjoint(held)
        if is_read or any(storage.is_new for storage in held):
            function.cache_clear()
        was_filled |= is_read
    return was_filled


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

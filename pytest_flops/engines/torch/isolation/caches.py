"""Emptying the function caches that a count has filled."""

from __future__ import annotations

import functools
import gc

import torch

from pytest_flops.engines.torch.meters.storages import Backed, Storages
from pytest_flops.model.peak import MemoryKind

_CACHED_FUNCTION = type(functools.cache(len))


def forget_cached_tables(storages: Storages) -> None:
    """A table that stayed in an `lru_cache` would make the next count cheaper than this one."""
    if not any(storage.kind is MemoryKind.TEMPORARIES for storage in storages.survivors()):
        return
    for function in [item for item in gc.get_objects() if type(item) is _CACHED_FUNCTION]:
        if function.cache_info().currsize and _holds_new_tensor(function, storages):
            function.cache_clear()


def _holds_new_tensor(function: object, storages: Storages) -> bool:
    # The items of a bounded cache are its referents, and an unbounded one has a dict of them.
    held = gc.get_referents(function)
    items = [part for item in held for part in (item.values() if type(item) is dict else [item])]
    items = [part for item in items for part in (item if type(item) in (tuple, list) else [item])]
    for tensor in (item for item in items if issubclass(type(item), torch.Tensor)):
        storage = tensor.backing if isinstance(tensor, Backed) else storages.known(tensor)
        if storage is not None and storage.is_new:
            return True
    return False

"""Arrays on a fake device that take no memory.

A large result is not computed. It is a real JAX array, with its shape, dtype and sharding, over
pages that the system has only promised. Those pages read as zeros, and nothing ever writes them.
"""

from __future__ import annotations

import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Sharding

from pytest_flops.engines.jax.arrays import is_inexact
from pytest_flops.engines.jax.devices import compat
from pytest_flops.engines.shared.patching import Patches

# A result of this many elements is not computed. Integers and booleans get more room, since the
# values of masks and positions can decide a count.
_LARGE_FLOATS, _LARGE_INTEGERS = 1 << 16, 1 << 24
_weightless: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def is_weightless(array: object) -> bool:
    """Return whether an array's values were never computed, so that its zeros mean nothing."""
    return id(array) in _weightless


def install(patches: Patches, is_fake: Callable[[object], bool]) -> None:
    """Skip the large computations of each client for which `is_fake` holds at that time."""

    def is_skipped(
        client: object, operands: Sequence[object], results: Sequence[ShapedArray]
    ) -> bool:
        is_costly = any(map(is_weightless, operands)) or any(map(_is_large, results))
        return is_costly and is_fake(client)

    compat.skip_executions(patches, is_skipped, _new_array)
    compat.skip_transfers(patches, is_weightless, _new_array)


def _is_large(array: ShapedArray) -> bool:
    return math.prod(array.shape) >= (_LARGE_FLOATS if is_inexact(array) else _LARGE_INTEGERS)


def _new_array(aval: ShapedArray, sharding: Sharding, like: object) -> jax.Array:
    array = compat.array_of_shards(aval, sharding, _zeros, like)
    # `jnp.zeros(..., device=...)` takes this first shard and copies it to every device.
    for handle in (array, array.addressable_data(0)):
        _weightless[id(handle)] = handle
    return array


def _zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> object:
    """A CPU device uses these pages as they are, since they are aligned.

    They are mapped for reading only, which lets them be larger than the machine's memory.
    """
    size = math.prod(shape)
    pages = mmap.mmap(-1, size * dtype.itemsize + 1, mmap.MAP_PRIVATE, mmap.PROT_READ)
    return np.frombuffer(pages, dtype, size).reshape(shape)

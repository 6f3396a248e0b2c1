"""The state of objects that keep it outside attributes: arrays, buffers and iterators."""

from __future__ import annotations

import array
import functools
import inspect
import itertools
import operator
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from pytest_flops.common import nest

if TYPE_CHECKING:
    from numpy import generic
    from numpy.typing import NDArray

_BLOCK = 4096
_MOST_BYTES_CHECKED = 1 << 30


class SavedState(NamedTuple):
    """How to tell that an object has changed, and how to put it back if that can be done."""

    has_changed: Callable[[], bool]
    restore: Callable[[], object] | None
    description: str = ""


def copied_array(values: NDArray[generic]) -> SavedState:
    before = values.copy()

    def has_changed() -> bool:
        return values.shape != before.shape or values.tobytes() != before.tobytes()

    def restore() -> None:
        if values.shape != before.shape:
            values.resize(before.shape, refcheck=False)
        values.flags.writeable = True
        values[...] = before

    return SavedState(has_changed, restore)


def checked_array(values: NDArray[generic]) -> SavedState:
    """Notice changes to an array that is too large to copy, without being able to undo them."""
    description = f"a NumPy array of shape {values.shape} that is too large to keep a copy of"
    return _fingerprinted(functools.partial(_checksum, values), description)


def _checksum(values: NDArray[generic]) -> tuple[int, int]:
    """Return a checksum of block sums, which NumPy takes quickly. A huge array is only sampled."""
    if not values.flags.forc and isinstance(values.base, sys.modules["numpy"].ndarray):
        values = values.base  # Flattening the view would copy it.
    data = values.ravel(order="K").view("uint8")
    whole = data.size - data.size % _BLOCK
    blocks = data[:whole].view("uint64").reshape(-1, _BLOCK // 8)
    sums = blocks[:: data.size // _MOST_BYTES_CHECKED + 1].sum(axis=1)
    return zlib.crc32(sums.tobytes()), zlib.crc32(data[whole:].tobytes())


def copied_buffer(buffer: bytearray | array.array[int]) -> SavedState:
    before = buffer[:]
    restore = functools.partial(buffer.__setitem__, slice(None), before)
    return SavedState(lambda: bytes(buffer) != bytes(before), restore)


def checked_iterator(iterator: Iterator[object]) -> SavedState:
    description = f"an iterator ({type(iterator).__name__}) that cannot be rewound"
    return _fingerprinted(functools.partial(_position, iterator), description)


def _position(iterator: Iterator[object]) -> object:
    """Return as much of an iterator's position as shows from outside."""
    if isinstance(iterator, types.GeneratorType):
        variables = inspect.getgeneratorlocals(iterator).values()
        shown = [item if type(item) in nest.ATOMS else id(item) for item in variables]
        return iterator.gi_frame and iterator.gi_frame.f_lasti, shown
    if isinstance(iterator, itertools.count):
        return repr(iterator)
    return operator.length_hint(iterator)


def _fingerprinted(fingerprint: Callable[[], object], description: str) -> SavedState:
    before = fingerprint()
    return SavedState(lambda: fingerprint() != before, None, description)

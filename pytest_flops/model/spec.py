"""Framework-neutral stand-ins for arrays."""

from __future__ import annotations

import functools
import math
import numbers
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from pytest_flops.common.checks import is_count
from pytest_flops.common.errors import ArgumentError

_PYTHON_DTYPES = {float: "float32", int: "int64", bool: "bool", complex: "complex64"}
_DTYPE_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "bool_": "bool",
}


@dataclass(frozen=True)
class Spec:
    """The shape and dtype of an array. Make one with `spec`."""

    shape: tuple[Any, ...]
    dtype: str = "float32"
    fill: complex = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(math.prod(self.sized({}).shape))

    @property
    def nbytes(self) -> int:
        return -(-self.size * dtype_bits(self.dtype) // 8)

    def sized(self, dims: Mapping[str, int]) -> Spec:
        """Return this spec with each named dim replaced by its size."""
        if str not in map(type, self.shape):
            return self
        for dim in self.shape:
            if isinstance(dim, str) and dim not in dims:
                raise ArgumentError(
                    f"The dim {dim!r} of {self} has no size. "
                    f"Give it one with .using(dims={{{dim!r}: 128}})."
                )
        return replace(self, shape=tuple(dims.get(dim, dim) for dim in self.shape))

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def spec(
    *dims: int | str | Sequence[int | str], dtype: object = "float32", fill: complex = 0
) -> Spec:
    """Stand for an array in either framework.

    Each dim is an int, or a name that `.using(dims=...)` gives a size. `fill` is the array's
    value wherever the model reads it: use `fill=1` for an attention mask.
    """
    if len(dims) == 1 and isinstance(dims[0], tuple | list):
        dims = tuple(dims[0])
    if not isinstance(fill, numbers.Number):
        raise ArgumentError(f"fill must be one number, such as fill=1, not {fill!r}.")
    return Spec(tuple(_dim(dim) for dim in dims), dtype_name(dtype), fill)


def _dim(dim: object) -> int | str:
    if isinstance(dim, str) and dim.isidentifier():
        return str(dim)
    if is_count(dim):
        return int(dim)
    raise ArgumentError(
        f"A dim is a size of 0 or more, or a name such as 'seq', not {dim!r}. "
        "For example: spec(2, 'seq', 768, dtype='float32')."
    )


def dtype_name(dtype: object) -> str:
    """Return one spelling for a dtype of PyTorch, NumPy, JAX or Python."""
    if isinstance(dtype, type):
        name = _PYTHON_DTYPES.get(dtype, dtype.__name__)
    else:
        name = (_text_of(dtype) if isinstance(dtype, Hashable) else str(dtype)).removeprefix(
            "torch."
        )
    return _DTYPE_ALIASES.get(name, name)


_text_of = functools.lru_cache(maxsize=256, typed=True)(str)  # NumPy is slow to spell a dtype.


@functools.cache
def dtype_bits(name: str) -> int:
    """Return the bits of one element, which for `float4_e2m1fn_x2` holds several values."""
    if name.startswith("key"):
        return 64
    width, packed = re.search(r"[0-9]+", name), re.search(r"x([0-9])$", name)
    return (int(width[0]) if width else 8) * (int(packed[1]) if packed else 1)


def value_bits(name: str) -> int:
    """Return the bits of one value, even if several are packed into an element."""
    return dtype_bits(re.sub(r"x[0-9]$", "", name))


def widest(dtypes: Iterable[str]) -> str:
    return max(dtypes, key=value_bits, default="float32")


class Shaped(Protocol):
    """An array of any framework."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> object: ...


def describe(array: Shaped) -> Spec:
    return Spec(tuple(array.shape), dtype_name(array.dtype))

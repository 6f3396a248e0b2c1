"""Framework-neutral stand-ins for arrays."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pytest_flops.core.errors import ArgumentError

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
    fill: Any = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(math.prod(self.sized({}).shape))

    def sized(self, dims: Mapping[str, int]) -> Spec:
        """This spec with each named dim replaced by its size."""
        for dim in self.shape:
            if isinstance(dim, str) and dim not in dims:
                raise ArgumentError(
                    f"The dim {dim!r} of {self} has no size. "
                    f"Give it one with .using(dims={{{dim!r}: 128}})."
                )
        return replace(self, shape=tuple(dims.get(dim, dim) for dim in self.shape))

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def spec(*dims: Any, dtype: Any = "float32", fill: Any = 0) -> Spec:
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
        return dim
    if is_count(dim):
        return int(dim)  # type: ignore[call-overload, no-any-return]
    raise ArgumentError(
        f"A dim is a size of 0 or more, or a name such as 'seq', not {dim!r}. "
        "For example: spec(2, 'seq', 768, dtype='float32')."
    )


def is_count(value: object) -> bool:
    """Whether this is a whole number of 0 or more, NumPy's included and bools not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def dtype_name(dtype: Any) -> str:
    """One spelling for PyTorch's, NumPy's, JAX's and Python's dtypes."""
    if isinstance(dtype, type):
        name = _PYTHON_DTYPES.get(dtype, dtype.__name__)
    else:
        name = str(dtype).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def describe(array: Any) -> Spec:
    """The spec of anything with a shape and a dtype."""
    return Spec(tuple(array.shape), dtype_name(array.dtype))

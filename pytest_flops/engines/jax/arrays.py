"""What counts as an array in JAX, and the kinds of its dtypes."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pytest_flops.common.errors import ArgumentError
from pytest_flops.model.spec import Spec

Array = jax.Array | np.ndarray[tuple[int, ...], np.dtype[np.generic]] | jax.ShapeDtypeStruct | Spec
ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray, jax.ShapeDtypeStruct, Spec)


def dtype_of(spec: Spec) -> DTypeLike:
    dtype: DTypeLike
    if spec.dtype.startswith("key"):
        dtype = jax.eval_shape(jax.random.key, 0).dtype
        return dtype
    try:
        dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(spec.dtype))
    except TypeError:
        raise ArgumentError(
            f"JAX has no dtype {spec.dtype!r}. Use a name such as 'float32', 'bfloat16', 'int32', "
            "'bool' or 'key'."
        ) from None
    return dtype


def is_inexact(array: object) -> bool:
    dtype = dtype_of(array) if isinstance(array, Spec) else getattr(array, "dtype", None)
    return dtype is not None and _has_fraction(dtype)  # type: ignore[arg-type]


@functools.cache
def _has_fraction(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_quantized(array: Array) -> bool:
    """Return whether an array has integers that are narrower than those of ids and indices."""
    dtype = dtype_of(array) if isinstance(array, Spec) else array.dtype
    return bool(jnp.issubdtype(dtype, jnp.integer)) and jnp.dtype(dtype).itemsize < 4


def is_key(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))

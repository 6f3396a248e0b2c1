"""Taking a model and its arguments apart into arrays, and putting copies together from tracers."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytest_flops.core import nest
from pytest_flops.core.errors import ArgumentError
from pytest_flops.core.spec import Spec, describe
from pytest_flops.engines.jax import private

ARRAYS = (jax.Array, private.Tracer, np.ndarray, jax.ShapeDtypeStruct, Spec)


def dtype_of(spec: Spec) -> Any:
    if spec.dtype.startswith("key"):
        return jax.eval_shape(jax.random.key, 0).dtype
    try:
        return jax.dtypes.canonicalize_dtype(jnp.dtype(spec.dtype))
    except TypeError:
        raise ArgumentError(
            f"JAX has no dtype {spec.dtype!r}. Use a name such as 'float32', 'bfloat16', 'int32', "
            "'bool' or 'key'."
        ) from None


def is_inexact(array: Any) -> bool:
    dtype = dtype_of(array) if isinstance(array, Spec) else getattr(array, "dtype", None)
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.inexact))


def is_nnx(item: Any, *names: str) -> bool:
    """Whether this is an instance of one of these classes of NNX, which may not be imported."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(item, tuple(getattr(nnx, name) for name in names))


def _is_graph(item: Any) -> bool:
    return is_nnx(item, "Pytree")


def _is_numeric(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.dtype.kind not in "OSUTMm"


def arrays_in(value: Any, without_caches: bool = False) -> Iterator[Any]:
    """The arrays in pytrees, NNX objects and plain dataclasses."""

    def is_leaf(item: Any) -> bool:
        return _is_graph(item) or (without_caches and nest.is_cache(item))

    for leaf in jax.tree.leaves(value, is_leaf):
        if isinstance(leaf, ARRAYS):
            yield from filter(_is_numeric, [leaf])
        elif _is_graph(leaf):
            yield from arrays_in(sys.modules["flax.nnx"].state(leaf, graph=True))
        elif not (without_caches and nest.is_cache(leaf)) and _is_record(leaf):
            yield from filter(_is_numeric, nest.leaves(leaf, ARRAYS))


def _is_record(leaf: Any) -> bool:
    """A dataclass or mapping that JAX does not know. A linen module is a dataclass too."""
    return not callable(leaf) and (
        hasattr(leaf, "__dataclass_fields__") or isinstance(leaf, Mapping)
    )


def specs_in(value: Any) -> tuple[Spec, ...]:
    return tuple(map(describe, arrays_in(value)))


def is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def holds_data(value: Any) -> bool:
    """Whether there is an array that is no random key, and no part of a module."""
    leaves = jax.tree.leaves(value, _is_graph)
    return any(isinstance(leaf, ARRAYS) and not is_key(leaf.dtype) for leaf in leaves)


class Packed:
    """Arrays are traced. All else stays static, and NNX objects keep what they share."""

    def __init__(self, value: Any, dims: Mapping[str, int]) -> None:
        self._dims = dims
        self._leaves, self._structure = jax.tree.flatten(value, _is_graph)
        graphs = list(filter(_is_graph, self._leaves))
        self._graphdef, self._state = None, None
        if graphs:
            self._graphdef, self._state = sys.modules["flax.nnx"].split(graphs, graph=True)
        self.arrays: list[Any] = []
        self._substitute(self._collect)

    def _collect(self, array: Any) -> Any:
        if isinstance(array, Spec):
            self.arrays.append(jax.ShapeDtypeStruct(array.sized(self._dims).shape, dtype_of(array)))
        elif isinstance(array, private.Tracer):  # a cost rule counts a child of a traced model
            self.arrays.append(jax.ShapeDtypeStruct(array.shape, array.dtype))
        else:
            self.arrays.append(array)
        return array

    def _substitute(self, convert: Any) -> tuple[list[Any], Any]:
        def leaf(item: Any) -> Any:
            if isinstance(item, ARRAYS):
                return convert(item) if _is_numeric(item) else item
            return nest.mapped(leaf, item, ARRAYS) if _is_record(item) else item

        return list(map(leaf, self._leaves)), jax.tree.map(leaf, self._state)

    def rebuilt(self, tracers: Sequence[Any]) -> Any:
        remaining = iter(tracers)
        leaves, state = self._substitute(lambda array: next(remaining))
        if self._graphdef is not None:
            graphs = iter(sys.modules["flax.nnx"].graphlib.merge(self._graphdef, state))
            leaves = [next(graphs) if _is_graph(leaf) else leaf for leaf in leaves]
        return jax.tree.unflatten(self._structure, leaves)


def specs_as_zeros(value: Any, dims: Mapping[str, int]) -> Any:
    """Within a trace: `value` with a traced array for each spec or abstract array."""

    def zeros(array: Any) -> Any:
        if isinstance(array, Spec):
            return jax.lax.broadcast(jnp.zeros((), dtype_of(array)), array.sized(dims).shape)
        return jax.lax.broadcast(jnp.zeros((), array.dtype), array.shape)

    return nest.mapped(zeros, value, (Spec, jax.ShapeDtypeStruct))

"""Taking a model and its arguments apart into arrays, and putting copies together from tracers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytest_flops.common import nest
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.arrays import ARRAYS, dtype_of, is_inexact, is_key  # noqa: F401
from pytest_flops.model.spec import Spec, describe

def is_nnx(item: Any, *names: str) -> bool:
    """Whether this is an instance of one of these classes of NNX, which may not be imported."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(item, tuple(getattr(nnx, name) for name in names))


def _is_graph(item: Any) -> bool:
    return is_nnx(item, "Pytree")


def _is_numeric(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.dtype.kind not in "OSUTMm"


def _is_whole(item: Any) -> bool:
    """JAX would reorder a dict, or fail to, and would untie what NNX objects share."""
    return type(item) is dict or _is_graph(item)


def arrays_in(value: Any, without_caches: bool = False) -> Iterator[Any]:
    """The arrays in pytrees, NNX objects and dataclasses, and the traced ones in other objects."""

    def is_skipped(item: Any) -> bool:
        return without_caches and nest.is_cache(item)

    for leaf in jax.tree.leaves(value, lambda item: _is_whole(item) or is_skipped(item)):
        if isinstance(leaf, ARRAYS):
            yield from filter(_is_numeric, [leaf])
        elif type(leaf) in nest.ATOMS or is_skipped(leaf):
            continue
        elif type(leaf) is dict:
            yield from arrays_in([leaf[key] for key in sorted(leaf, key=str)], without_caches)
        elif _is_graph(leaf):
            yield from arrays_in(sys.modules["flax.nnx"].state(leaf, graph=True))
        else:
            kind = ARRAYS if _is_record(leaf) else compat.Tracer
            found = nest.leaves(
                leaf, kind, lambda item: nest.is_data(item) and not is_skipped(item)
            )
            yield from filter(_is_numeric, found)


def _is_record(leaf: Any) -> bool:
    """A dataclass or mapping that JAX does not know. A linen module is a dataclass too."""
    return not callable(leaf) and (
        hasattr(leaf, "__dataclass_fields__") or isinstance(leaf, Mapping)
    )


def _leaves(value: Any) -> Iterator[Any]:
    for leaf in jax.tree.leaves(value, _is_whole):
        yield from _leaves(list(leaf.values())) if type(leaf) is dict else [leaf]


def _with_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    def leaf(item: Any) -> Any:
        if type(item) is dict:
            return {key: _with_leaves(convert, part) for key, part in item.items()}
        return convert(item)

    return jax.tree.map(leaf, value, is_leaf=_is_whole)


def specs_in(value: Any) -> tuple[Spec, ...]:
    return tuple(map(describe, arrays_in(value)))


def holds_data(value: Any) -> bool:
    """Whether there is an array that is no random key, and no part of a module."""
    return any(isinstance(leaf, ARRAYS) and not is_key(leaf.dtype) for leaf in _leaves(value))


class Packed:
    """Arrays are traced. All else stays static, and NNX objects keep what they share."""

    def __init__(self, value: Any, dims: Mapping[str, int]) -> None:
        self._dims = dims
        self._value = value
        graphs = list(filter(_is_graph, _leaves(value)))
        self._graphdef, self._state = None, None
        if graphs:
            self._graphdef, self._state = sys.modules["flax.nnx"].split(graphs, graph=True)
        self.arrays: list[Any] = []
        self._substituted(self._collect)

    def _collect(self, array: Any) -> Any:
        if isinstance(array, Spec):
            self.arrays.append(jax.ShapeDtypeStruct(array.sized(self._dims).shape, dtype_of(array)))
        elif isinstance(array, compat.Tracer):  # a cost rule counts a child of a traced model
            self.arrays.append(jax.ShapeDtypeStruct(array.shape, array.dtype))
        else:
            self.arrays.append(array)
        return array

    def rebuilt(self, tracers: Sequence[Any]) -> Any:
        remaining = iter(tracers)
        return self._substituted(lambda array: next(remaining), merges=True)

    def _substituted(self, convert: Callable[[Any], Any], merges: bool = False) -> Any:
        def leaf(item: Any) -> Any:
            if isinstance(item, ARRAYS):
                return convert(item) if _is_numeric(item) else item
            if _is_graph(item):
                return next(graphs, item)
            # In other objects, real arrays stay constants: the model may use them as static.
            kind = ARRAYS if _is_record(item) else (Spec, jax.ShapeDtypeStruct)
            return nest.mapped(leaf, item, kind, nest.is_data)

        graphs: Iterator[Any] = iter(())
        state = jax.tree.map(leaf, self._state)
        if merges and self._graphdef is not None:
            graphs = iter(sys.modules["flax.nnx"].graphlib.merge(self._graphdef, state))
        return _with_leaves(leaf, self._value)


def specs_as_zeros(value: Any, dims: Mapping[str, int]) -> Any:
    """Within a trace: `value` with a traced array for each spec or abstract array."""

    def zeros(array: Any) -> Any:
        if isinstance(array, Spec):
            return jax.lax.broadcast(jnp.zeros((), dtype_of(array)), array.sized(dims).shape)
        return jax.lax.broadcast(jnp.zeros((), array.dtype), array.shape)

    return nest.mapped(zeros, value, (Spec, jax.ShapeDtypeStruct))

"""Taking a model and its arguments apart into arrays, and putting copies together from tracers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import Var

from pytest_flops.common import nest
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.arrays import ARRAYS, Array, dtype_of, is_key
from pytest_flops.model.options import Options, setup_result
from pytest_flops.model.spec import Spec, describe

Arguments = tuple[Sequence[object], dict[str, object]]
Merge = Callable[[object], Sequence[object]]


class Graphs(NamedTuple):
    """The way to handle a library's mutable objects, which may share parts. The default
    has none.
    """

    node_types: tuple[type, ...] = ()  # Flattening these as pytrees would untie what they share.
    variable_types: tuple[type, ...] = ()  # Each of these is a box around one array.
    # This returns a pytree of one node's arrays.
    state: Callable[[object], object] = lambda node: ()
    # This returns the state of several nodes, with a function that makes copies of them from such a
    # state.
    split: Callable[[list[object]], tuple[object, Merge]] = lambda nodes: ((), lambda state: ())
    # This replaces the refs that the variables in a pytree hold by plain arrays.
    without_refs: Callable[[object], object] = lambda tree: tree


class Containers:
    """Finds and replaces arrays in pytrees, object graphs, dataclasses and other objects."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self.given: dict[Var, Array] = {}  # This has the user's array for each input of a trace.

    def is_node(self, item: object) -> bool:
        return isinstance(item, self.graphs.node_types)

    def is_variable(self, item: object) -> bool:
        return isinstance(item, self.graphs.variable_types)

    def is_mutable(self, value: object) -> bool:
        """Return whether a value is made of nodes and variables, which are meant to be updated."""
        kinds = (*self.graphs.node_types, *self.graphs.variable_types)
        leaves = jax.tree.leaves(value, lambda item: isinstance(item, kinds))
        return all(isinstance(leaf, kinds) for leaf in leaves)

    def _is_whole(self, item: object) -> bool:
        """Return whether JAX must not flatten an item.

        It would sort a dict's keys, or fail to, and it would untie what nodes share.
        """
        return type(item) is dict or isinstance(item, self.graphs.node_types)

    def arrays_in(self, value: object, without_caches: bool = False) -> Iterator[Array]:
        """Yield the arrays in a value. An object that is no pytree, record or node gives only
        tracers.
        """

        def is_skipped(item: object) -> bool:
            return without_caches and nest.is_cache(item)

        for leaf in jax.tree.leaves(value, lambda item: self._is_whole(item) or is_skipped(item)):
            if isinstance(leaf, ARRAYS):
                yield from filter(_is_numeric, [leaf])
            elif type(leaf) in nest.ATOMS or is_skipped(leaf):
                continue
            elif type(leaf) is dict:
                parts = [leaf[key] for key in sorted(leaf, key=str)]
                yield from self.arrays_in(parts, without_caches)
            elif self.is_node(leaf):
                yield from self.arrays_in(self.graphs.state(leaf))
            else:
                kind = ARRAYS if _is_record(leaf) else (Tracer,)
                found = nest.leaves(
                    leaf, kind, lambda item: nest.is_data(item) and not is_skipped(item)
                )
                yield from filter(_is_numeric, found)

    def specs_in(self, value: object) -> tuple[Spec, ...]:
        return tuple(map(describe, self.arrays_in(value)))

    def holds_data(self, value: object) -> bool:
        """Return whether a value has an array that is neither a random key nor part of a module."""
        leaves = self.leaves(value)
        return any(isinstance(leaf, ARRAYS) and not is_key(leaf.dtype) for leaf in leaves)

    def leaves(self, value: object) -> Iterator[object]:
        """Yield the leaves of a pytree. A node is one leaf, and dicts keep their order."""
        for leaf in jax.tree.leaves(value, self._is_whole):
            yield from self.leaves(list(leaf.values())) if type(leaf) is dict else [leaf]

    def with_leaves(self, convert: Callable[[object], object], value: object) -> object:
        def leaf(item: object) -> object:
            if type(item) is dict:
                return {key: self.with_leaves(convert, part) for key, part in item.items()}
            return convert(item)

        return jax.tree.map(leaf, value, is_leaf=self._is_whole)

    def with_arrays(self, convert: Callable[[Array], object], value: object) -> Any:
        """Return a copy with each array converted. Modules pass through as they are."""

        def is_leaf(item: object) -> bool:
            return callable(item) or self.is_node(item)

        def converted(leaf: object) -> object:
            return leaf if is_leaf(leaf) else nest.mapped(convert, leaf, ARRAYS)

        return jax.tree.map(converted, value, is_leaf=is_leaf)


def _is_numeric(array: object) -> bool:
    return not isinstance(array, np.ndarray) or array.dtype.kind not in "OSUTMm"


def _is_record(leaf: object) -> bool:
    """Return whether a leaf is a dataclass or mapping that JAX does not know as a pytree.

    A linen module is a dataclass too, so what can be called is left out.
    """
    return not callable(leaf) and (
        hasattr(leaf, "__dataclass_fields__") or isinstance(leaf, Mapping)
    )


class Packed:
    """A value as a list of arrays to trace. All else stays static, and nodes keep their ties."""

    def __init__(self, value: object, containers: Containers, dims: Mapping[str, int]) -> None:
        if any(isinstance(leaf, jax.Ref) for leaf in containers.leaves(value)):
            value = containers.graphs.without_refs(value)
        self._value = value
        self._containers = containers
        nodes = list(filter(containers.is_node, containers.leaves(value)))
        self._state, self._merge = (containers.graphs if nodes else Graphs()).split(nodes)
        self.given: list[Array] = []  # These are the arrays as the user gave them.
        self._substituted(self._collect, lambda state: ())
        self.arrays = [_traceable(array, dims) for array in self.given]

    def _collect(self, array: Array) -> Array:
        self.given.append(array)
        return array

    def rebuilt(self, tracers: Sequence[jax.Array]) -> Any:
        for tracer, given in zip(tracers, self.given, strict=True):
            if isinstance(tracer, Tracer):  # Keras builds a model on symbols of its own.
                self._containers.given[compat.variable_of(tracer)] = given
        remaining = iter(tracers)
        return self._substituted(lambda array: next(remaining), self._merge)

    def _substituted(self, convert: Callable[[Array], object], merge: Merge) -> object:
        def leaf(item: object) -> object:
            if isinstance(item, ARRAYS):
                return convert(item) if _is_numeric(item) else item
            if self._containers.is_node(item):
                return next(nodes, item)
            # In other objects, real arrays stay constants, since the model may use them as static
            # values.
            kind = ARRAYS if _is_record(item) else (Spec, jax.ShapeDtypeStruct)
            return nest.mapped(leaf, item, kind, nest.is_data)

        nodes: Iterator[object] = iter(())
        nodes = iter(merge(jax.tree.map(leaf, self._state)))
        return self._containers.with_leaves(leaf, self._value)


def _traceable(array: Array, dims: Mapping[str, int]) -> Array:
    if isinstance(array, Spec):
        return jax.ShapeDtypeStruct(array.sized(dims).shape, dtype_of(array))
    if isinstance(array, Tracer):  # This happens if a cost rule counts a child of a traced model.
        return jax.ShapeDtypeStruct(array.shape, array.dtype)
    return array


def after_setup(model: object, arguments: Arguments, options: Options) -> Arguments:
    """Run `setup` within a trace, and return its arguments with a traced array for each spec."""
    __tracebackhide__ = True

    def filled(array: Spec | jax.ShapeDtypeStruct) -> jax.Array:
        if isinstance(array, jax.ShapeDtypeStruct):
            return jax.lax.broadcast(jnp.zeros((), array.dtype), array.shape)
        dtype = dtype_of(array)
        value = jnp.full((), array.fill, dtype) if array.fill else jnp.zeros((), dtype)
        return jax.lax.broadcast(value, array.sized(options.dims).shape)

    if options.setup is None:
        return arguments
    returned = setup_result(options.setup(model, *arguments[0], **arguments[1]))
    args, kwargs = nest.mapped(filled, returned, (Spec, jax.ShapeDtypeStruct))
    return args, kwargs

"""How an array is spread over a mesh, as far as its type shows. A type shows only explicit axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

import jax
from jax.core import AbstractValue, ShapedArray
from jax.sharding import AbstractMesh, AxisType, Mesh, Sharding

from pytest_flops.model.spec import Spec, describe

_NOTHING = Spec((0,), "uint8")


class Layout(NamedTuple):
    """An array's whole shape, the mesh axes that split it, and the memory that it lies in."""

    spec: Spec
    nbytes: int  # These are the bytes on one device.
    dims: Mapping[Hashable, int] = {}  # This maps a mesh axis to the dimension that it splits.
    unreduced: frozenset[Hashable] = frozenset()  # The array still has to be summed over these.
    sizes: Mapping[Hashable, int] = {}  # These are the sizes of the mesh's axes, in order.
    has_auto_axes: bool = False  # XLA may split the array further than its type shows.
    is_on_host: bool = False

    def devices(self, axes: Iterable[Hashable]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def split(self, dims: Mapping[Hashable, int]) -> Layout:
        """Return the layout of the same array when it is split along `dims`."""
        return self._replace(nbytes=self.spec.nbytes // self.devices(dims), dims=dims)


@functools.lru_cache(maxsize=1024)
def layout_of(aval: AbstractValue) -> Layout:
    aval = getattr(aval, "inner_aval", aval)  # A reference has the layout of what it points to.
    if not isinstance(aval, ShapedArray) or not all(isinstance(n, int) for n in aval.shape):
        return Layout(_NOTHING, 0)  # Tokens and semaphores take no memory.
    mesh, partition = aval.sharding.mesh, aval.sharding.spec
    dims = {
        axis: dim
        for dim, axes in enumerate(getattr(partition, "partitions", partition))
        for axis in axes_in(axes)
        if mesh.shape[axis] > 1
    }
    return Layout(
        describe(aval),
        0,
        unreduced=frozenset(axis for axis in partition.unreduced if mesh.shape[axis] > 1),
        sizes=dict(mesh.shape),
        has_auto_axes=has_auto_axes(mesh),
        is_on_host=aval.memory_space is jax.memory.Space.Host,
    ).split(dims)


def axes_in(names: object) -> tuple[Hashable, ...]:
    """JAX names mesh axes by None, by one name, or by a tuple of names."""
    return () if names is None else tuple(names) if isinstance(names, tuple) else (names,)


def has_auto_axes(mesh: Mesh | AbstractMesh) -> bool:
    axes = zip(mesh.axis_sizes, mesh.axis_types or (), strict=False)
    return any(size > 1 and kind is AxisType.Auto for size, kind in axes)


def is_host_sharding(sharding: object) -> bool:
    return isinstance(sharding, Sharding) and sharding.memory_kind == "pinned_host"


def rank_distance(sizes: Mapping[Hashable, int], axes: Collection[Hashable]) -> int:
    """Return how far apart neighbours along `axes` are. A mesh's last axis counts fastest."""
    inner = itertools.takewhile(
        lambda axis: axis not in axes or sizes[axis] == 1, reversed([*sizes])
    )
    return math.prod(sizes[axis] for axis in inner) if sizes.keys() & set(axes) else 1

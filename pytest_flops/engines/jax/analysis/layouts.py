"""How an array is spread over a mesh, as far as its type shows: that is, on explicit axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from jax.core import AbstractValue, ShapedArray
from jax.sharding import AbstractMesh, AxisType, Mesh

from pytest_flops.model.spec import Spec, describe

_NOTHING = Spec((0,), "uint8")


class Layout(NamedTuple):
    """An array's whole shape, and the mesh axes that split it."""

    spec: Spec
    nbytes: int  # on one device
    dims: Mapping[Hashable, int] = {}  # by mesh axis, the dimension that it splits
    unreduced: frozenset[Hashable] = frozenset()  # axes over which it still has to be summed
    sizes: Mapping[Hashable, int] = {}  # of the mesh's axes
    has_auto_axes: bool = False  # XLA may split it further

    def devices(self, axes: Iterable[Hashable]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)


@functools.lru_cache(maxsize=1024)
def layout_of(aval: AbstractValue) -> Layout:
    aval = getattr(aval, "inner_aval", aval)  # what a reference points to
    if not isinstance(aval, ShapedArray) or not all(isinstance(n, int) for n in aval.shape):
        return Layout(_NOTHING, 0)  # a token or a semaphore
    spec = describe(aval)
    mesh, partition = aval.sharding.mesh, aval.sharding.spec
    dims = {
        axis: dim
        for dim, axes in enumerate(getattr(partition, "partitions", partition))
        for axis in (axes if isinstance(axes, tuple) else (axes,))
        if axis is not None and mesh.shape[axis] > 1
    }
    unreduced = frozenset(axis for axis in partition.unreduced if mesh.shape[axis] > 1)
    layout = Layout(spec, spec.nbytes, dims, unreduced, dict(mesh.shape), has_auto_axes(mesh))
    return layout._replace(nbytes=spec.nbytes // layout.devices(dims))


def has_auto_axes(mesh: Mesh | AbstractMesh) -> bool:
    axes = zip(mesh.axis_sizes, mesh.axis_types or (), strict=False)
    return any(size > 1 and kind is AxisType.Auto for size, kind in axes)

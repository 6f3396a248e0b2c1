"""Telling whether XLA chooses the sharding, in which case no jaxpr shows what one device does."""

from __future__ import annotations

from collections.abc import Iterable

from jax.core import ShapedArray
from jax.sharding import AbstractMesh, Mesh, NamedSharding, get_abstract_mesh

from pytest_flops.engines.jax.analysis.layouts import has_auto_axes, layout_of
from pytest_flops.engines.jax.analysis.program import Instruction, Program
from pytest_flops.model.tree import Tree

_UNKNOWN = (
    "XLA chooses the sharding on the mesh's automatic axes, so the jaxpr does not show it. "
    "Use .using(partition=True) to compile the model and read it from the result."
)


def automatic_meshes(program: Program, shardings: Iterable[object]) -> list[Mesh | AbstractMesh]:
    """Those with automatic axes. `shardings` are what the inputs and each `jit` were given."""
    instructions = list(program.walk())
    named = [*shardings, *(item for one in instructions for item in _shardings_in(one))]
    meshes = [get_abstract_mesh(), *(s.mesh for s in named if isinstance(s, NamedSharding))]
    meshes += [
        one.eqn.params["mesh"] for one in instructions if one.eqn.primitive.name == "shard_map"
    ]
    automatic = (var.aval for one in instructions for var in one.eqn.outvars)
    meshes += {
        aval.sharding.mesh
        for aval in automatic
        if layout_of(aval).has_auto_axes and isinstance(aval, ShapedArray)
    }
    return list(filter(has_auto_axes, meshes))


def say_what_is_unknown(tree: Tree, program: Program) -> None:
    """For a program on a mesh with automatic axes."""
    instructions = list(program.walk())
    manual = [one for one in instructions if one.position.shards > 1 and not _is_automatic(one)]
    others = set(instructions).difference(manual)
    if not manual or any((one.work and one.work.matmul) or _shardings_in(one) for one in others):
        tree.unknown |= dict.fromkeys(("per_device", "collective_bytes", "collectives"), _UNKNOWN)
        tree.remark(
            "XLA chooses the sharding, so arrays that the model computes are counted whole in "
            "activation_bytes, peak_bytes and moved_bytes. One device may hold less."
        )
    elif any(one.work and one.work.other for one in others):
        tree.remark(
            "Elementwise work outside shard_map and pmap is counted whole on each device, and "
            "without collectives. XLA may spread it: .using(partition=True) shows how."
        )


def _is_automatic(instruction: Instruction) -> bool:
    return any(layout_of(var.aval).has_auto_axes for var in instruction.eqn.outvars)


def _shardings_in(instruction: Instruction) -> list[NamedSharding]:
    """Those on automatic axes that a constraint or a transfer asks for."""
    name, params = instruction.eqn.primitive.name, instruction.eqn.params
    if name not in ("sharding_constraint", "device_put"):
        return []
    asked = params["devices"] if name == "device_put" else [params["sharding"]]
    return [one for one in asked if isinstance(one, NamedSharding) and has_auto_axes(one.mesh)]

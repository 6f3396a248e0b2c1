"""Telling whether XLA chooses the sharding, in which case no jaxpr shows what one device does."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from jax.core import ShapedArray
from jax.sharding import AbstractMesh, Mesh, NamedSharding, get_abstract_mesh

from pytest_flops.engines.jax.analysis.layouts import has_auto_axes
from pytest_flops.engines.jax.analysis.program import Instruction, Program, Value
from pytest_flops.model.tree import Tree

_CAUSE = "XLA chooses the sharding on the mesh's automatic axes, so the jaxpr does not show it."
_ADVICE = (
    "Name the device, as in .using(device='tpu-v5p'), or use .using(partition=True). The count "
    "then has XLA partition the model, and needs no devices for that."
)
_BYTES = ("activation_bytes", "peak_bytes", "moved_bytes")


def automatic_meshes(program: Program, shardings: Iterable[object]) -> list[Mesh | AbstractMesh]:
    """Return the meshes with automatic axes. `shardings` are those of the inputs and each `jit`."""
    instructions = list(program.walk())
    named = [*shardings, *(item for one in instructions for item in _shardings_in(one))]
    meshes = [get_abstract_mesh(), *(s.mesh for s in named if isinstance(s, NamedSharding))]
    meshes += [
        one.eqn.params["mesh"] for one in instructions if one.eqn.primitive.name == "shard_map"
    ]
    automatic = list(filter(_is_automatic, instructions))
    if not _are_look_ups(automatic):
        avals = (value.aval for one in automatic for value in one.results)
        meshes += {aval.sharding.mesh for aval in avals if isinstance(aval, ShapedArray)}
    return list(filter(has_auto_axes, meshes))


def _are_look_ups(automatic: Sequence[Instruction]) -> bool:
    """JAX indexes with `out_sharding` by making an explicit mesh automatic for a few equations."""
    is_entered = any(map(_is_cast, automatic))
    return is_entered and all(
        one.has_control_flow or (one.work is not None and not one.work.matmul) for one in automatic
    )


def settle_look_ups(program: Program) -> None:
    """Give the arrays of such look-ups the layouts that the explicit arrays around them have."""
    for one in program.instructions:
        for body in one.programs:
            for value in body.inputs:
                _lay_out_like(value, value.origin or value, is_stacked=True)
            settle_look_ups(body)
            for result, output in zip(one.results, body.outputs, strict=False):
                _lay_out_like(result, output, is_stacked=True)
        if not (one.programs or one.is_identity):
            for result, source in itertools.product(one.results, one.operands):
                shape = source.layout.spec.shape
                if source.layout.dims and result.layout.spec.shape[: len(shape)] == shape:
                    _lay_out_like(result, source)
        if _is_cast(one):
            _demand(one.operands[0], one.results[0])
            one.is_identity = one.operands[0].layout.dims == one.results[0].layout.dims


def _demand(value: Value, asked: Value) -> None:
    """Lay a look-up's result out as it was asked for, along with what has its shape before it."""
    maker, is_alike = value.producer, value.layout.spec.shape == asked.layout.spec.shape
    if maker and is_alike and value.layout.has_auto_axes and not _is_cast(maker):
        _lay_out_like(value, asked)
        for operand in maker.operands:
            _demand(operand, asked)


def _lay_out_like(value: Value, source: Value, is_stacked: bool = False) -> None:
    """Match the leading dimensions, or the trailing ones if a loop has stacked one of the two."""
    if value.layout.has_auto_axes and not value.aval.sharding.mesh.explicit_axes:  # type: ignore[attr-defined]
        shift = is_stacked * (value.layout.spec.ndim - source.layout.spec.ndim)
        dims = {axis: dim + shift for axis, dim in source.layout.dims.items() if dim + shift >= 0}
        value.layout = value.layout.split(dims)


def _is_cast(instruction: Instruction) -> bool:
    """Return whether an instruction takes an array from explicit to automatic axes, or back."""
    arrays = *instruction.operands, *instruction.results
    is_reshard = instruction.eqn.primitive.name == "reshard"
    return is_reshard and len({value.layout.has_auto_axes for value in arrays}) == 2


def say_what_is_unknown(tree: Tree, program: Program) -> None:
    """Mark the figures that cannot be known on automatic axes unless XLA partitions the program."""
    instructions = list(program.walk())
    manual = [one for one in instructions if one.position.shards > 1 and not _is_automatic(one)]
    others = set(instructions).difference(manual)
    undivided = f"{_CAUSE} The figure counts arrays whole, and is not one device's. {_ADVICE}"
    if not manual or any((one.work and one.work.matmul) or _shardings_in(one) for one in others):
        unknown = "per_device", "collective_bytes", "collectives"
        tree.unknown |= dict.fromkeys(unknown, f"{_CAUSE} {_ADVICE}")
        tree.undivided |= dict.fromkeys(_BYTES, undivided)
        tree.remark(
            "XLA chooses the sharding, so arrays that the model computes are counted whole in "
            f"activation_bytes, peak_bytes and moved_bytes. One device may hold less. {_ADVICE}"
        )
    elif working := [one for one in others if one.work and one.work.other]:
        # Such work is undivided for certain if it makes an array as large as one that is split.
        split = {
            whole.layout.spec.shape
            for one in others
            if one.bodies and one.bodies.shards > 1
            for whole, shard in zip(one.results, one.programs[0].outputs, strict=False)
            if shard.layout.spec.size < whole.layout.spec.size
        }
        if any(value.layout.spec.shape in split for one in working for value in one.results):
            tree.undivided |= dict.fromkeys(_BYTES, undivided)
        tree.remark(
            "Elementwise work outside shard_map and pmap is counted whole on each device, and "
            f"without collectives. XLA may spread it. {_ADVICE}"
        )


def _is_automatic(instruction: Instruction) -> bool:
    return any(value.layout.has_auto_axes for value in instruction.results)


def _shardings_in(instruction: Instruction) -> list[NamedSharding]:
    """Return the shardings on automatic axes that a constraint or a transfer asks for."""
    name, params = instruction.eqn.primitive.name, instruction.eqn.params
    if name not in ("sharding_constraint", "device_put"):
        return []
    asked = params["devices"] if name == "device_put" else [params["sharding"]]
    return [one for one in asked if isinstance(one, NamedSharding) and has_auto_axes(one.mesh)]

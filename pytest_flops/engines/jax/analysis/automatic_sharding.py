"""Telling whether XLA chooses the sharding, in which case no jaxpr shows what one device does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jax.core import ShapedArray
from jax.sharding import AbstractMesh, Mesh, NamedSharding, get_abstract_mesh

from pytest_flops.engines.jax.analysis.layouts import Layout, has_auto_axes, layout_of
from pytest_flops.engines.jax.analysis.program import Instruction, Program, Value
from pytest_flops.model.tree import Tree

ADVICE = (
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
    if any(map(has_auto_axes, meshes)) or not _are_look_ups(automatic):
        avals = (var.aval for one in automatic for var in one.eqn.outvars)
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
    instructions = [
        one for one in program.walk() if one.has_control_flow or _is_automatic(one) or _is_cast(one)
    ]
    for one in instructions:
        for value in (value for body in one.programs for value in body.inputs):
            if value.origin is not None:
                _lay_out_like(
                    value,
                    value.origin.layout,
                    shift=value.layout.spec.ndim - value.origin.layout.spec.ndim,
                )
        for result in () if one.is_identity or one.has_control_flow else one.results:
            shape = result.layout.spec.shape
            for source in (value.layout for value in one.operands if value.layout.dims):
                if source.spec.shape == shape[: source.spec.ndim]:
                    _lay_out_like(result, source)
    for one in filter(_is_cast, instructions):
        if not _is_automatic(one):
            _demand(one.operands[0], one.results[0].layout)
    for one in filter(_is_cast, instructions):
        one.is_identity = one.operands[0].layout.dims == one.results[0].layout.dims


def _demand(value: Value, layout: Layout) -> None:
    """Lay a look-up's result out as it was asked for, along with what has its shape before it."""
    maker = value.producer
    is_inside = value.layout.has_auto_axes and maker is not None and not _is_cast(maker)
    if is_inside and maker and value.layout.spec.shape == layout.spec.shape:
        _lay_out_like(value, layout)
        for operand in maker.operands:
            _demand(operand, layout)


def _lay_out_like(value: Value, source: Layout, shift: int = 0) -> None:
    """`shift` is how many more leading dimensions the value has than the source."""
    if value.layout.has_auto_axes:
        dims = {axis: dim + shift for axis, dim in source.dims.items() if dim + shift >= 0}
        value.layout = value.layout.split(dims)


def _is_cast(instruction: Instruction) -> bool:
    """Return whether an instruction takes an array from explicit to automatic axes, or back."""
    eqn = instruction.eqn
    if eqn.primitive.name != "reshard":
        return False
    return (
        layout_of(eqn.invars[0].aval).has_auto_axes != layout_of(eqn.outvars[0].aval).has_auto_axes
    )


def say_what_is_unknown(tree: Tree, program: Program, advice: str = ADVICE) -> None:
    """Mark the figures that cannot be known on automatic axes unless XLA partitions the program."""
    instructions = list(program.walk())
    manual = [one for one in instructions if one.position.shards > 1 and not _is_automatic(one)]
    others = set(instructions).difference(manual)
    cause = "XLA chooses the sharding on the mesh's automatic axes, so the jaxpr does not show it."
    undivided = dict.fromkeys(
        _BYTES, f"{cause} The figure counts arrays whole, and is not one device's. {advice}"
    )
    if not manual or any((one.work and one.work.matmul) or _shardings_in(one) for one in others):
        unknown = ("per_device", "collective_bytes", "collectives")
        tree.unknown |= dict.fromkeys(unknown, f"{cause} {advice}")
        if tree.device is not None:  # Time and room on one device follow from those figures.
            tree.unknown |= dict.fromkeys(
                ("seconds", "slowdowns", "reserved_bytes", *_BYTES), f"{cause} {advice}"
            )
            tree.remark(f"{cause} {advice}")
            return
        tree.undivided |= undivided
        tree.remark(
            "XLA chooses the sharding, so arrays that the model computes are counted whole in "
            f"activation_bytes, peak_bytes and moved_bytes. One device may hold less. {advice}"
        )
    elif any(one.work and one.work.other for one in others):
        if any(map(_spoils_shards, others)):
            tree.undivided |= undivided
        tree.remark(
            "Elementwise work outside shard_map and pmap is counted whole on each device, and "
            f"without collectives. XLA may spread it. {advice}"
        )


def _spoils_shards(instruction: Instruction) -> bool:
    """Return whether work outside a map makes a whole array from one that the map left split."""
    if not (instruction.work and instruction.work.other):
        return False
    made = max((value.layout.spec.size for value in instruction.results), default=0)
    for value in instruction.operands:
        maker = value.producer
        if maker and maker.has_control_flow and maker.bodies and maker.bodies.is_parallel:
            shard = maker.programs[0].outputs[maker.results.index(value)]
            if shard.layout.spec.size < value.layout.spec.size <= made:
                return True
    return False


def _is_automatic(instruction: Instruction) -> bool:
    return any(layout_of(var.aval).has_auto_axes for var in instruction.eqn.outvars)


def _shardings_in(instruction: Instruction) -> list[NamedSharding]:
    """Return the shardings on automatic axes that a constraint or a transfer asks for."""
    name, params = instruction.eqn.primitive.name, instruction.eqn.params
    if name not in ("sharding_constraint", "device_put"):
        return []
    asked = params["devices"] if name == "device_put" else [params["sharding"]]
    return [one for one in asked if isinstance(one, NamedSharding) and has_auto_axes(one.mesh)]

"""Compiling a jaxpr for a mesh of host devices, to see how XLA partitions it. Nothing is run."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from pytest_flops.common.errors import FlopsError
from pytest_flops.engines.jax import compat

# Later passes widen bfloat16 and fuse operations, and do so for a CPU only.
_PASS = "spmd-partitioning"
_OPTIONS: dict[str, str | bool | int] = {
    "xla_dump_hlo_pass_re": _PASS,
    "xla_dump_hlo_as_text": True,
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}


def host_mesh(meshes: Sequence[Mesh | AbstractMesh]) -> Mesh:
    """The model's mesh, or one like it if it is abstract."""
    for mesh in meshes:
        if isinstance(mesh, Mesh):
            return mesh
    mesh, devices = meshes[0], jax.devices("cpu")
    if len(devices) < mesh.size:
        raise FlopsError(
            f"partition=True compiles for the mesh's {mesh.size} devices, and JAX has "
            f"{len(devices)}. Call jax.config.update('jax_num_cpu_devices', {mesh.size}) at the "
            "top of conftest.py, before JAX computes anything."
        )
    grid = np.array(devices[: mesh.size]).reshape(mesh.axis_sizes)
    return Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)


def partitioned_text(
    jaxpr: Jaxpr,
    consts: Sequence[object],
    mesh: Mesh,
    inputs: Sequence[Sharding | None],
    last_outputs: Sequence[Sharding | None],
) -> str:
    """Where `inputs` and `last_outputs` have no sharding, each device holds the whole array."""
    __tracebackhide__ = True

    def placed(sharding: Sharding | None, aval: jax.core.AbstractValue) -> Sharding:
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
            return NamedSharding(mesh, compat.explicit_spec(aval) or PartitionSpec())
        return sharding if isinstance(sharding.mesh, Mesh) else NamedSharding(mesh, sharding.spec)

    def program(*arrays: jax.Array) -> list[jax.Array]:
        return compat.evaluate(jaxpr, consts, arrays)

    free = len(jaxpr.outvars) - len(last_outputs)
    pairs = zip(last_outputs, jaxpr.outvars[free:], strict=True)
    outputs = [*[None] * free, *(placed(sharding, var.aval) for sharding, var in pairs)]
    arguments = [
        compat.abstract_array(var.aval, placed(sharding, var.aval))
        for sharding, var in zip(inputs, jaxpr.invars, strict=True)
    ]
    with tempfile.TemporaryDirectory() as folder, compat.without_compilation_cache():
        try:
            lowered = jax.jit(program, out_shardings=outputs, keep_unused=True).lower(*arguments)
            lowered.compile({**_OPTIONS, "xla_dump_to": folder})  # type: ignore[dict-item]
        except (ValueError, NotImplementedError, jax.errors.JaxRuntimeError) as error:
            raise FlopsError(
                f"partition=True could not compile the model for {mesh.size} host devices: "
                f"{error}\nIf a kernel has no CPU version, declare its cost with register_cost. "
                "Otherwise leave partition=True out, or use explicit sharding or shard_map."
            ) from error
        dumps = sorted(Path(folder).glob(f"*after_{_PASS}*.txt"))
        if not dumps:
            raise FlopsError(
                "partition=True found nothing to read: XLA did not partition the model. Give its "
                "inputs a sharding, as in jax.ShapeDtypeStruct(shape, dtype, sharding=...)."
            )
        return dumps[-1].read_text(encoding="utf-8")

"""Compiling a jaxpr for a mesh, only to see how XLA partitions it. Nothing is run."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.core import AbstractValue
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from pytest_flops.common.errors import FlopsError
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.analysis.compat import compile_for, without_devices
from pytest_flops.engines.jax.tracing import portable
from pytest_flops.engines.jax.tracing.holdings import sharding_of

# The dump is taken right after this pass. Later ones widen bfloat16 and fuse for a CPU.
_PASS = "spmd-partitioning"
# These replace whatever the user's XLA_FLAGS say about dumps and passes.
_OPTIONS: dict[str, str | bool | int] = {
    "xla_dump_hlo_pass_re": _PASS,
    "xla_dump_hlo_module_re": ".*",
    "xla_dump_hlo_pipeline_re": ".*",
    "xla_dump_max_hlo_modules": -1,
    "xla_dump_hlo_as_text": True,
    "xla_dump_hlo_as_long_text": True,
    "xla_dump_hlo_as_html": False,
    "xla_dump_hlo_as_url": False,
    "xla_dump_disable_metadata": False,
    "xla_disable_all_hlo_passes": False,
}


def partitioned_text(
    jaxpr: Jaxpr,
    consts: Sequence[object],
    mesh: Mesh | AbstractMesh,
    inputs: Sequence[Sharding | None],
    last_outputs: Sequence[Sharding | None],
) -> str:
    """Return the text of one device's program.

    Where `inputs` and `last_outputs` have no sharding, each device holds the whole array.
    """
    __tracebackhide__ = True

    def placed(sharding: Sharding | None, aval: AbstractValue) -> Sharding:
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
            return NamedSharding(mesh.abstract_mesh, compat.explicit_spec(aval) or PartitionSpec())
        return sharding.update(mesh=sharding.mesh.abstract_mesh)

    def abstract(sharding: Sharding | None, aval: AbstractValue) -> jax.ShapeDtypeStruct:
        return compat.abstract_array(aval, placed(sharding, aval))

    def program(held: dict[int, jax.Array], *arrays: jax.Array) -> list[jax.Array]:
        given = [held.get(index, const) for index, const in enumerate(consts)]
        return [portable.end_of_compilation(), *compat.evaluate(body, given, arrays)]

    body = portable.without_kernels(jaxpr)
    free = len(jaxpr.outvars) - len(last_outputs)
    pairs = zip(last_outputs, jaxpr.outvars[free:], strict=True)
    outputs = [*[None] * (1 + free), *(placed(sharding, var.aval) for sharding, var in pairs)]
    # Arrays that the model closes over become arguments, or the program's text would hold them.
    held = {
        index: abstract(sharding_of(const), jax.typeof(const))
        for index, const in enumerate(consts)
        if isinstance(const, jax.Array)
    }
    arguments = map(abstract, inputs, (var.aval for var in jaxpr.invars))
    failure: Exception | None = None
    with tempfile.TemporaryDirectory() as folder, without_devices():
        try:
            traced = jax.jit(program, out_shardings=outputs, keep_unused=True).trace(
                held, *arguments
            )
            lowered = traced.lower(lowering_platforms=("cpu",))
            compile_for(lowered, mesh.size, {**_OPTIONS, "xla_dump_to": folder})
        except (ValueError, NotImplementedError, jax.errors.JaxRuntimeError) as error:
            failure = error  # Compiling always fails in the end, so only the dump tells success.
        if dumps := sorted(Path(folder).glob(f"*after_{_PASS}*.txt")):
            return dumps[-1].read_text(encoding="utf-8")
    raise FlopsError(
        f"XLA could not partition the model for {mesh.size} devices: {failure}\nIf that names a "
        "kernel or a primitive, declare its cost with register_cost. Explicit sharding and "
        "shard_map need no partitioning."
    ) from failure

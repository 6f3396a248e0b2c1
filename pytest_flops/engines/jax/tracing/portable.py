"""Replacing what a CPU cannot compile by stand-ins that XLA partitions in the same way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir

from pytest_flops.engines.jax import compat, rules
from pytest_flops.engines.jax.analysis import partitioned
from pytest_flops.engines.jax.analysis.compat import has_cpu_lowering
from pytest_flops.engines.jax.arrays import is_inexact, is_key

_UNKNOWN_FUNCTION = "pytest_flops_stand_in"
_KERNELS = ("pallas_call", "core_map", "mpmd_map")
# JAX partitions these cuDNN calls along their batch and their heads.
_BATCHED = ("dot_product_attention", "scaled_matmul")

_stand_in = Primitive("stand_in")
_stand_in.multiple_results = True
_stand_in.def_abstract_eval(lambda *operands, run, results: results)
mlir.register_lowering(
    _stand_in, mlir.lower_fun(lambda *operands, run, results: run(results, operands))
)


def end_of_compilation() -> jax.Array:
    """Add a call that XLA rejects soon after it has partitioned the program.

    XLA cannot be told to stop there, and the passes that follow would take ten times as long. One
    of the first expands calls of `Eigh`, and fails on this one, which lacks its settings.
    """
    operand = jnp.zeros((1, 1))
    return jax.ffi.ffi_call("Eigh", jax.ShapeDtypeStruct(operand.shape, operand.dtype))(operand)


def without_kernels(jaxpr: Jaxpr, is_batched: bool = False) -> Jaxpr:
    """`is_batched` says that the jaxpr's kernels have a partitioning of their own."""
    eqns = [_portable(eqn, is_batched) for eqn in compat.opened(jaxpr).eqns]
    return compat.with_equations(jaxpr, eqns)


def _portable(eqn: JaxprEqn, is_batched: bool) -> JaxprEqn:
    name = eqn.primitive.name
    run: Callable[..., Sequence[jax.Array]]
    if name == "custom_partitioning":  # Its rule would ask for the kernel and for real devices.
        run = functools.partial(_inlined, without_kernels(eqn.params["call"], is_batched=True))
    elif name.startswith(_BATCHED):
        run = _batched
    elif name in (*_KERNELS, "ffi_call") or rules.is_callback(eqn) or _lacks_lowering(eqn):
        run = _batched if is_batched else _opaque
    else:
        return partitioned.with_bodies(
            eqn, functools.partial(without_kernels, is_batched=is_batched)
        )
    arrays = [atom for atom in eqn.invars if isinstance(atom.aval, ShapedArray)]
    params = {"run": run, "results": tuple(var.aval for var in eqn.outvars)}
    replaced: JaxprEqn = eqn.replace(
        primitive=_stand_in, invars=arrays, params=params, effects=set()
    )
    return replaced


def _lacks_lowering(eqn: JaxprEqn) -> bool:
    """References and high-level primitives need none, since JAX rewrites them before it lowers."""
    is_on_arrays = all(isinstance(atom.aval, ShapedArray) for atom in (*eqn.invars, *eqn.outvars))
    return is_on_arrays and not has_cpu_lowering(eqn) and rules.bodies_of(eqn) is None


def _inlined(body: Any, results: object, operands: Sequence[jax.Array]) -> list[jax.Array]:
    return compat.evaluate(compat.opened(body), compat.consts_of(body), operands)


def _opaque(results: Sequence[ShapedArray], operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """XLA cannot split a foreign call, so it gathers the operands, as it would for the kernel."""
    shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    data = (operand for operand in operands if not is_key(operand.dtype))
    return jax.ffi.ffi_call(_UNKNOWN_FUNCTION, shapes)(*data) if shapes else []


def _batched(results: Sequence[ShapedArray], operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Make each result from an operand that has its dimensions, so that both are split alike."""
    floats = [operand.astype(jnp.float32) for operand in operands if is_inexact(operand)]
    with partitioned.ignored():  # The sum only keeps XLA from dropping the other operands.
        total = sum(array.sum() for array in floats)
    made = []
    for result in results:
        array: Any = jnp.zeros(result.shape)
        for source in sorted(floats, key=lambda source: source.shape != result.shape):
            if (kept := _positions(result.shape, source.shape)) is not None:
                others = [dim for dim in range(source.ndim) if dim not in kept]
                with partitioned.ignored():
                    array = source.transpose(*kept, *others).sum(range(len(kept), source.ndim))
                floats = [*(other for other in floats if other is not source), source]
                break
        made.append((array + total).astype(result.dtype))
    return made


def _positions(sides: Sequence[int], shape: Sequence[int]) -> list[int] | None:
    """Return where in `shape` each of the `sides` is, or None if one of them is missing."""
    left: list[int | None] = list(shape)
    found = []
    for side in sides:
        if side not in left:
            return None
        found.append(left.index(side))
        left[found[-1]] = None
    return found

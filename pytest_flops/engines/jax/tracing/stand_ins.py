"""The equations that stand in for a call with a declared cost.

The call becomes a cumulative sum of one number, the carrier, which depends on all its operands and
on which all its outputs depend. Transforms treat it as they would the call: `vmap` widens it,
`remat` repeats it, dead code drops it, and its gradient is the same sum reversed. What the call
saves is multiplied by the carrier, which makes it a residual in JAX's own eyes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeGuard

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer

from pytest_flops.common.errors import FlopsError
from pytest_flops.costs.cost import saved_bytes
from pytest_flops.costs.registry import Rule
from pytest_flops.engines.jax.analysis.scopes import ALIAS, CARRIER, SAVED
from pytest_flops.engines.jax.arrays import Array, dtype_of, is_inexact, is_key
from pytest_flops.engines.jax.rules.labels import labelled
from pytest_flops.model.spec import Spec, describe, dtype_bits

_FLOAT_OF_WIDTH = {4: "float4_e2m1fn", 16: "float16", 32: "float32", 64: "float64"}
_BYTE = "float8_e5m2"


class StandIn:
    """The traced results of one declared call."""

    def __init__(
        self,
        rule: Rule,
        operands: Sequence[Array],
        outputs: Sequence[Array],
        arguments: Sequence[tuple[Spec, Array]],
        saves: Sequence[Spec | int] | None,
    ) -> None:
        """`arguments` are the specs that the rule was given, each with its array."""
        self._rule = rule
        total = lax.full((), 0, jnp.float32)
        for operand in filter(_is_traced_data, operands):
            total = lax.add(total, _summed(operand))
        with labelled(CARRIER, 1):
            self._carrier = lax.reshape(lax.cumsum(lax.reshape(total, (1,))), ())
        self._saved_outputs: dict[int, jax.Array] = {}
        saved = operands if saves is None else self._arrays_of(saves, arguments, outputs)
        self._total = self._carrier
        for array in filter(_is_traced_data, saved):
            self._total = lax.add(self._total, _summed(self._times_carrier(array)))

    def _arrays_of(
        self,
        saves: Sequence[Spec | int],
        arguments: Sequence[tuple[Spec, Array]],
        outputs: Sequence[Array],
    ) -> list[Array]:
        known = {id(spec): array for spec, array in arguments}
        constant = lax.stop_gradient(self._carrier)
        arrays = []
        for item in saves:
            if id(item) in known:
                arrays.append(known[id(item)])
            elif isinstance(item, Spec) and any(item is output for output in outputs):
                array = self._saved_outputs.setdefault(id(item), self._filled(item, constant))
                arrays.append(array)
            else:
                arrays.append(self._filled(Spec((saved_bytes(item),), _BYTE), constant))
        return arrays

    def _times_carrier(self, array: jax.Array) -> jax.Array:
        factor = lax.stop_gradient(array)
        if not is_inexact(factor):
            dtype = _FLOAT_OF_WIDTH.get(dtype_bits(describe(factor).dtype), _BYTE)
            with labelled(ALIAS, 1):
                factor = lax.convert_element_type(factor, dtype)
        spread = self._filled(factor, self._carrier)
        with labelled(SAVED, 1):
            return lax.mul(factor, spread)

    def result_for(self, output: Array) -> Array:
        if not isinstance(output, Spec | Tracer):
            return output
        result = self._filled(output, self._total)
        # Each result is an array of its own, even if one spec stands for several.
        saved = self._saved_outputs.pop(id(output), None)
        if saved is None or not is_inexact(saved):
            return result if saved is None else saved
        with labelled(ALIAS, 1):
            return lax.add(saved, result)

    def _filled(self, like: Spec | jax.Array, number: jax.Array) -> jax.Array:
        try:
            dtype = dtype_of(like) if isinstance(like, Spec) else like.dtype
        except FlopsError as error:
            raise FlopsError(
                f"{self._rule} returned outputs that cannot be used. {error}"
            ) from None
        if is_key(dtype):
            return jax.random.split(jax.random.key(0), like.shape)
        number = number if is_inexact(like) else lax.stop_gradient(number)
        sharding = None if isinstance(like, Spec) else jax.typeof(like).sharding
        sharding = sharding if sharding and any(sharding.spec) else None
        return lax.broadcast(
            lax.convert_element_type(number, dtype), like.shape, out_sharding=sharding
        )


def _is_traced_data(array: Array) -> TypeGuard[jax.Array]:
    return isinstance(array, Tracer) and not is_key(array.dtype)


def _summed(array: jax.Array) -> jax.Array:
    real = lax.real(array) if jnp.issubdtype(array.dtype, jnp.complexfloating) else array
    return lax.reduce_sum(lax.convert_element_type(real, jnp.float32), range(real.ndim))

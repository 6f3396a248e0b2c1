"""The precision in which an accelerator multiplies, which JAX's `precision` can lower or raise."""

from __future__ import annotations

from typing import NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn

from pytest_flops.devices import Device
from pytest_flops.engines.jax.rules.kernels import main_product
from pytest_flops.engines.jax.rules.registry import product_dtype

_FACTORS_OF_PRESETS = {"BF16": "bfloat16", "F16": "float16", "TF32": "tf32"}


class Precision(NamedTuple):
    """How a device runs the products of one equation."""

    dtype: str
    passes: int = 1  # The matrix unit reaches a higher precision by multiplying several times.
    reason: str = ""  # This names the setting that made the product slower than the default.


def precision_of(eqn: JaxprEqn, device: Device | None) -> Precision:
    """Return the precision on a device. Without one, it is the widest dtype among the factors."""
    eqn = main_product(eqn)
    dtype = product_dtype(eqn)
    if device is None or "precision" not in eqn.params:
        return Precision(dtype)
    asked = eqn.params["precision"]
    if isinstance(asked, lax.DotAlgorithmPreset):
        # A name such as BF16_BF16_F32_X3 has the factors' type first, and may end with the passes.
        factors, _, passes = asked.name.partition("_X")
        if chosen := _FACTORS_OF_PRESETS.get(factors.partition("_")[0]):
            return Precision(chosen, int(passes or 1), f"precision={asked.name!r}")
        asked = lax.Precision.HIGHEST if factors.startswith("F32") else None
    if dtype != "float32":
        return Precision(dtype)
    levels = asked if type(asked) is tuple else (asked,)
    if lax.Precision.HIGHEST in levels:
        return Precision(dtype, 6 if device.platform == "tpu" else 1, 'precision="highest"')
    if device.platform != "tpu":
        return Precision("tf32")
    is_high = lax.Precision.HIGH in levels
    return Precision("bfloat16", 3, 'precision="high"') if is_high else Precision("bfloat16")

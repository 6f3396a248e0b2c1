"""One adapter for each way to write a JAX model. Only the libraries in use are imported."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Sequence
from typing import Any, cast

from pytest_flops.common.errors import ArgumentError
from pytest_flops.engines.jax.adapters import compat
from pytest_flops.engines.jax.adapters.function import FunctionAdapter
from pytest_flops.engines.jax.adapters.instances import Family, InstanceAdapter
from pytest_flops.engines.jax.tracing.arguments import Graphs
from pytest_flops.engines.jax.tracing.protocol import Adapter
from pytest_flops.engines.recognition import keras_backend
from pytest_flops.model.options import Options


def _imported(library: str, adapter: str) -> Any:
    return importlib.import_module(f"{__name__}.{adapter}") if library in sys.modules else None


def _innermost(function: Any) -> Any:
    return inspect.unwrap(function, stop=lambda item: hasattr(type(item), "__dataclass_fields__"))


def graphs_in_use() -> Graphs:
    nnx = _imported("flax.nnx", "nnx")
    return nnx.GRAPHS if nnx else Graphs()


def adapter_for(model: Any, args: Sequence[object], options: Options) -> Adapter:
    if compat.is_equinox_jit(model):
        model = model.__wrapped__
    linen, nnx = _imported("flax.linen", "linen"), _imported("flax.nnx", "nnx")
    haiku = _imported("haiku", "haiku")
    keras = _imported("keras", "keras") if keras_backend() == "jax" else None
    bridge = _imported("flax.nnx", "bridge")
    flax = [linen.follow_modules] if linen else []
    flax += [bridge.follow_nnx_in_linen] if bridge else []
    if linen and linen.is_module(model):
        return cast("Adapter", linen.LinenAdapter(model, flax))
    if options.mutable is not None:
        raise ArgumentError(
            "mutable= is for a linen module, and this model is none. Leave it out. To count "
            "`apply` as a function, give that its own: count(model.apply, variables, x, "
            "mutable=['batch_stats'])."
        )
    if keras and keras.is_model(model):
        return cast("Adapter", keras.KerasAdapter(model))
    if haiku and haiku.is_model(model):
        return cast("Adapter", haiku.HaikuAdapter(model))
    families: list[Family] = [one.FAMILY for one in (nnx, _imported("equinox", "equinox")) if one]
    for family in families:
        if isinstance(model, family.module_type):
            return InstanceAdapter(model, family, flax)
        if isinstance(inner := _innermost(model), family.module_type):
            return InstanceAdapter(inner, family, flax, wrapper=model)
    if keras and args and keras.is_model(args[0]):
        return cast("Adapter", keras.KerasAdapter(args[0], function=model))
    others = [library.follow_modules for library in (haiku, keras) if library]
    return FunctionAdapter(model, families, [*flax, *others])

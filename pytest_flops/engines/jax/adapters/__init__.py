"""One adapter for each way to write a JAX model. Only the libraries in use are imported."""

from __future__ import annotations

import importlib
import inspect
import sys
from typing import Any

from pytest_flops.engines.jax.adapters import compat
from pytest_flops.engines.jax.adapters.function import FunctionAdapter
from pytest_flops.engines.jax.adapters.instances import Family, InstanceAdapter
from pytest_flops.engines.jax.tracing.arguments import Graphs
from pytest_flops.engines.jax.tracing.protocol import Adapter


def _imported(library: str, adapter: str) -> Any:
    return importlib.import_module(f"{__name__}.{adapter}") if library in sys.modules else None


def _innermost(function: Any) -> Any:
    return inspect.unwrap(function, stop=lambda item: hasattr(type(item), "__dataclass_fields__"))


def graphs_in_use() -> Graphs:
    nnx = _imported("flax.nnx", "nnx")
    return nnx.GRAPHS if nnx else Graphs()


def adapter_for(model: Any) -> Adapter:
    if compat.is_equinox_jit(model):
        model = model.__wrapped__
    linen = _imported("flax.linen", "linen")
    loaded = _imported("flax.nnx", "nnx"), _imported("equinox", "equinox")
    families: list[Family] = [module.FAMILY for module in loaded if module]
    if linen and linen.is_module(model):
        return linen.LinenAdapter(model)  # type: ignore[no-any-return]
    for family in families:
        if isinstance(model, family.module_type):
            return InstanceAdapter(model, family)
        if isinstance(inner := _innermost(model), family.module_type):
            return InstanceAdapter(inner, family, wrapper=model)
    return FunctionAdapter(model, families, linen and linen.follow_modules)

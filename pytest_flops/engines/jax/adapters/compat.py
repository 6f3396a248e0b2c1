"""Every use of the private APIs of model libraries."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.jax import compat
from pytest_flops.engines.shared.patching import Patches


def is_rehearsing() -> bool:
    """linen's `scan` first traces its body to find what is constant, and keeps only that."""
    # Older versions of Flax evaluate it partially.
    return not {"partial evaluation", "flax scan"}.isdisjoint(compat.enclosing_traces())


def tell_jitted_siblings_apart(patches: Patches) -> None:
    """`nn.jit` would reuse one module's trace, with its path, for an equal sibling.

    It would also reuse a rehearsal's trace for the real thing.
    """

    def with_path(original: Callable[[object], object], module: Any) -> object:
        return original(module), module.scope and module.path, is_rehearsing()

    patches.wrap(importlib.import_module("flax.linen.transforms"), "_module_fingerprint", with_path)


def skip_parameter_checks(patches: Patches) -> None:
    """linen traces each initialiser again to check a shape, which takes most of a layer's time."""

    def param(
        original: Callable[..., object], scope: Any, name: str, *args: object, **kwargs: object
    ) -> object:
        if not scope.has_variable("params", name):
            return original(scope, name, *args, **kwargs)
        scope.reserve(name, "params")
        value = scope.get_variable("params", name)
        return unbox(value) if kwargs.get("unbox", True) else value

    unbox = importlib.import_module("flax.core.meta").unbox
    patches.wrap(importlib.import_module("flax.core.scope").Scope, "param", param)


def attach_to_equinox(module: object, label: str) -> None:
    """Flattening keeps no attributes but fields, and the five that `functools.wraps` sets."""
    cls = type(module)
    named = {
        "__module__": cls.__module__,
        "__name__": cls.__name__,
        "__qualname__": cls.__qualname__,
    }
    vars(module).update({**named, "__annotations__": None, **vars(module), "__doc__": label})


def attached_to_equinox(module: object) -> object:
    return vars(module).get("__doc__")


def is_equinox_jit(model: object) -> bool:
    return isinstance(model, loaded_types("equinox._jit:_JitWrapper"))

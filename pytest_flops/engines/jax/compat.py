"""Every use of JAX's, Flax's and Equinox's private API. test_compat.py pins each one."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.interpreters import partial_eval

from pytest_flops.engines.shared.patching import Patches

_core: Any = importlib.import_module("jax._src.core")
Tracer: Any = _core.Tracer

# Jaxprs


def opened(jaxpr: Any) -> Any:
    """The Jaxpr of a ClosedJaxpr, which newer versions no longer tell apart."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def without_dead_code(jaxpr: Any, used_outputs: Sequence[bool]) -> Any:
    """Every input is kept."""
    return partial_eval.dce_jaxpr(jaxpr, list(used_outputs), instantiate=True)[0]


def with_body(jaxpr: Any, invars: Sequence[Any], eqns: Sequence[Any]) -> Any:
    unnamed = jaxpr.debug_info.with_unknown_names()
    return jaxpr.replace(invars=list(invars), eqns=list(eqns), debug_info=unnamed)


def evaluate(jaxpr: Any, consts: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """Each equation keeps its name stack."""
    return list(_core.eval_jaxpr(jaxpr, consts, *arguments))


def function_name(jaxpr: Any) -> str:
    return str(opened(jaxpr).debug_info.func_name)


def source_file(jaxpr: Any) -> str:
    return str(opened(jaxpr).debug_info.func_filename or "").replace("\\", "/")


def expanded(eqn: Any) -> Any:
    """The jaxpr that a high-level primitive stands for."""

    def lowered(*operands: Any) -> Any:
        return eqn.primitive.to_lojax(*operands, **eqn.params)

    return jax.make_jaxpr(lowered)(*(operand.aval for operand in eqn.invars))


def manual_shards(eqn: Any) -> list[int]:
    """The sizes of the mesh axes that a `shard_map` maps over."""
    key = "newly_manual_axes" if "newly_manual_axes" in eqn.params else "manual_axes"  # JAX 0.10.0
    return [eqn.params["mesh"].shape[axis] for axis in eqn.params[key]]


@functools.cache  # it searches all of JAX, and is asked for each equation without a rule
def is_jax_own(primitive: Any) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    return any(item is primitive for module in modules for item in vars(module).values())


# Name stacks


def stack_of(eqn: Any) -> tuple[Any, ...]:
    """Each entry has a `name`. Every entering of a scope makes a new one, which transforms keep."""
    return eqn.source_info.name_stack.stack  # type: ignore[no-any-return]


def current_stack() -> tuple[Any, ...]:
    return source_info_util.current_name_stack().stack


def is_scope(entry: Any) -> bool:
    """As opposed to a transform, such as `jvp` or `transpose`."""
    return type(entry).__name__ == "Scope"


# Flax and Equinox


def is_rehearsing() -> bool:
    """linen's `scan` first traces its body to find what is constant, and keeps only that."""
    trace = _core.trace_ctx.trace
    while trace is not None:
        kind = type(trace).__name__
        if kind == "JaxprTrace":  # older versions of Flax evaluate it partially
            return True
        if kind == "DynamicJaxprTrace" and trace.frame.debug_info.traced_for == "flax scan":
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


def tell_jitted_siblings_apart(patches: Patches) -> None:
    """`nn.jit` would reuse one module's trace, with its path, for an equal sibling.

    It would also reuse a rehearsal's trace for the real thing.
    """

    def with_path(original: Any, module: Any) -> Any:
        return original(module), module.scope and module.path, is_rehearsing()

    patches.wrap(importlib.import_module("flax.linen.transforms"), "_module_fingerprint", with_path)


def skip_parameter_checks(patches: Patches) -> None:
    """linen traces each initialiser again to check a shape, which takes most of a layer's time."""

    def param(original: Any, scope: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if not scope.has_variable("params", name):
            return original(scope, name, *args, **kwargs)
        scope.reserve(name, "params")
        value = scope.get_variable("params", name)
        return unbox(value) if kwargs.get("unbox", True) else value

    unbox = importlib.import_module("flax.core.meta").unbox
    patches.wrap(importlib.import_module("flax.core.scope").Scope, "param", param)


def attach_to_equinox(module: Any, label: str) -> None:
    """Flattening keeps no attributes but fields, and the five that `functools.wraps` sets."""
    cls = type(module)
    named = {
        "__module__": cls.__module__,
        "__name__": cls.__name__,
        "__qualname__": cls.__qualname__,
    }
    vars(module).update({**named, "__annotations__": None, **vars(module), "__doc__": label})


def attached_to_equinox(module: Any) -> Any:
    return vars(module).get("__doc__")


def is_equinox_jit(model: Any) -> bool:
    return type(model).__name__ == "_JitWrapper"

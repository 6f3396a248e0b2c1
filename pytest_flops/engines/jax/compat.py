"""Every use of the private API of JAX's core, and what differs between its versions."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import jax
from jax.core import AbstractValue, ShapedArray, Tracer
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval
from jax.sharding import PartitionSpec, Sharding

from pytest_flops.engines.shared.patching import Patches

_ad: Any = importlib.import_module("jax._src.interpreters.ad")
_config: Any = importlib.import_module("jax._src.config")
_core: Any = importlib.import_module("jax._src.core")
_pe: Any = importlib.import_module("jax._src.interpreters.partial_eval")
_pjit: Any = importlib.import_module("jax._src.pjit")
_names: Any = importlib.import_module("jax._src.source_info_util")

# Jaxprs


def opened(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    """Return the Jaxpr of a ClosedJaxpr. Newer versions of JAX have one class for both."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def consts_of(jaxpr: object) -> Sequence[object]:
    return getattr(jaxpr, "consts", ())


def jaxprs_of(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    """Yield the jaxprs among an equation's parameters."""
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Jaxpr | ClosedJaxpr):
                yield opened(item)


def with_equations(jaxpr: Jaxpr | ClosedJaxpr, eqns: Sequence[JaxprEqn], **rest: object) -> Jaxpr:
    """Return a copy of a jaxpr with other equations. A closed jaxpr stays closed."""
    inner = opened(jaxpr)
    changed: Jaxpr = inner.replace(eqns=list(eqns), **rest)
    closed: Any = jaxpr  # Newer versions have one class for both.
    return changed if inner is jaxpr else closed.replace(jaxpr=changed)


def without_dead_code(jaxpr: Jaxpr, used_outputs: Sequence[bool]) -> Jaxpr:
    """Remove the equations that the used outputs do not need. Every input is kept."""
    return partial_eval.dce_jaxpr(jaxpr, list(used_outputs), instantiate=True)[0]


def with_body(jaxpr: Jaxpr, invars: Sequence[Var], eqns: Sequence[JaxprEqn]) -> Jaxpr:
    unnamed = jaxpr.debug_info.with_unknown_names()
    changed: Jaxpr = jaxpr.replace(invars=list(invars), eqns=list(eqns), debug_info=unnamed)
    return changed


def with_outputs(jaxpr: Jaxpr, outvars: Sequence[Var | Literal]) -> Jaxpr:
    changed: Jaxpr = jaxpr.replace(outvars=list(outvars))
    return changed


def new_jaxpr(
    like: Jaxpr, invars: Sequence[Var], outvars: Sequence[Var], eqns: Sequence[JaxprEqn]
) -> Jaxpr:
    """Return a jaxpr that has neither constants nor effects."""
    return Jaxpr((), invars, outvars, eqns, debug_info=like.debug_info.with_unknown_names())


def evaluate(
    jaxpr: Jaxpr, consts: Sequence[object], arguments: Sequence[object]
) -> list[jax.Array]:
    """Bind a jaxpr's equations to these arguments. Each equation keeps its name stack."""
    return list(_core.eval_jaxpr(jaxpr, consts, *arguments))


def has_side_effects(jaxpr: Jaxpr) -> bool:
    return any(not isinstance(effect, _core.NamedAxisEffect) for effect in jaxpr.effects)


def is_unused(eqn: JaxprEqn) -> bool:
    return all(isinstance(var, _core.DropVar) for var in eqn.outvars)


def function_name(jaxpr: Jaxpr | ClosedJaxpr) -> str:
    return str(opened(jaxpr).debug_info.func_name)


def source_file(jaxpr: Jaxpr | ClosedJaxpr) -> str:
    return str(opened(jaxpr).debug_info.func_filename or "").replace("\\", "/")


def expanded(eqn: JaxprEqn) -> ClosedJaxpr:
    """Return the jaxpr that a high-level primitive stands for."""

    def lowered(*operands: jax.Array) -> object:
        return eqn.primitive.to_lojax(*operands, **eqn.params)

    return jax.make_jaxpr(lowered)(*(operand.aval for operand in eqn.invars))


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many after those are carried."""
    if "ft_in" in eqn.params:  # JAX 0.11 and later have this parameter.
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carry)
    return eqn.params["num_consts"], eqn.params["num_carry"]


def mapped_axes(eqn: JaxprEqn) -> dict[object, int]:
    """Return the sizes of the named axes that a `shard_map` or a `pmap` maps over."""
    if eqn.primitive.name == "xla_pmap":  # Newer versions spell `pmap` with `shard_map`.
        return {eqn.params["axis_name"]: eqn.params["axis_size"]}
    axes = eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes", ()))
    return {axis: eqn.params["mesh"].shape[axis] for axis in axes}


def manual_shards(eqn: JaxprEqn) -> list[int]:
    return list(mapped_axes(eqn).values())


def has_manual_axes(aval: AbstractValue) -> bool:
    """Return whether a type is that of one device's shard, inside a `shard_map`."""
    return isinstance(aval, ShapedArray) and bool(aval.sharding.mesh.manual_axes)


# Compiling


@functools.cache
def cpu_client(count: int) -> Any:
    """Return a CPU client with `count` devices. JAX's own client is fixed once it has started."""
    return importlib.import_module("jaxlib.xla_client").make_cpu_client(num_devices=count)


def explicit_spec(aval: AbstractValue) -> PartitionSpec | None:
    return aval.sharding.spec if isinstance(aval, ShapedArray) else None


def abstract_array(aval: Any, sharding: Sharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


# Name stacks


class StackEntry(Protocol):
    """A named scope or a transform in an equation's name stack.

    JAX makes a new entry each time that a scope is entered, and transforms keep that object.
    """

    @property
    def name(self) -> str: ...


def stack_of(eqn: JaxprEqn) -> tuple[StackEntry, ...]:
    return eqn.source_info.name_stack.stack


def with_stack(eqn: JaxprEqn, stack: Sequence[StackEntry]) -> JaxprEqn:
    source = eqn.source_info.replace(name_stack=_names.NameStack(tuple(stack)))
    moved: JaxprEqn = eqn.replace(source_info=source)
    return moved


def current_stack() -> tuple[StackEntry, ...]:
    return source_info_util.current_name_stack().stack


def scope_entry(name: str) -> StackEntry:
    entry: StackEntry = _names.Scope(name)
    return entry


def is_scope(entry: StackEntry) -> bool:
    """Return whether an entry is a named scope, and not a transform such as `jvp`."""
    return isinstance(entry, _names.Scope)


# Tracing


def bind_placeholder() -> None:
    """Add an equation without operands to the trace. It binds faster than any function of `lax`."""
    jax.lax.iota_p.bind(dtype=_INT32, shape=(1,), dimension=0, sharding=None)


_INT32 = jax.numpy.dtype("int32")


def copy_of(array: jax.Array) -> jax.Array:
    """Copy an array. Unlike `jnp.copy`, this keeps a weak type and accepts random keys."""
    copied: jax.Array = jax.lax.copy_p.bind(array)
    return copied


def variable_of(tracer: Any) -> Var:
    """Return the jaxpr's variable for an argument of the function that is being traced."""
    variable: Var = tracer.val
    return variable


def history_of(tracer: Any) -> tuple[Jaxpr, list[object]] | None:
    """Return the jaxpr that has been traced so far with this tracer as its output, and its
    constants.

    A tracer of `grad` or `vmap` has no such jaxpr, and gives None.
    """
    if not isinstance(tracer, _pe.DynamicJaxprTracer):
        return None
    frame = tracer._trace.frame
    consts, names = dict(frame.constvar_to_val), frame.debug_info.with_unknown_names()
    jaxpr = Jaxpr(list(consts), frame.invars, [tracer.val], frame.get_eqns(), debug_info=names)
    return jaxpr, [getattr(const, "canonical", const) for const in consts.values()]


def current_trace() -> Any:
    return _core.trace_ctx.trace


def enclosing_traces() -> Iterator[str]:
    """Yield the purpose of each trace around the running code, starting with the innermost."""
    trace = current_trace()
    while trace is not None:
        if isinstance(trace, _pe.JaxprTrace):
            yield "partial evaluation"
        elif isinstance(trace, _pe.DynamicJaxprTrace):
            yield trace.frame.debug_info.traced_for
        trace = getattr(trace, "parent_trace", None)


def on_linearize(patches: Patches, listener: Callable[[Sequence[jax.Array]], None]) -> None:
    """Tell `listener` the traced arrays that each `grad` or `vjp` differentiates for."""

    def linearize(
        original: Callable[..., object], function: object, *primals: Any, **options: Any
    ) -> object:
        __tracebackhide__ = True
        # Newer versions pass one flat tree, and may say which of its leaves get a gradient.
        is_flat_tree = len(primals) == 1 and hasattr(primals[0], "unflatten")
        arrays = list(primals[0] if is_flat_tree else primals)
        wanted = zip(arrays, options.get("in_nzs") or [True] * len(arrays), strict=True)
        traced = (array for array, is_wanted in wanted if is_wanted and isinstance(array, Tracer))
        listener([array for array in traced if isinstance(jax.typeof(array), ShapedArray)])
        return original(function, *primals, **options)

    patches.wrap(_ad, "linearize", linearize)


def use_own_trace_caches(patches: Patches) -> None:
    """Keep a count's traces out of JAX's caches.

    JAX would hold them for as long as their functions live, although nothing reads them again.
    """
    # These caches drop an entry with its function, so they get a stand-in that dies with the count.
    stand_in = functools.cache(functools.partial)
    patches.callback(stand_in.cache_clear)

    def cached(original: Callable[..., object], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return original(stand_in(function), *args, **kwargs)

    for module, name in ((_pe, "trace_to_jaxpr"), (_pjit, "_infer_params_cached")):
        if hasattr(getattr(module, name, None), "cache_keys"):
            patches.wrap(module, name, cached)
    if hasattr(older := getattr(_pjit, "_create_pjit_jaxpr", None), "evict_function"):
        functions: set[object] = set()

        def trace(original: Callable[..., object], function: Any, *args: object) -> object:
            __tracebackhide__ = True
            functions.add(function.f)
            return original(function, *args)

        patches.callback(lambda: list(map(older.evict_function, functions)))  # type: ignore[union-attr]
        patches.wrap(_pjit, "_create_pjit_jaxpr", trace)


def named_axes(sizes: Mapping[str, int]) -> AbstractContextManager[object]:
    """Bind axis names for all that is traced in the block."""
    bound: AbstractContextManager[object] = _core.extend_axis_env_nd(sizes.items())
    return bound


def is_unbound_axis(error: NameError) -> bool:
    """Return whether JAX raised this error for an axis name that nothing binds.

    Only the text can tell, since the error has no class of its own and JAX removes its frames from
    the traceback.
    """
    return error.name is None and "unbound axis name" in str(error).lower()


def precision_as_now() -> Callable[[], AbstractContextManager[object]]:
    """Return a way to bring back the present settings of 64-bit types and matmul precision."""
    wide, products = _config.enable_x64.value, _config.default_matmul_precision.value

    @contextlib.contextmanager
    def as_now() -> Iterator[None]:
        with _config.enable_x64(wide), jax.default_matmul_precision(products):
            yield

    return as_now

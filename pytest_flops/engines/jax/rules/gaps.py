"""What to report of an equation whose cost cannot be worked out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jax.extend.core import JaxprEqn

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.arrays import is_inexact
from pytest_flops.engines.jax.rules.compat import is_library_primitive
from pytest_flops.engines.jax.rules.registry import array_of
from pytest_flops.model.tree import Uncounted

_CALLBACKS = "pure_callback", "io_callback", "buffer_callback"
_DEBUG_CALLBACKS = "debug_callback", "debug_print"
# These primitives of JAX run code or a library whose work a jaxpr does not show.
OPAQUE = frozenset(
    """
    call_exported call_tf tpu_custom_call mosaic_gpu_p inline_mgpu inline_mgpu_p conv rnn_fwd
    rnn_bwd spsolve custom_lin custom_jvp_call_jaxpr call_hi_primitive call_hi_primitive_linearized
    pack_dtype unpack_dtype ffi_call noinline vprim
    """.split()  # noqa: SIM905
)


def is_callback(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _CALLBACKS or eqn.primitive.name in _DEBUG_CALLBACKS


def is_opaque(primitive: str) -> bool:
    return primitive in OPAQUE or primitive in _CALLBACKS or primitive.startswith("thunky.")


def kernel_name(primitive: str, params: Mapping[str, Any]) -> str | None:
    """Return the name by which a user declares the cost of a Pallas kernel or a foreign
    function.
    """
    if primitive in ("pallas_call", "core_map", "mpmd_map"):
        body = params["jaxpr"] if "jaxpr" in params else params["jaxprs"][0]
        return str(params.get("name") or compat.function_name(body))
    return str(params["target_name"]) if primitive == "ffi_call" else None


def unknown_length(eqn: JaxprEqn, path: str) -> Uncounted:
    """Describe the gap that an equation leaves if its bodies run an unknown number of times."""
    name = eqn.primitive.name
    if kernel := kernel_name(name, eqn.params):
        return Uncounted(kernel, path, "its grid has a computed size", target=repr(kernel))
    if name != "while":
        return Uncounted(name, path, "its length is computed, so one step is counted")
    reason = "its length is unknown, so one trip is counted. Give it with .using(while_trips=...)"
    return Uncounted("while_loop", path, reason)


def gap_of(eqn: JaxprEqn, path: str) -> Uncounted | None:
    """Describe the gap that an equation leaves if it has neither a rule nor bodies.

    There is none if the equation cannot hide any FLOPs.
    """
    name = eqn.primitive.name
    if not is_library_primitive(eqn.primitive):
        return Uncounted(name, path, "a custom primitive hides its work", target=repr(name))
    if is_callback(eqn):
        # A debug callback returns nothing, so it can do none of the model's work.
        return Uncounted(name, path, "a callback runs outside JAX", name in _CALLBACKS, repr(name))
    if kernel := kernel_name(name, eqn.params):
        return Uncounted(name, path, f"it calls the foreign code {kernel!r}", target=repr(kernel))
    if is_opaque(name) or any(compat.jaxprs_of(eqn)):
        return Uncounted(name, path, "it runs code that cannot be followed", target=repr(name))
    arrays = [array_of(atom) for atom in (*eqn.invars, *eqn.outvars)]
    reason = "pytest-flops has no rule for this JAX primitive"
    if sum(bool(getattr(array, "shape", ())) for array in arrays[: len(eqn.invars)]) > 1:
        return Uncounted(name, path, f"{reason}, which may be a product", target=repr(name))
    if any(map(is_inexact, arrays)):
        return Uncounted(name, path, reason, hidden=False, target=repr(name))
    return None

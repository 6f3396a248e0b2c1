"""Primitives that run one jaxpr once, such as `jit`."""

from __future__ import annotations

from jax.extend.core import Jaxpr, JaxprEqn

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.rules.compat import file_in_jax
from pytest_flops.engines.jax.rules.registry import rule
from pytest_flops.model.operation import FREE, Work

# The list is explicit, since some other primitives hold jaxprs that never run.
CALLS = frozenset(
    """
    jit remat2 remat_opt composite run_state run_scoped xla_metadata_call compute_on cudnn_fusion
    call closed_call eval_jaxpr jaxpr_call custom_jvp_call custom_vjp_call custom_vmap_call
    custom_partitioning linear_call custom_dce_call custom_transpose_call custom_fusion fusible
    fused_call scheduling_group program_order pipeline_body
    """.split()  # noqa: SIM905
)
# A call keeps its body in one of these parameters, depending on the primitive and the version.
_BODY_PARAMETERS = "jaxpr", "call_jaxpr", "call", "callee", "fwd_jaxpr", "fun_jaxpr"
_MATRIX_WORK = "dot_general", "cholesky", "qr", "svd", "eigh"


def body_of(eqn: JaxprEqn) -> Jaxpr | None:
    """Return the jaxpr that a call runs, or None if the primitive is no call."""
    keys = _BODY_PARAMETERS if eqn.primitive.name in CALLS else ()
    return next((compat.opened(eqn.params[key]) for key in keys if key in eqn.params), None)


@rule("jit custom_jvp_call custom_vjp_call")
def _sampler(eqn: JaxprEqn) -> Work | None:
    """Random numbers are free, as in PyTorch, although JAX shapes them with arithmetic.

    A sampler that multiplies or factorises matrices is counted like any other function.
    """
    body = body_of(eqn)
    if body is None or not file_in_jax(body).startswith("_src/random"):
        return None
    return None if _has_matrix_work(body) else FREE


def _has_matrix_work(jaxpr: Jaxpr) -> bool:
    return any(
        eqn.primitive.name in _MATRIX_WORK or any(map(_has_matrix_work, compat.jaxprs_of(eqn)))
        for eqn in jaxpr.eqns
    )

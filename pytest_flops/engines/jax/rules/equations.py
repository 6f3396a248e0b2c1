"""A jaxpr's equations, with what a kernel's rule must know about the equations around it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from pytest_flops.engines.jax.compat import jaxprs_of
from pytest_flops.engines.jax.rules import compat, labels
from pytest_flops.engines.jax.rules.kernels import GRADIENTS, KnownAttention, attention_in
from pytest_flops.engines.jax.rules.registry import inexact_positions, operand, result
from pytest_flops.engines.jax.rules.values import Evaluation, Frame


def equations(jaxpr: Jaxpr) -> Sequence[JaxprEqn]:
    """Return the equations, with constant grids filled in and backward attention labelled."""
    eqns = [
        _with_constant_grid(eqn, jaxpr) if eqn.primitive.name == "pallas_call" else eqn
        for eqn in jaxpr.eqns
    ]
    added = _backward_labels(eqns, jaxpr.outvars)
    return [labels.relabelled(eqn, added[id(eqn)]) if id(eqn) in added else eqn for eqn in eqns]


def _with_constant_grid(call: JaxprEqn, jaxpr: Jaxpr) -> JaxprEqn:
    """A grid's length may be computed from constants alone, as by `jnp.int32(4)`."""
    if not (lengths := call.invars[: call.params["grid_mapping"].num_dynamic_grid_bounds]):
        return call
    values = zip(lengths, map(Frame(jaxpr, [], Evaluation()).value, lengths), strict=True)
    known = [atom if value is None else Literal(value, atom.aval) for atom, value in values]
    changed: JaxprEqn = call.replace(invars=[*known, *call.invars[len(known) :]])
    return changed


def _backward_labels(
    eqns: Sequence[JaxprEqn], outputs: Sequence[Var | Literal]
) -> dict[int, dict[str, int]]:
    """Label each backward attention kernel with the gradients in use, by its equation's id.

    Where two kernels share a backward pass, the first pays for both, since they need the same
    gradient of the scores.
    """
    kernels = [(eqn, kernel) for eqn in eqns if (kernel := _backward_kernel(eqn))]
    if not kernels:
        return {}
    used = {id(atom) for eqn in eqns for atom in eqn.invars} | set(map(id, outputs))
    producers = {id(var): eqn for eqn in eqns for var in eqn.outvars}
    added: dict[int, dict[str, int]] = {}
    unpaired: tuple[JaxprEqn, KnownAttention, set[int]] | None = None
    for eqn, kernel in kernels:
        is_loop, results = eqn.primitive.name == "scan", len(eqn.outvars)
        bits = sum(
            1 << GRADIENTS.index(name)
            for name, at in kernel.gradients.items()
            if is_loop or (-results <= at < results and id(eqn.outvars[at]) in used)
        )
        origins = list(_origins(eqn, producers))
        shared = set(map(id, origins))
        if unpaired and unpaired[1] != kernel and unpaired[2] & shared:
            added[id(unpaired[0])][labels.GRADIENTS] |= bits
            unpaired, bits = None, 0
        else:
            unpaired = eqn, kernel, shared
        added[id(eqn)] = {labels.GRADIENTS: bits}
        for origin in origins:
            if (maker := producers.get(id(origin))) and _is_row_sum(maker):
                added[id(maker)] = {labels.CONTRACTED: 0}
    return added


def _backward_kernel(eqn: JaxprEqn) -> KnownAttention | None:
    if labels.label_of(eqn, labels.GRADIENTS) is not None:
        return None  # The loop around it has been labelled.
    if eqn.primitive.name == "scan":  # `vmap` loops over a kernel if each sample has its own mask.
        (body,) = jaxprs_of(eqn)
        inner = body.eqns if compat.file_in_jax(body).startswith("_src/pallas/") else ()
        return next(filter(None, map(_backward_kernel, inner)), None)
    kernel = attention_in(eqn)
    return kernel if kernel and kernel.gradients else None


def _origins(kernel: JaxprEqn, producers: Mapping[int, JaxprEqn]) -> Iterator[Var | Literal]:
    """Yield a kernel's floating-point operands as they were before `vmap` or it reshaped them."""
    for position in inexact_positions(kernel):
        atom = kernel.invars[position]
        while (maker := producers.get(id(atom))) and len(maker.invars) == 1:
            atom = maker.invars[0]
        yield atom


def _is_row_sum(eqn: JaxprEqn) -> bool:
    """Softmax's gradient needs a sum for each query, which some kernels get from an `einsum`.

    That sum is no matrix product of attention.
    """
    if eqn.primitive.name != "dot_general":
        return False
    _, (batch, _) = eqn.params["dimension_numbers"]
    return len(batch) == len(result(eqn).shape) == len(operand(eqn).shape) - 1

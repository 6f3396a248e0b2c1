"""Differentiating a traced jaxpr, to get one that holds both passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.core import Tracer
from jax.extend.core import Jaxpr

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.analysis import scopes
from pytest_flops.engines.jax.tracing.forward import TracedCall
from pytest_flops.engines.shared.activity import Activity
from pytest_flops.engines.shared.patching import Patches


class Differentiated(NamedTuple):
    """A jaxpr of both passes, which takes the same inputs as the traced call."""

    # The jaxpr returns the residuals, the outputs, their gradients, and the inputs' gradients.
    jaxpr: Jaxpr
    consts: list[object]
    gradients: int  # This many of the jaxpr's last outputs are the inputs' gradients.
    # The call also returns these, but the gradient does not need them.
    other_results: list[jax.core.AbstractValue]
    residuals: int  # This many of its first outputs are what JAX keeps for the backward pass.


def differentiate(traced: TracedCall, forward: Jaxpr) -> Differentiated:
    """Add the backward pass to `forward`, the part of the call that computes the differentiated
    outputs.
    """
    __tracebackhide__ = True
    read = {id(var) for eqn in forward.eqns for var in eqn.invars}
    targets = set(map(id, forward.outvars))
    outputs = zip(traced.jaxpr.outvars, traced.is_result, strict=True)
    others = [var for var, is_result in outputs if is_result and id(var) not in targets]
    # What a loss was computed from stays alive, since the caller holds it.
    whole = compat.with_outputs(forward, [*forward.outvars, *(v for v in others if id(v) in read)])
    wanted = [item.needs_gradient for item in traced.inputs]

    residuals: list[jax.Array] = []

    def both_passes(*inputs: jax.Array) -> object:
        def of_sources(*sources: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            given = iter(sources)
            merged = [next(given) if needs else x for x, needs in zip(inputs, wanted, strict=True)]
            results = compat.evaluate(whole, traced.consts, merged)
            return results[: len(forward.outvars)], results[len(forward.outvars) :]

        sources = (array for array, needs in zip(inputs, wanted, strict=True) if needs)
        outputs, pullback, held = jax.vjp(of_sources, *sources, has_aux=True)
        residuals.extend(leaf for leaf in jax.tree.leaves(pullback) if isinstance(leaf, Tracer))
        with jax.named_scope(scopes.BACKWARD):
            with jax.named_scope(scopes.SEED):
                seeds = list(map(compat.copy_of, outputs))
            return residuals, outputs, held, seeds, pullback(seeds)

    closed = jax.make_jaxpr(both_passes)(*(var.aval for var in forward.invars))
    both = compat.opened(closed)
    live = compat.without_dead_code(both, [True] * len(both.outvars))
    inputs = set(map(id, forward.invars))
    unused = {id(var): var.aval for var in others if id(var) not in read and id(var) not in inputs}
    return Differentiated(
        live, list(closed.consts), sum(wanted), list(unused.values()), len(residuals)
    )


class OwnGradients:
    """Marks the arrays that the model's own code takes a gradient for."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self.were_taken = False

    def install(self, patches: Patches) -> None:
        compat.on_linearize(patches, self._mark)

    def _mark(self, primals: Sequence[jax.Array]) -> None:
        if self._activity.is_on:
            self.were_taken = True
            with jax.named_scope(scopes.DIFFERENTIATED):
                for primal in primals:
                    compat.copy_of(primal)

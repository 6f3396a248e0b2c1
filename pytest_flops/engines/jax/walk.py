"""Adding up the work of a jaxpr, by owner, operation and pass."""

from __future__ import annotations

from typing import Any

from jax.extend.core import jaxprs_in_params

from pytest_flops.engines.jax import compat, declared
from pytest_flops.engines.jax.arguments import is_inexact
from pytest_flops.engines.jax.bodies import Bodies, Trips, bodies_of
from pytest_flops.engines.jax.marks import Context, Declaration, Marks
from pytest_flops.engines.jax.rules.registry import RULES, result, size
from pytest_flops.model.operation import FREE, Phase, Work
from pytest_flops.model.tree import Tree, Uncounted

Charges = dict[tuple[tuple[str, ...], str, Phase], Work]

_CALLBACKS = ("pure_callback", "io_callback", "debug_callback", "buffer_callback")
_ROOT = Context()


class Walker:
    def __init__(self, tree: Tree, marks: Marks, trips: Trips) -> None:
        self._tree = tree
        self._marks = marks
        self._trips = trips

    def charges(self, jaxpr: Any, outer: Context = _ROOT) -> Charges:
        found: Charges = {}
        for eqn in compat.opened(jaxpr).eqns:
            self._tree.steps += 1
            here, _ = self._marks.follow(outer, eqn)
            if here.is_muted:
                continue
            name = eqn.primitive.name
            if declaration := self._marks.declaration(here.declaration):
                if declared.is_carrier(eqn):
                    self._add_declared(found, eqn, here, declaration)
            elif name in RULES:
                add(found, (here.paths, name, here.phase), RULES[name](eqn))
            elif bodies := bodies_of(eqn, here.paths[0], self._trips):
                self._add_bodies(found, eqn, here, bodies)
            elif (item := _without_rule(eqn, here.paths[0])) is not None:
                self._tree.cannot_count(item)
        return found

    def _add_declared(self, found: Charges, eqn: Any, here: Context, mark: Declaration) -> None:
        cost = mark.cost.backward if eqn.params["reverse"] else mark.cost
        if cost is None:
            self._tree.cannot_count(mark.rule.missing_backward(here.paths[0]))
        else:
            mapped = size(result(eqn))
            add(found, (here.paths, mark.rule.op, here.phase), cost.work.times(mapped))

    def _add_bodies(self, found: Charges, eqn: Any, here: Context, bodies: Bodies) -> None:
        gaps = len(self._tree.uncounted)
        runs = [(self.charges(body, here), times) for body, times in bodies.runs]
        if bodies.are_alternatives:
            runs = [max(runs, key=lambda run: sum(map(sum, run[0].values())))]
        for charges, times in runs:
            for key, work in charges.items():
                add(found, key, work.times(times))
        # A loop of integer work alone costs nothing, however long it is.
        if bodies.is_guess and (
            any(charges for charges, _ in runs) or len(self._tree.uncounted) > gaps
        ):
            self._tree.cannot_count(_unknown_length(eqn, here.paths[0]))


def add(charges: Charges, key: tuple[tuple[str, ...], str, Phase], work: Work) -> None:
    if work != FREE:
        charges[key] = charges.get(key, FREE).plus(work)


def _unknown_length(eqn: Any, path: str) -> Uncounted:
    if kernel := declared.kernel_name(eqn.primitive.name, eqn.params):
        return Uncounted(kernel, path, "its grid has a computed size", target=repr(kernel))
    reason = "its length is unknown, so one trip is counted. Give it with .using(while_trips=...)"
    return Uncounted("while_loop", path, reason)


def _without_rule(eqn: Any, path: str) -> Uncounted | None:
    name = eqn.primitive.name
    if name in _CALLBACKS:
        # A debug callback returns nothing, so it can do none of the model's work.
        is_hidden = name != "debug_callback"
        return Uncounted(name, path, "a callback runs outside JAX", is_hidden, repr(name))
    if kernel := declared.kernel_name(name, eqn.params):
        return Uncounted(name, path, f"it calls the foreign code {kernel!r}", target=repr(kernel))
    if not compat.is_jax_own(eqn.primitive):
        return Uncounted(name, path, "a custom primitive hides its work", target=repr(name))
    if "call" in name or list(jaxprs_in_params(eqn.params)):
        return Uncounted(name, path, "it holds code that cannot be followed", target=repr(name))
    if any(is_inexact(operand.aval) for operand in (*eqn.invars, *eqn.outvars)):
        reason = "pytest-flops has no rule for this JAX primitive"
        return Uncounted(name, path, reason, hidden=False, target=repr(name))
    return None

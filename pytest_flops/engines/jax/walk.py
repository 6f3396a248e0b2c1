"""Adding up the work of a jaxpr, by owner, operation and pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytest_flops.engines.jax import compat, declared, rules
from pytest_flops.engines.jax.marks import Context, Declaration, Marks
from pytest_flops.engines.jax.rules import Bodies
from pytest_flops.engines.jax.rules.registry import result, size
from pytest_flops.model.operation import FREE, Phase, Work
from pytest_flops.model.tree import Tree, parent_path

Charges = dict[tuple[tuple[str, ...], str, Phase], Work]

Trips = int | Mapping[str, int] | None
_ROOT = Context()


class Walker:
    def __init__(self, tree: Tree, marks: Marks, trips: Trips) -> None:
        self._tree = tree
        self._marks = marks
        self._trips = trips

    def charges(self, jaxpr: Any, outer: Context = _ROOT) -> Charges:
        found: Charges = {}
        for eqn in rules.equations(compat.opened(jaxpr)):
            self._tree.steps += 1
            here, _ = self._marks.follow(outer, eqn)
            if here.is_muted:
                continue
            name = eqn.primitive.name
            if declaration := self._marks.declaration(here.declaration):
                if declared.is_carrier(eqn):
                    self._add_declared(found, eqn, here, declaration)
            elif (work := rules.work_of(eqn)) is not None:
                add(found, (here.paths, name, here.phase), work)
            elif bodies := rules.bodies_of(eqn, trips_at(here.paths[0], self._trips)):
                self._add_bodies(found, eqn, here, bodies)
            elif (item := rules.gap_of(eqn, here.paths[0])) is not None:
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
            self._tree.cannot_count(rules.unknown_length(eqn, here.paths[0]))


def add(charges: Charges, key: tuple[tuple[str, ...], str, Phase], work: Work) -> None:
    if work != FREE:
        charges[key] = charges.get(key, FREE).plus(work)


def trips_at(path: str, trips: Trips) -> int | None:
    if not isinstance(trips, Mapping):
        return None if trips is None else int(trips)
    while path and path not in trips:
        path = parent_path(path)
    return int(trips[path]) if path in trips else None

"""Going into the bodies of an equation: the trips of loops, and the devices of maps."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from jax.extend.core import JaxprEqn

from pytest_flops.common.errors import ArgumentError, did_you_mean
from pytest_flops.engines.jax import compat, rules
from pytest_flops.engines.jax.analysis.scopes import Position
from pytest_flops.engines.jax.rules import labels
from pytest_flops.model.options import Options
from pytest_flops.model.tree import parent_path


class Nesting:
    """Finds an equation's bodies, and the position that their equations start from."""

    def __init__(self, options: Options) -> None:
        trips = options.while_trips
        by_path = trips if isinstance(trips, Mapping) else {} if trips is None else {"": trips}
        self._trips: Mapping[str, int | Sequence[int]] = by_path
        self.start = Position(axes=tuple(options.axes.items()))

    def bodies_of(self, eqn: JaxprEqn, here: Position) -> tuple[rules.Bodies | None, Position]:
        if eqn.primitive.name == "while":
            path = here.paths[0]
            while path and path not in self._trips:
                path = parent_path(path)
            trips = self._trips_at(path, depth=here.loops.count(path))
            trips = labels.label_of(eqn, labels.TRIPS) if trips is None else trips
            return rules.bodies_of(eqn, trips), here._replace(loops=(*here.loops, path))
        bodies = rules.bodies_of(eqn, None)
        if bodies is not None and bodies.is_parallel:
            here = here._replace(
                axes=(*here.axes, *compat.mapped_axes(eqn).items()),
                shards=here.shards * bodies.shards,
                is_in_kernel=here.is_in_kernel or bodies.is_kernel,
            )
        return bodies, here

    def _trips_at(self, path: str, depth: int) -> int | None:
        trips = self._trips.get(path)
        if isinstance(trips, Sequence):
            return int(trips[depth]) if depth < len(trips) else None
        return None if trips is None else int(trips)

    def check_paths(self, paths: Collection[str]) -> None:
        for path in self._trips:
            if path not in paths:
                raise ArgumentError(
                    f"while_trips names {path!r}, which is no module of this model."
                    f"{did_you_mean(path, paths)} The whole model's path is ''."
                )

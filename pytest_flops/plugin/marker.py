"""Merging a test's `flops_budget` markers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pytest

from pytest_flops.common.errors import ArgumentError
from pytest_flops.gate.budget import Budget, parse_marker
from pytest_flops.plugin.naming import MARKER


class Budgets:
    """The budget of each measurement of one test, from its markers and the ini keys."""

    def __init__(self, item: pytest.Item, defaults: Mapping[str, object]) -> None:
        self._defaults = defaults
        # The marker that is closest to the test comes last.
        self._markers: list[tuple[str | None, dict[str, object]]] = []
        for marks in reversed(list(_levels(item))):
            try:
                level = [parse_marker(mark.args, mark.kwargs) for mark in reversed(marks)]
            except ArgumentError as error:
                raise ArgumentError(f"{MARKER}: {error}") from None
            self._markers.extend(sorted(level, key=lambda marker: marker[0] is not None))

    @property
    def is_marked(self) -> bool:
        return bool(self._markers)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._markers if name is not None))

    def of(self, measurement: str) -> Budget:
        markers = (given for name, given in self._markers if name in (None, measurement))
        return Budget.of(self._defaults, *markers)


def _levels(item: pytest.Item) -> Iterator[list[pytest.Mark]]:
    """Yield the marks of the parameter set, the function, its class and bases, and the module."""
    for node in reversed(item.listchain()):
        marks = [mark for mark in node.own_markers if mark.name == MARKER]
        if not marks:
            continue
        # pytest lists a parameter set's marks, and a subclass's, after those that they refine.
        closer = [node.callspec.marks] if hasattr(node, "callspec") else []
        if isinstance(node, pytest.Class):
            closer = [vars(cls).get("pytestmark", []) for cls in node.obj.__mro__]
        for written in closer:
            listed = written if isinstance(written, list | tuple) else [written]
            identities = {id(getattr(mark, "mark", mark)) for mark in listed}
            yield [mark for mark in marks if id(mark) in identities]
            marks = [mark for mark in marks if id(mark) not in identities]
        yield marks

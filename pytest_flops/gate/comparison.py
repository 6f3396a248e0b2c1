"""Holding a measurement against its baseline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_flops.baseline.entry import Entry
from pytest_flops.baseline.figures import (
    ALWAYS_RECORDED,
    PROGRAM_OF,
    RECORDED,
    figure_label,
    public_name,
)
from pytest_flops.common.text import first_few, percent_change, rounded_pair
from pytest_flops.gate.attribution import ModuleChange, change_table, named, peak_lines
from pytest_flops.gate.budget import Budget
from pytest_flops.gate.causes import Cause, Excuse, causes, excuse
from pytest_flops.gate.difference import Difference, differences_in_setting, upgrades
from pytest_flops.gate.findings import Finding, Level
from pytest_flops.gate.groups import Groups
from pytest_flops.gate.suspects import USUAL_SUSPECTS, heaviest_operations, suspects
from pytest_flops.model.quantities import Combination, Unit, quantity_of
from pytest_flops.model.tree import Tree, unnumbered


def compare(before: Entry | None, after: Entry, budget: Budget, tree: Tree) -> list[Finding]:
    """`after` is the entry of `tree`."""
    if before is None:
        return [Finding("there is no baseline for this measurement", asks_for_update=True)]
    findings = [Finding(text) for text in differences_in_setting(before, after)]
    # Figures from other inputs say little, unless the model changed with them.
    if not findings or before.figure("params") != after.figure("params"):
        difference = Difference(before, after, budget.tolerance)
        findings.extend(_Comparison(difference, budget, tree).findings())
    findings.extend(_no_longer_known(before, after, tree))
    if any(not finding.is_note for finding in findings):
        findings.extend(map(Finding, _circumstances(before, after)))
    return [finding._replace(asks_for_update=True) for finding in findings]


def unrecorded(before: Entry | None, after: Entry) -> list[str]:
    """The quantities that an update would add to the baseline's entry."""
    if before is None:
        return []
    lacking = (name for name in RECORDED if name in after.known and name not in before.known)
    return list(dict.fromkeys(public_name(name) for name in lacking if name not in ALWAYS_RECORDED))


def _no_longer_known(before: Entry, after: Entry, tree: Tree) -> Iterator[Finding]:
    lost = defaultdict(list)
    for name in RECORDED:
        reason = tree.unknown.get(quantity_of(name).family)
        if reason and name in before.known and name in after.unknown:
            lost[reason].append(name)
    for reason, names in lost.items():
        # An unsharded model's baseline has no communication or share of the work to protect.
        protects = any(before.root[name] != before.root[PROGRAM_OF.get(name, "")] for name in names)
        listed = ", ".join(dict.fromkeys(map(public_name, names)))
        yield Finding(
            f"{listed} can no longer be checked: known in the baseline, and unknown now",
            [reason],
            "failure" if protects and not upgrades(before, after) else "note",
        )


def _circumstances(before: Entry, after: Entry) -> Iterator[str]:
    if before.rules != after.rules:
        yield (
            f"The baseline was recorded with version {before.rules} of pytest-flops' counting "
            f"rules and this is version {after.rules}, so the model may not have changed."
        )
    if before.reads_values and after.reads_values:
        yield "This count depends on computed values: seed the weights and the inputs."
    if changed := upgrades(before, after):
        yield f"The libraries differ from the baseline's: {', '.join(changed)}."


class _Movement(NamedTuple):
    """A figure that moved too far, in words, with the modules behind it."""

    name: str
    sentences: Sequence[str]
    rows: Sequence[ModuleChange]


class _Comparison:
    """Sorts the figures that moved into one failure, and notes on those that are none."""

    def __init__(self, difference: Difference, budget: Budget, tree: Tree) -> None:
        self._difference, self._budget, self._tree = difference, budget, tree
        self._groups = Groups(difference)

    def findings(self) -> Iterator[Finding]:
        difference = self._difference
        grown: list[str] = []
        dropped: list[str] = []
        excused: dict[Excuse, list[str]] = defaultdict(list)
        for name in self._moved():
            has_grown = difference.growth(name) > 0
            if (has_grown or name in ALWAYS_RECORDED) and (reason := excuse(difference, name)):
                excused[reason].append(difference.sentence(name))
            else:
                (grown if has_grown else dropped).append(name)
        failures = [*map(self._movement, grown), *self._grown_groups(grown)]
        if failures:
            yield self._failure(failures, dropped)
        elif dropped:
            # The strict gate has always asked for an update when a pass gets cheaper.
            level: Level = "remark" if set(ALWAYS_RECORDED).isdisjoint(dropped) else "note"
            headline, *details = self._lines(list(map(self._movement, dropped)))
            yield Finding(headline, details, level)
        for reason, (first, *others) in excused.items():
            yield Finding(f"{first} {reason.text}", others, reason.level)
        if difference.has("backward"):
            yield from self._groups.vanished_backward()
        if difference.growth("params"):
            was, now = rounded_pair(*difference.figures("params"))
            yield Finding(f"the parameter count changed: {was} -> {now}", level="note")
        yield from self._groups.replaced_paths()

    def _moved(self) -> Iterator[str]:
        """The whole model's figures that moved further than they may."""
        difference = self._difference
        for name in map(self._budget.held, difference.names):
            quantity = quantity_of(name)
            if quantity.is_split and quantity.unit is Unit.FLOPS:
                # Its sum is held as the passes. Only a move between its dtypes is news.
                shift = difference.shift(quantity.name, to_wider=True)
                if shift and name == f"{quantity.name}.{shift.target}":
                    yield name
            elif name != "params" and not difference.is_steady(name):
                yield name

    def _movement(self, name: str) -> _Movement:
        difference = self._difference
        return _Movement(name, [difference.sentence(name)], difference.modules_behind(name))

    def _grown_groups(self, grown: Sequence[str]) -> Iterator[_Movement]:
        for which in self._difference.before.passes:
            if (held := self._budget.held(which)) not in grown:
                sentences, rows = self._groups.growth(which, held)
                if sentences:
                    yield _Movement(held, sentences, rows)

    def _failure(self, movements: list[_Movement], dropped: Sequence[str]) -> Finding:
        found = causes(self._difference, [movement.name for movement in movements])
        leading = self._budget.held(found[0].quantity) if found else None
        movements.sort(key=lambda movement: (movement.name != leading, _rank(movement)))
        lines = [self._told(cause, movements[0].rows) for cause in found]
        lines += self._lines(movements, found[0] if found else None)
        if dropped:
            steps = (
                f"{figure_label(name)} {percent_change(*self._difference.figures(name))}"
                for name in dropped
            )
            lines.append(f"At the same time these dropped: {', '.join(steps)}.")
        return Finding(lines[0], lines[1:])

    def _told(self, cause: Cause, rows: Sequence[ModuleChange]) -> str:
        if not cause.is_guess:
            return cause.text
        if not rows:
            return f"{cause.text}: look for {USUAL_SUSPECTS}"
        alike = unnumbered(rows[0].paths[0])
        paths = [path for row in rows for path in row.paths if unnumbered(path) == alike]
        return f"{cause.text}: look for {suspects(self._tree, rows[0])} in {named(paths)}"

    def _lines(self, movements: Sequence[_Movement], cause: Cause | None = None) -> Iterator[str]:
        """A table for the first figure. The others name their modules only if those differ."""
        first, *others = movements
        yield from first.sentences
        yield from change_table(first.rows) or self._peak(first)
        for row in first.rows[:1] if cause is not None and cause.is_guess else ():
            if operations := heaviest_operations(self._tree, row):
                yield f"  Most traffic in {row.label} is now: {', '.join(operations)}."
        shown = {path for row in first.rows for path in row.paths}
        for movement in others:
            *sentences, last = movement.sentences
            is_news = movement.rows and shown.isdisjoint(movement.rows[0].paths)
            where = first_few([row.label for row in movement.rows], 2)
            yield from sentences
            yield f"{last} in {where}" if is_news else last
            yield from self._peak(movement)

    def _peak(self, movement: _Movement) -> list[str]:
        is_peak = quantity_of(movement.name).combination is Combination.PEAK
        return peak_lines(self._tree) if is_peak else []


def _rank(movement: _Movement) -> tuple[bool, bool]:
    """The passes come first, and a figure that no module explains comes last."""
    return movement.name not in ALWAYS_RECORDED, not movement.rows

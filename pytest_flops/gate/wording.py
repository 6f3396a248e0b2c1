"""The lines of a failure: its cause, then each figure that grew with the modules behind it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_flops.baseline.figures import ALWAYS_RECORDED, figure_label
from pytest_flops.common.text import first_few, percent_change
from pytest_flops.gate import suspects
from pytest_flops.gate.amounts import spelt, spelt_pair
from pytest_flops.gate.attribution import ModuleChange, change_table, peak_lines
from pytest_flops.gate.budget import Budget
from pytest_flops.gate.causes import causes
from pytest_flops.gate.difference import Difference
from pytest_flops.model.quantities import BOUNDS
from pytest_flops.model.tree import Tree

# These never fail beside `seconds`, and are listed only to explain why it grew.
_BEHIND_SECONDS = ("moved_bytes", "launches")
# These are what teams spend other figures to save, the most valued first.
_WORTH_A_TRADE = ("peak_bytes", "activation_bytes", "weight_bytes", "seconds", "collective_bytes")
_LEAST_SAVING = 0.05  # A smaller drop is a side effect, and no trade.


class Movement(NamedTuple):
    """A figure that moved too far, in words, with the modules behind it."""

    name: str
    sentences: Sequence[str]
    rows: Sequence[ModuleChange]


class Wording:
    """Puts the differences between a count and its baseline into words."""

    def __init__(self, difference: Difference, tree: Tree, budget: Budget) -> None:
        self._difference, self._tree, self._budget = difference, tree, budget

    def movement(self, name: str, is_held: bool = True) -> Movement:
        difference = self._difference
        sentence = difference.sentence(name, is_held=is_held)
        return Movement(name, [sentence], difference.modules_behind(name))

    def failure(self, failed: list[Movement], dropped: Sequence[str]) -> list[str]:
        difference, names = self._difference, [movement.name for movement in failed]
        behind = [name for name in _BEHIND_SECONDS if "seconds" in names and difference.grew(name)]
        found = causes(difference, self._tree, names + behind)
        leading = self._budget.held(found[0].quantity) if found else None
        if leading is not None and leading.startswith(("seconds.", "slowdowns.")):
            behind.append(leading)
        movements = [*failed, *(self.movement(name, is_held=False) for name in behind)]
        # The passes come next after the cause's figure, and one that no module explains is last.
        movements.sort(
            key=lambda one: (one.name != leading, one.name not in ALWAYS_RECORDED, not one.rows)
        )
        is_guess = bool(found) and found[0].is_guess
        lines = [cause.text for cause in found]
        grown = next(movement.name for movement in movements if movement.name in names)
        savings = [name for name in dropped if self._is_saving(name)]
        saved = [name for name in _WORTH_A_TRADE if name in savings][:2]
        # The author of a change may well have meant to save these, so the first line names them.
        if found and not is_guess:
            lines[0] += f" (a trade: {self._trade(saved, grown)})" if saved else ""
        elif savings and difference.grew(grown):
            trade = self._trade(saved or savings[:1], grown)
            lines.insert(0, f"one figure was traded for another: {trade}")
        lines += self.lines(movements, with_operations=is_guess)
        if dropped:
            lines.append(f"At the same time these dropped: {', '.join(map(self._step, dropped))}.")
        return lines

    def _is_saving(self, name: str) -> bool:
        was, now = self._difference.figures(name)
        return now <= was * (1 - _LEAST_SAVING)

    def _trade(self, saved: Sequence[str], grown: str) -> str:
        return f"{' and '.join(map(self._step, saved))} for {self._step(grown)}"

    def _step(self, name: str) -> str:
        was, now = self._difference.figures(name)
        step = percent_change(was, now) if was else f"0 -> {spelt(name, now)}"
        return f"{figure_label(name)} {step}"

    def lines(self, movements: Sequence[Movement], with_operations: bool = False) -> Iterator[str]:
        """Give a table for the first figure. The others name their modules only if those differ."""
        first, *others = movements
        yield from first.sentences
        yield from change_table(first.rows)
        for row in first.rows[:1] if with_operations else ():
            if operations := suspects.heaviest_operations(self._difference, self._tree, row):
                yield f"  Most traffic in {row.label} is now: {', '.join(operations)}."
        told = list(self._details(first))
        yield from told
        shown = {path for row in first.rows for path in row.paths}
        for movement in others:
            *sentences, last = movement.sentences
            is_news = movement.rows and shown.isdisjoint(movement.rows[0].paths)
            where = first_few([row.label for row in movement.rows], 2)
            yield from sentences
            yield f"{last} in {where}" if is_news else last
            told += (details := [line for line in self._details(movement) if line not in told])
            yield from details

    def _details(self, movement: Movement) -> Iterator[str]:
        difference, name = self._difference, movement.name
        if name == "peak_bytes":
            yield from peak_lines(self._tree)
        elif name == "seconds":
            pairs = {bound: difference.figures(f"seconds.{bound}") for bound in BOUNDS}
            parts = [
                f"{bound} {' -> '.join(spelt_pair(name, *pair))}"
                for bound, pair in pairs.items()
                if spelt(name, pair[0]) != spelt(name, pair[1])
            ]
            yield from [f"  By what bounds it: {', '.join(parts)}."] * bool(parts)
        elif difference.growth(name) > 0:
            paths = [path for row in movement.rows for path in row.paths]
            found = suspects.records(self._tree, difference.after, paths)
            yield from suspects.source_lines(suspects.sources(found, name))

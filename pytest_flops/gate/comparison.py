"""Holding a measurement against its baseline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from pytest_flops.baseline.entry import Entry
from pytest_flops.baseline.figures import (
    ALWAYS_RECORDED,
    ESTIMATED,
    PROGRAM_OF,
    RECORDED,
    UNCOUNTED,
    public_name,
)
from pytest_flops.common.text import rounded_pair
from pytest_flops.gate.amounts import spelt
from pytest_flops.gate.budget import Budget
from pytest_flops.gate.causes import is_inexcusable
from pytest_flops.gate.difference import RANKS, Difference, differences_in_setting, upgrades
from pytest_flops.gate.excuses import Excuse, excuses, sufficient
from pytest_flops.gate.findings import Finding, Level
from pytest_flops.gate.groups import Groups
from pytest_flops.gate.suspects import written_out_attention
from pytest_flops.gate.wording import Movement, Wording
from pytest_flops.model.quantities import quantity_of
from pytest_flops.model.tree import Tree

# These are recorded for reports, and to explain other figures.
_NEVER_HELD = ("params", "launches", "reserved_bytes")


def compare(before: Entry | None, after: Entry, budget: Budget, tree: Tree) -> list[Finding]:
    """Return what is wrong or worth knowing about `after`, which is the entry of `tree`."""
    if before is None:
        return [Finding("there is no baseline for this measurement", asks_for_update=True)]
    findings = [Finding(text) for text in differences_in_setting(before, after)]
    remarks = list(_other_versions(before, after))
    if before.estimate != after.estimate:
        before = before.narrowed(before.known - ESTIMATED)
    # Figures from other inputs say little, unless the model changed with them.
    if not findings or before.figure("params") != after.figure("params"):
        findings.extend(_Comparison(before, after, budget, tree).findings())
    findings.extend(_no_longer_known(before, after, tree))
    if any(not finding.is_note for finding in findings):
        findings.extend(map(Finding, _circumstances(before, after)))
    return [finding._replace(asks_for_update=True) for finding in (*findings, *remarks)]


def unrecorded(before: Entry | None, after: Entry) -> list[str]:
    """Return the quantities that an update would add to the baseline's entry."""
    if before is None:
        return []
    lacking = (name for name in RECORDED if name in after.known - before.comparable)
    return list(dict.fromkeys(public_name(name) for name in lacking if name not in ALWAYS_RECORDED))


def _other_versions(before: Entry, after: Entry) -> Iterator[Finding]:
    """Say what weakens the comparison even if no figure moved, so that someone records again."""
    if changed := upgrades(before, after):
        yield Finding(
            f"The libraries differ from the baseline's: {', '.join(changed)}.",
            ["Until it is recorded again, small growth outside matrix products is only a note."],
            "remark",
        )
    is_timed = "seconds" in before.known & after.known and before.device == after.device
    if is_timed and before.estimate != after.estimate:
        yield Finding(
            "pytest-flops estimates time in another way than when the baseline was recorded.",
            ["Until it is recorded again, seconds is not compared, and moved_bytes stands in."],
            "remark",
        )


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


class _Comparison:
    """Sorts the figures that moved into one failure, and notes on those that are none."""

    def __init__(self, before: Entry, after: Entry, budget: Budget, tree: Tree) -> None:
        self._budget, self._tree, self._tracked = budget, tree, after.comparable
        # A quantity that is no longer tracked cannot fail, but it still explains the others.
        everything = after if budget.track is None else Entry.of(tree, depth=budget.depth)
        self._difference = Difference(before, everything, budget.tolerance, tree.root.whole)
        self._groups = Groups(self._difference, tree)
        self._wording = Wording(self._difference, tree, budget)

    def findings(self) -> Iterator[Finding]:
        difference, wording = self._difference, self._wording
        worse, dropped = self._moved()
        available = excuses(difference, self._tree) if worse or dropped else []
        if available and is_inexcusable(difference, self._tree):
            available = []
        excused: dict[tuple[Excuse, ...], list[str]] = defaultdict(list)
        for name in (*worse, *(name for name in dropped if name in ALWAYS_RECORDED)):
            excess = abs(difference.growth(name)) - difference.allowed(name)
            if found := sufficient(available, name, excess):
                excused[tuple(found)].append(difference.sentence(name))
                (worse if name in worse else dropped).remove(name)
        if failures := [*map(wording.movement, worse), *self._grown_groups(worse)]:
            headline, *details = wording.failure(failures, dropped)
            yield Finding(headline, [*details, *self._shortfalls(available, worse)])
        elif dropped:
            # The strict gate has always asked for an update when a pass gets cheaper.
            level: Level = "remark" if set(ALWAYS_RECORDED).isdisjoint(dropped) else "note"
            headline, *details = wording.lines(list(map(wording.movement, dropped)))
            yield Finding(headline, details, level)
        for reasons, (first, *others) in excused.items():
            level = "note" if any(reason.level == "note" for reason in reasons) else "remark"
            yield Finding(f"{first} {', and '.join(one.text for one in reasons)}", others, level)
        if difference.has("backward"):
            yield from self._groups.vanished_backward()
        if difference.growth("params"):
            was, now = rounded_pair(*difference.figures("params"))
            yield Finding(f"the parameter count changed: {was} -> {now}", level="note")
        yield from self._groups.replaced_paths()

    def _moved(self) -> tuple[list[str], list[str]]:
        """Return the whole model's figures that are worse than they may be, and those that fell."""
        difference = self._difference
        worse: list[str] = []
        dropped: list[str] = []
        for name in filter(self._is_held, map(self._budget.held, difference.names)):
            family, _, part = name.partition(".")
            if family in RANKS:
                # Their sum follows from the model's size. Only a move between the parts is news.
                shift = difference.shift(family, to_worse=True)
                worse += [name] if shift and part == shift.target else []
            elif name == "compiled_graphs":  # Mending a graph break also leaves fewer graphs.
                was, now = difference.figures(name)
                worse += [name] if was and not now else []
            elif not difference.is_steady(name):
                (worse if difference.growth(name) > 0 else dropped).append(name)
        if self._is_held("attention_kernels") and written_out_attention(difference, self._tree):
            worse.append("attention_kernels")
        return worse, dropped

    def _is_held(self, name: str) -> bool:
        quantity = quantity_of(name).name
        if quantity in UNCOUNTED and not self._difference.before.root[name]:
            return self._budget.allows(name.partition(".")[2])  # Others have their own finding.
        if name == "moved_bytes" and "seconds" in self._tracked and self._difference.has("seconds"):
            return False
        return quantity in self._tracked and name not in _NEVER_HELD

    def _grown_groups(self, grown: list[str]) -> Iterator[Movement]:
        for which in self._difference.before.passes:
            if (held := self._budget.held(which)) not in grown:
                sentences, rows = self._groups.growth(which, held)
                if sentences:
                    yield Movement(held, sentences, rows)

    def _shortfalls(self, available: list[Excuse], worse: list[str]) -> Iterator[str]:
        for excuse in available:
            for name in [name for name in worse if excuse.bound(name) > 0][:1]:
                most = spelt(name, int(excuse.bound(name)))
                yield f"No more than {most} of the growth in {name} can be excused {excuse.text}."

"""Holding a measurement against its baseline, in exact arithmetic."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction

from pytest_flops.baseline.entry import Entry, at_one_depth
from pytest_flops.common.text import change, first_few, folded, percent, told_apart
from pytest_flops.gate.budget import Budget
from pytest_flops.gate.findings import Finding, figure_name
from pytest_flops.gate.movers import change_table, movers
from pytest_flops.model.tree import module_label, parent_path, unnumbered

# A group must also grow by this share of what the tolerance allows the whole model.
_GROUP_SHARE = Fraction(1, 10)
_MOST_NAMED = 4

Group = tuple[str, str]  # the path without its numbers, and the class name


def compare(before: Entry | None, after: Entry, budget: Budget) -> list[Finding]:
    if before is None:
        return [Finding("there is no baseline for this measurement", asks_for_update=True)]
    findings = [Finding(text) for text in differences_in_setting(before, after)]
    # Figures from other inputs say little, unless the model changed with them.
    if not findings or before.params != after.params:
        findings.extend(_Comparison(*at_one_depth(before, after), budget).findings())
    if any(not finding.is_note for finding in findings):
        findings.extend(map(Finding, _circumstances(before, after)))
    return [finding._replace(asks_for_update=True) for finding in findings]


def differences_in_setting(before: Entry, after: Entry) -> Iterator[str]:
    if before.inputs != after.inputs:
        yield f"the input shapes differ from the baseline's: {_first_differences(before, after)}"
    if before.training != after.training and None not in (before.training, after.training):
        was, now = ("train" if entry.training else "eval" for entry in (before, after))
        yield f"the model is in {now} mode, and the baseline was recorded in {was} mode"
    if before.passes != after.passes:
        was, now = (" and ".join(entry.passes) for entry in (before, after))
        yield f"the counted passes differ: the baseline has {was}, and this count has {now}"


def _first_differences(before: Entry, after: Entry) -> str:
    pairs = itertools.zip_longest(before.inputs, after.inputs, fillvalue="none")
    changed = [f"{was} -> {now}" for was, now in pairs if was != now]
    return first_few(changed, _MOST_NAMED)


def upgrades(before: Entry, after: Entry) -> list[str]:
    return [
        f"{name} {version} -> {after.libraries[name]}"
        for name, version in before.libraries.items()
        if after.libraries.get(name, version) != version
    ]


def _circumstances(before: Entry, after: Entry) -> Iterator[str]:
    if before.rules != after.rules:
        yield (
            f"The baseline was recorded with version {before.rules} of pytest-flops' counting "
            f"rules and this is version {after.rules}, so the model may not have changed."
        )
    if before.reads_values or after.reads_values:
        yield "This count depends on computed values: seed the weights and the inputs."
    if changed := upgrades(before, after):
        yield f"The libraries differ from the baseline's: {', '.join(changed)}."


class _Comparison:
    def __init__(self, before: Entry, after: Entry, budget: Budget) -> None:
        self._before, self._after = before, after
        self._tolerance = budget.tolerance
        self._matmul = budget.metric == "matmul"
        old, new = _groups(before), _groups(after)
        self._groups = {group: (old[group], new[group]) for group in new if group in old}

    def findings(self) -> Iterator[Finding]:
        for which in min(self._before.passes, self._after.passes, key=len):
            whole = self._whole_model(which)
            if whole is not None:
                yield whole
            if whole is None or whole.is_note:
                yield from self._grown_groups(which)
        if self._before.passes == self._after.passes:
            yield from self._vanished_backward()
        if self._before.params != self._after.params:
            was, now = told_apart(self._before.params, self._after.params)
            yield Finding(f"the parameter count changed: {was} -> {now}", is_note=True)

    def _headline(self, subject: str, was: int, now: int) -> str:
        figures = " -> ".join(told_apart(was, now))
        limits = f"{change(was, now, self._tolerance)}, tolerance {percent(self._tolerance)}"
        return f"{subject} {'grew' if now > was else 'dropped'} {figures} ({limits})"

    def _whole_model(self, which: str) -> Finding | None:
        old, new = self._before.root, self._after.root
        was, now = old.figure(which, self._matmul), new.figure(which, self._matmul)
        allowed = was * self._tolerance
        if abs(now - was) <= allowed:
            return None
        headline = self._headline(figure_name(which, self._matmul), was, now)
        changed = upgrades(self._before, self._after)
        if changed and abs(new.figure(which, True) - old.figure(which, True)) <= allowed:
            cause = f"outside matmul, with other library versions: {', '.join(changed)}"
            return Finding(f"{headline} {cause}", is_note=True)
        rows = movers(self._before, self._after, which, self._matmul)
        table = change_table([row for row in rows if (row.growth > 0) == (now > was)])
        return Finding(headline, table, is_note=now < was)

    def _grown_groups(self, which: str) -> Iterator[Finding]:
        least = self._before.root.figure(which, self._matmul) * self._tolerance * _GROUP_SHARE
        grown = {}
        for group, (old, new) in self._groups.items():
            was = sum(self._before.modules[path].figure(which, True) for path in old)
            now = sum(self._after.modules[path].figure(which, True) for path in new)
            if now - was > max(was * self._tolerance, least):
                grown[group] = was, now
        above = {path for pattern, _ in grown for path in _ancestors(pattern)}
        deepest = [group for group in grown if group[0] not in above]
        if not deepest:
            return
        deepest.sort(key=lambda group: grown[group][0] - grown[group][1])
        headlines = [
            self._headline(f"{which} matmul of {self._label(group)}", *grown[group])
            for group in deepest[:_MOST_NAMED]
        ]
        if len(deepest) > _MOST_NAMED:
            headlines.append(f"and so did {len(deepest) - _MOST_NAMED} more groups of modules")
        members = {path for group in deepest for side in self._groups[group] for path in side}

        def within(path: str) -> bool:
            return not members.isdisjoint([path, *_ancestors(path)])

        rows = movers(self._before, self._after, which, True, within)
        table = change_table([row for row in rows if row.growth > 0])
        yield Finding(headlines[0], [*headlines[1:], *table])

    def _label(self, group: Group) -> str:
        paths = self._groups[group][1]
        return module_label(paths[0] if len(paths) == 1 else group[0])

    def _vanished_backward(self) -> Iterator[Finding]:
        vanished = set()
        for old, new in self._groups.values():
            had_none = {path for path in old if not self._before.modules[path].backward}
            has_none = {path for path in new if not self._after.modules[path].backward}
            if len(has_none) > len(had_none):  # else they may only be renumbered
                vanished |= (has_none - had_none).intersection(old)
        outermost = [path for path in vanished if vanished.isdisjoint(_ancestors(path))]
        if outermost:
            names = first_few([module_label(label) for label, _ in folded(outermost)], _MOST_NAMED)
            yield Finding(
                f"the backward pass of {names} vanished: frozen or detached?", is_note=True
            )


def _groups(entry: Entry) -> dict[Group, list[str]]:
    groups = defaultdict(list)
    for path, line in entry.modules.items():
        groups[unnumbered(path), line.kind if path else ""].append(path)
    return groups


def _ancestors(path: str) -> Iterator[str]:
    while path:
        path = parent_path(path)
        yield path

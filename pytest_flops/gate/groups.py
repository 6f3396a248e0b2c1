"""The rules that look at groups of modules, which the whole model's figures can hide.

A group is the modules of one class whose paths differ only in their numbers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from fractions import Fraction

from pytest_flops.baseline.entry import Entry
from pytest_flops.baseline.figures import MATMUL_OF, figure_label
from pytest_flops.common.text import first_few
from pytest_flops.gate.attribution import MOST_NAMED, ModuleChange, ancestors, module_changes, named
from pytest_flops.gate.difference import Difference
from pytest_flops.gate.excuses import padding
from pytest_flops.gate.findings import Finding
from pytest_flops.gate.moves import Group, group_of, new_work
from pytest_flops.model.tree import Tree, module_label, unnumbered

# A group must also grow by this share of what the tolerance allows the whole model.
_GROUP_SHARE = Fraction(1, 10)


class Groups:
    """The groups that do work in both entries. A new one is held as part of its parent."""

    def __init__(self, difference: Difference, tree: Tree) -> None:
        self._difference, self._tree = difference, tree
        self._before, self._after = difference.before, difference.after
        self._old, self._new = _groups(self._before), _groups(self._after)
        self._shared = [group for group in self._new if group in self._old]

    def growth(self, which: str, held: str) -> tuple[list[str], list[ModuleChange]]:
        """Return a sentence for each deepest group whose products grew, and their modules."""
        name = MATMUL_OF[which]
        tolerance = self._difference.tolerance(which) + padding(self._difference)
        least = self._difference.allowed(held) * _GROUP_SHARE
        grown = {}
        for group in self._shared:
            was, now = self._sums(group, name)
            # Recomputation is held as a quantity of its own, for the whole model.
            redone = self._sums(group, "matmul_recompute") if which == "backward" else (0, 0)
            if now - was - max(redone[1] - redone[0], 0) > max(was * tolerance, least):
                grown[group] = was, now
        new = self._new_work(name) if grown else Counter()
        grown = {
            group: (was, now)
            for group, (was, now) in grown.items()
            if new[group] > max(was * tolerance, least)
        }
        above = {path for pattern, _ in grown for path in ancestors(pattern)}
        deepest = [group for group in grown if group[0] not in above]
        if not deepest:
            return [], []
        deepest.sort(key=lambda group: grown[group][0] - grown[group][1])
        sentences = [
            self._difference.sentence(
                name, f"{figure_label(name)} of {self._label(group)}", grown[group]
            )
            for group in deepest[:MOST_NAMED]
        ]
        if len(deepest) > MOST_NAMED:
            sentences.append(f"and so did {len(deepest) - MOST_NAMED} more groups of modules")
        members = {path for group in deepest for path in (*self._old[group], *self._new[group])}
        members |= {pattern for pattern, _ in deepest} & self._after.summed_patterns

        def within(path: str) -> bool:
            lineage = [path, *ancestors(path)]
            return not members.isdisjoint([*lineage, *map(unnumbered, lineage)])

        rows = module_changes(self._before, self._after, name, within)
        return sentences, [row for row in rows if row.growth > 0]

    def _sums(self, group: Group, name: str) -> tuple[int, int]:
        was = sum(self._before.modules[path][name] for path in self._old[group])
        return was, sum(self._after.modules[path][name] for path in self._new[group])

    def _new_work(self, name: str) -> Counter[Group]:
        """Add up the products that are new within each group, and did not just move there."""
        totals: Counter[Group] = Counter()
        kinds = dict(self._new.keys())
        for path, flops in new_work(self._difference, self._tree, name).items():
            for above in (path, *ancestors(path)):
                pattern, kind = group_of(self._after, above)
                # Where repeats are recorded as their sum, a path has no line of its own.
                totals[
                    pattern, kind if above in self._after.modules else kinds.get(pattern, "")
                ] += flops
        return totals

    def _label(self, group: Group) -> str:
        paths = self._new[group]
        return module_label(paths[0] if len(paths) == 1 else group[0])

    def vanished_backward(self) -> Iterator[Finding]:
        vanished = set()
        for group in self._shared:
            old, new = self._old[group], self._new[group]
            had_none = {path for path in old if not self._before.modules[path]["backward"]}
            has_none = {path for path in new if not self._after.modules[path]["backward"]}
            if len(has_none) > len(had_none):
                # Otherwise the modules may only have been renumbered.
                vanished |= (has_none - had_none).intersection(old)
        if outermost := [path for path in vanished if vanished.isdisjoint(ancestors(path))]:
            text = f"the backward pass of {named(outermost)} vanished: frozen or detached?"
            yield Finding(text, level="note")

    def replaced_paths(self) -> Iterator[Finding]:
        old, new = _by_pattern(self._old), _by_pattern(self._new)
        gone = {pattern: size for pattern, size in old.items() if pattern not in new}
        added = {pattern: size for pattern, size in new.items() if pattern not in old}
        replaced, in_all = (
            sum([*gone.values(), *added.values()]),
            sum([*old.values(), *new.values()]),
        )
        if gone and added and 2 * replaced > in_all:
            yield Finding(
                f"most module paths were replaced: {_outermost(gone)} -> {_outermost(added)}",
                ["Until the baseline is updated, these modules are only checked as a whole."],
                # A format 1 entry passed such a change under --flops-strict, and still does.
                "remark" if self._before.is_from_format_1 else "note",
            )


def _groups(entry: Entry) -> dict[Group, list[str]]:
    groups = defaultdict(list)
    for path, line in entry.modules.items():
        if line.has_flops or not path:
            groups[group_of(entry, path)].append(path)
    return groups


def _by_pattern(groups: dict[Group, list[str]]) -> dict[str, int]:
    """Count the modules that each pattern stands for, leaving out the whole model."""
    sizes: dict[str, int] = defaultdict(int)
    for (pattern, _), paths in groups.items():
        if pattern:
            sizes[pattern] += len(paths)
    return sizes


def _outermost(patterns: dict[str, int]) -> str:
    outermost = [pattern for pattern in patterns if patterns.keys().isdisjoint(ancestors(pattern))]
    return first_few(outermost, MOST_NAMED)

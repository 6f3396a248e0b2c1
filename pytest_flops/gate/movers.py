"""The deepest modules that explain a figure, or a change in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_flops.baseline.entry import Entry, at_one_depth
from pytest_flops.common.text import (
    change,
    columns,
    folded,
    natural,
    printable,
    rounded,
    told_apart,
)
from pytest_flops.model.tree import module_label, parent_path, unnumbered

MOST_ROWS = 8
_NOISE = 50  # a change this many times smaller than the largest explains nothing


class Mover(NamedTuple):
    label: str
    before: int
    after: int

    @property
    def growth(self) -> int:
        return self.after - self.before

    def cells(self) -> tuple[str, str, str]:
        figures = told_apart(self.before or None, self.after or None)
        return *figures, change(self.before, self.after or None)


def movers(
    before: Entry,
    after: Entry,
    which: str,
    matmul: bool,
    within: Callable[[str], bool] = lambda path: True,
) -> list[Mover]:
    """Changes in modules' own work, largest first, with repeated layers folded."""
    before, after = at_one_depth(before, after)
    groups: dict[str, tuple[dict[str, int], dict[str, int]]] = defaultdict(lambda: ({}, {}))
    for side, entry in enumerate((before, after)):
        for path, figure in entry.own(which, matmul).items():
            if figure and within(path):
                groups[unnumbered(path)][side][path] = figure
    parents = _parents(before) | _parents(after)
    found = [row for old, new in groups.values() for row in _rows(old, new, parents)]
    found.sort(key=lambda row: (-abs(row.growth), natural(row.label)))
    largest = {row.growth > 0: abs(row.growth) for row in reversed(found)}
    return [row for row in found if abs(row.growth) * _NOISE >= largest[row.growth > 0]]


def _rows(old: dict[str, int], new: dict[str, int], parents: set[str]) -> Iterator[Mover]:
    if sum(old.values()) == sum(new.values()):
        return  # work only moved between repeats, as routing moves it between experts
    pairs = _paired(old, new)
    alike = defaultdict(list)  # repeats fold only if they changed alike
    for path, (before, after) in pairs.items():
        alike[change(before, after)].append(path)
    for label, paths in (row for similar in alike.values() for row in folded(similar)):
        before, after = map(sum, zip(*(pairs[path] for path in paths), strict=True))
        if before != after:
            yield Mover(_label(label, paths, parents), before, after)


def _paired(old: Mapping[str, int], new: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    """Figures before and after by path, without modules that are the same or only renumbered."""
    old_left = {p: old[p] for p in sorted(old, key=natural) if old[p] != new.get(p)}
    new_left = {p: new[p] for p in sorted(new, key=natural) if new[p] != old.get(p)}
    if old.keys() != new.keys():
        by_figure = defaultdict(list)
        for path, figure in reversed(old_left.items()):
            by_figure[figure].append(path)
        for path, figure in list(new_left.items()):
            if by_figure[figure]:
                del old_left[by_figure[figure].pop()], new_left[path]
    gone = [path for path in reversed(old_left) if path not in new_left]
    pairs = {}
    for path, figure in new_left.items():
        earlier = path if path in old_left else gone.pop() if gone else None
        pairs[path] = (0 if earlier is None else old_left[earlier]), figure
    return pairs | {path: (old_left[path], 0) for path in gone}


def _parents(entry: Entry) -> set[str]:
    return {parent_path(path) for path in entry.modules if path}


def _label(label: str, paths: Sequence[str], parents: set[str]) -> str:
    return module_label(label) + (" (own)" if parents.issuperset(paths) else "")


def change_table(rows: Sequence[Mover]) -> list[str]:
    cells = [(row.label, *row.cells()) for row in rows]
    return table(("module", "baseline", "now", "change"), cells)


def dearest_table(entry: Entry, which: str, matmul: bool) -> list[str]:
    own = {path: figure for path, figure in entry.own(which, matmul).items() if figure}
    parents = _parents(entry)
    return share_table(which, own, lambda label, paths: _label(label, paths, parents))


def share_table(
    heading: str,
    figures: Mapping[str, int],
    label_of: Callable[[str, Sequence[str]], str] = lambda label, paths: module_label(label),
) -> list[str]:
    rows = [
        (label_of(label, paths), sum(figures[path] for path in paths))
        for label, paths in folded(figures)
    ]
    whole = sum(figures.values())
    rows.sort(key=lambda row: -row[1])
    cells = [(label, rounded(figure), f"{figure / whole:.1%}") for label, figure in rows]
    return table(("module", heading, "share"), cells)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    shown = [(printable(row[0]), *row[1:]) for row in rows[:MOST_ROWS]]
    more = [f"  and {len(rows) - MOST_ROWS} more"] if len(rows) > MOST_ROWS else []
    return [*columns([headings, *shown]), *more]

"""The deepest modules that explain a figure, or a change in it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_flops.baseline.entry import Entry
from pytest_flops.baseline.figures import WHOLE_MODEL_ONLY, figure_label
from pytest_flops.baseline.released import without_wrappers
from pytest_flops.common.folding import folded
from pytest_flops.common.text import (
    columns,
    first_few,
    natural,
    percent_change,
    printable,
    rounded_bytes,
)
from pytest_flops.gate.amounts import spelt, spelt_pair
from pytest_flops.model.quantities import Combination, quantity_of
from pytest_flops.model.tree import Tree, module_label, parent_path, unnumbered

MOST_ROWS = 8
MOST_NAMED = 4
_NOISE = 50  # A change that is this many times smaller than the largest one is not listed.


class ModuleChange(NamedTuple):
    """How one figure changed in a module's own work, or in that of repeats that changed alike."""

    name: str  # This is the figure's name.
    label: str
    paths: Sequence[str]
    before: int
    after: int

    @property
    def growth(self) -> int:
        return self.after - self.before

    def cells(self) -> tuple[str, str, str]:
        figures = spelt_pair(self.name, self.before or None, self.after or None)
        return *figures, percent_change(self.before, self.after or None)


def aligned(before: Entry, after: Entry) -> tuple[Entry, Entry]:
    """Reduce both entries to the paths, the depth and the quantities that they have in common."""
    before = without_wrappers(before, after)
    known = before.comparable & after.comparable
    patterns = before.summed_patterns | after.summed_patterns
    return (
        before.down_to(after.depth).narrowed(known).summed(patterns),
        after.down_to(before.depth).narrowed(known).summed(patterns),
    )


def module_changes(
    before: Entry, after: Entry, name: str, within: Callable[[str], bool] = lambda path: True
) -> list[ModuleChange]:
    """List the changes between aligned entries, largest first, with repeated layers folded."""
    if name in WHOLE_MODEL_ONLY:
        return []
    groups: dict[str, tuple[dict[str, int], dict[str, int]]] = defaultdict(lambda: ({}, {}))
    for side, entry in enumerate((before, after)):
        for path, figure in entry.own(name).items():
            if within(path):
                groups[unnumbered(path)][side][path] = figure
    parents = _parents([*before.modules, *after.modules])
    found = [row for old, new in groups.values() for row in _rows(name, old, new, parents)]
    found.sort(key=lambda row: (-abs(row.growth), natural(row.label)))
    largest = {row.growth > 0: abs(row.growth) for row in reversed(found)}
    return [row for row in found if abs(row.growth) * _NOISE >= largest[row.growth > 0]]


def _rows(
    name: str, old: dict[str, int], new: dict[str, int], parents: set[str]
) -> Iterator[ModuleChange]:
    if sum(old.values()) == sum(new.values()):
        return  # Work only moved between repeats, as routing moves it between experts.
    pairs = _paired(old, new)
    alike = defaultdict(list)  # Repeats share a row only if they changed alike.
    for path, (before, after) in pairs.items():
        alike[percent_change(before, after)].append(path)
    for label, paths in (row for similar in alike.values() for row in folded(similar)):
        before, after = map(sum, zip(*(pairs[path] for path in paths), strict=True))
        if before != after:
            yield ModuleChange(name, _own_label(label, paths, parents), paths, before, after)


def _paired(old: Mapping[str, int], new: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    """Pair the figures by path, leaving out modules that are the same or only renumbered."""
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


def _parents(paths: Iterable[str]) -> set[str]:
    return {parent_path(path) for path in paths if path}


def _own_label(label: str, paths: Sequence[str], parents: set[str]) -> str:
    return module_label(label) + (" (own)" if parents.issuperset(paths) else "")


def ancestors(path: str) -> Iterator[str]:
    while path:
        path = parent_path(path)
        yield path


def named(paths: Collection[str]) -> str:
    """Name these modules, for use in a sentence."""
    return first_few([module_label(label) for label, _ in folded(paths)], MOST_NAMED)


def change_table(rows: Sequence[ModuleChange], heading: str = "module") -> list[str]:
    cells = [(row.label, *row.cells()) for row in rows]
    return table((printable(heading), "baseline", "now", "change"), cells)


def largest_shares(tree: Tree, name: str) -> list[str]:
    """Return the lines that show where most of a count's figure comes from."""
    if quantity_of(name).combination is Combination.PEAK:
        return peak_lines(tree) if name in ("peak_bytes", "reserved_bytes") else []
    figures = _own_figures(tree, name)
    parents, whole = _parents(tree.nodes), sum(figures.values())
    rows = [
        (_own_label(label, paths, parents), sum(figures[path] for path in paths))
        for label, paths in folded(figures)
    ]
    rows.sort(key=lambda row: -row[1])
    cells = [(label, spelt(name, figure), f"{figure / whole:.1%}") for label, figure in rows]
    return table(("module", figure_label(name), "share"), cells)


def _own_figures(tree: Tree, name: str) -> Counter[str]:
    if quantity_of(name).combination is Combination.SUM:
        return +Counter({path: node.own.get(name, 0) for path, node in tree.nodes.items()})
    figures: Counter[str] = Counter()
    seen = set()  # A tied weight is listed under its first holder.
    for path, node in tree.nodes.items():
        for identity, weight in node.weights.items():
            if identity not in seen:
                seen.add(identity)
                figures[path] += weight.get(name, 0)
    return +figures


def peak_lines(tree: Tree) -> list[str]:
    if tree.peak is None:
        return []
    return [f"  The peak is {peak_place(tree.peak.module, tree.peak.phase, tree.peak.by_kind)}."]


def peak_place(module: str, phase: str, by_kind: Mapping[str, int]) -> str:
    kinds = sorted((item for item in by_kind.items() if item[1]), key=lambda item: -item[1])
    alive = ", ".join(f"{kind} {rounded_bytes(size)}" for kind, size in kinds)
    return f"in the {phase} pass of {module_label(module)}" + (f": {alive}" if alive else "")


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    shown = [(printable(row[0]), *row[1:]) for row in rows[:MOST_ROWS]]
    more = [f"  and {len(rows) - MOST_ROWS} more"] if len(rows) > MOST_ROWS else []
    return [*columns([headings, *shown]), *more]

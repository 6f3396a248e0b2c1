"""What a baseline records of one measurement."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_flops.baseline.figures import (
    ALWAYS_RECORDED,
    RECORDED,
    UNCOUNTED,
    WHOLE_MODEL_ONLY,
    public_name,
)
from pytest_flops.baseline.routing import Routing, checksum
from pytest_flops.common.folding import folded
from pytest_flops.costs.formulas import RULES_VERSION
from pytest_flops.devices import Device
from pytest_flops.model.quantities import PASSES, QUANTITIES, quantity_of
from pytest_flops.model.tree import Tree, parent_path, path_depth, unnumbered

# An entry with more modules and lines than these records unequal repeats as one sum.
_MANY_MODULES = 1000
_MANY_LINES = 140
_FEW_LINES = 8  # Repeats that fold into this many lines or fewer are never summed.
_RULES_WITH_UNCOUNTED = 3  # Earlier versions of the counting rules left uncounted calls unrecorded.


@dataclass(frozen=True, slots=True)
class Line:
    """One module's figures, its children's included. Those that are 0 are left out."""

    kind: str
    figures: Mapping[str, int]
    # A line that adds up repeats says how many here, and its path has `*` in place of numbers.
    sum_of: int = 0

    def __hash__(self) -> int:
        return hash((self.kind, frozenset(self.figures.items())))

    def __getitem__(self, name: str) -> int:
        return self.figures.get(name, 0)

    def parts(self, name: str) -> dict[str, int]:
        """Return the figures for the parts of a split quantity, such as each dtype."""
        prefix, figures = f"{name}.", sorted(self.figures.items())
        return {key.removeprefix(prefix): n for key, n in figures if key.startswith(prefix)}

    @property
    def has_flops(self) -> bool:
        return any(self[which] for which in PASSES)


@dataclass(frozen=True)
class Entry:
    """The figures of one measurement, and the circumstances in which they were counted."""

    inputs: tuple[tuple[int, ...], ...]
    training: bool | None
    rules: int
    libraries: Mapping[str, str]
    reads_values: bool
    depth: int | None
    modules: Mapping[str, Line]
    known: frozenset[str]  # The entry has figures for these quantities.
    # These quantities were tracked, but the count could not know them.
    unknown: frozenset[str] = frozenset()
    input_dtypes: tuple[str, ...] | None = None
    routing: Routing | None = None
    device: str | None = None  # This is the named device, with the figures that the user changed.
    # This checksum of the device's constants tells whether two entries' times can be compared.
    estimate: str | None = None

    @classmethod
    def of(
        cls, tree: Tree, track: Collection[str] | None = None, depth: int | None = None
    ) -> Entry:
        tracked = {
            name
            for name in RECORDED
            if track is None or name in ALWAYS_RECORDED or public_name(name) in track
            if tree.device is not None or not QUANTITIES[name].needs_device
        }
        # Uncounted calls stand in for FLOPs, so they are recorded whatever the marker tracks.
        tracked = (
            tracked | UNCOUNTED if "uncounted_calls" in tree.root.whole else tracked - UNCOUNTED
        )
        known = frozenset(filter(tree.is_known, tracked))
        root = Line(tree.root.kind, _among(tree.root.whole, known))
        in_modules = known - WHOLE_MODEL_ONLY
        modules = {
            path: Line(node.kind, figures)
            for path, node in tree.nodes.items()
            if path and (figures := _among(node.whole, in_modules))
        }
        entry = cls(
            inputs=tuple(tuple(map(int, spec.shape)) for spec in tree.arguments),
            training=tree.training,
            rules=RULES_VERSION,
            libraries=dict(tree.libraries),
            reads_values=tree.reads_values,
            depth=None,
            modules={"": root, **modules},
            known=known,
            unknown=frozenset(tracked - known),
            input_dtypes=tuple(spec.dtype for spec in tree.arguments),
            routing=Routing.of(tree),
            device=None if tree.device is None else _spelt(tree.device),
            estimate=None if tree.device is None else _estimate(tree.device),
        ).down_to(depth)
        return entry.summed(_too_varied(entry.modules))

    @property
    def root(self) -> Line:
        return self.modules[""]

    @property
    def passes(self) -> tuple[str, ...]:
        return tuple(which for which in PASSES if which in self.known)

    @property
    def is_from_format_1(self) -> bool:
        """An entry of format 1 stays as it is when other tests move its file to a newer format."""
        return self.input_dtypes is None

    @property
    def comparable(self) -> frozenset[str]:
        """These are the known quantities, and those that the entry omits because they are 0."""
        is_recent = self.rules >= _RULES_WITH_UNCOUNTED and not self.is_from_format_1
        return self.known | UNCOUNTED if is_recent else self.known

    @functools.cached_property
    def summed_patterns(self) -> frozenset[str]:
        return frozenset(path for path, line in self.modules.items() if line.sum_of)

    def figure(self, name: str) -> int | None:
        """Return the whole model's figure, or None if the entry has none."""
        return self.root[name] if quantity_of(name).name in self.known else None

    def own(self, name: str) -> dict[str, int]:
        """Return each module's figure less those of its recorded children, where any is left."""
        # Where children are summed, their parents' own work is known only for all of them together.
        merged = {*self.summed_patterns, *map(parent_path, self.summed_patterns)}

        def place(path: str) -> str:
            return pattern if merged and (pattern := unnumbered(path)) in merged else path

        own: Counter[str] = Counter()
        for path, line in self.modules.items():
            if figure := line[name]:
                own[place(path)] += figure
                if path:
                    own[place(parent_path(path))] -= figure
        return +own

    def down_to(self, depth: int | None) -> Entry:
        if depth is None or (self.depth is not None and self.depth <= depth):
            return self
        kept = {path: line for path, line in self.modules.items() if path_depth(path) <= depth}
        return replace(self, depth=int(depth), modules=kept)

    def narrowed(self, known: frozenset[str]) -> Entry:
        """Return this entry with only the given quantities."""
        if known >= self.known:
            return replace(self, known=known)
        modules = {
            path: replace(line, figures=figures)
            for path, line in self.modules.items()
            if (figures := _among(line.figures, known)) or not path
        }
        return replace(self, modules=modules, known=known)

    def summed(self, patterns: Collection[str]) -> Entry:
        """Return this entry with one line for each pattern's repeats of its commonest class."""
        wanted = set(patterns) - self.summed_patterns
        if not wanted:
            return self
        repeats: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for path, line in self.modules.items():
            if (pattern := unnumbered(path)) in wanted:
                repeats[pattern][line.kind].append(path)
        modules = dict(self.modules)
        for pattern, by_kind in repeats.items():
            kind, paths = max(by_kind.items(), key=lambda item: (len(item[1]), item[0]))
            figures: Counter[str] = Counter()
            for path in paths:
                figures.update(modules.pop(path).figures)
            modules[pattern] = Line(kind, dict(figures), len(paths))
        return replace(self, modules=modules)


def _spelt(device: Device) -> str:
    return ", ".join([device.name, *(f"{name}={n}" for name, n in device.changes.items())])


def _estimate(device: Device) -> str:
    return checksum([repr((RULES_VERSION, vars(device), device.calibration))])


def folded_lines(modules: Mapping[str, Line]) -> dict[str, Line]:
    """Return the lines with one label for each run of equal siblings."""
    equal = defaultdict(list)
    for path, line in modules.items():
        equal[line].append(path)
    return {label: line for line, paths in equal.items() for label, _ in folded(paths)}


def _among(figures: Mapping[str, int], quantities: Collection[str]) -> dict[str, int]:
    return {
        name: figure
        for name, figure in figures.items()
        if figure and (name in quantities or name.partition(".")[0] in quantities)
    }


def _too_varied(modules: Mapping[str, Line]) -> list[str]:
    """Return the patterns of a large model's repeats that all differ, as routed experts do."""
    if len(modules) <= _MANY_MODULES:
        return []
    repeats: dict[str, dict[str, Line]] = defaultdict(dict)
    for path, line in modules.items():
        repeats[unnumbered(path)][path] = line
    lengths = Counter({pattern: len(folded_lines(lines)) for pattern, lines in repeats.items()})
    total, chosen = lengths.total(), []
    for pattern, length in lengths.most_common():
        if total > _MANY_LINES and length > _FEW_LINES:
            chosen.append(pattern)
            total -= length - 1
    return chosen


class Key(NamedTuple):
    """Which measurement of a test file an entry is for."""

    test: str  # This is the test's name within its file.
    name: str  # This is the measurement's name.


Entries = dict[Key, Entry]

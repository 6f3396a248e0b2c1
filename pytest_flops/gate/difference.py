"""Two entries side by side, in exact arithmetic."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from pytest_flops.baseline.entry import Entry
from pytest_flops.baseline.figures import PROGRAM_OF, RECORDED, figure_label, is_matmul_part
from pytest_flops.common.text import first_few, percent, percent_change
from pytest_flops.gate.amounts import spelt_pair
from pytest_flops.gate.attribution import MOST_NAMED, ModuleChange, aligned, module_changes
from pytest_flops.model.quantities import QUANTITIES, Unit, quantity_of
from pytest_flops.model.spec import value_bits


class Shift(NamedTuple):
    """Matrix products that went from one dtype to another."""

    source: str
    target: str
    flops: int


class Difference:
    """A baseline's entry and a later one, reduced to what they can be compared by."""

    def __init__(self, before: Entry, after: Entry, tolerance: Fraction = Fraction(0)) -> None:
        self.before, self.after = aligned(before, after)
        self.tolerance = tolerance
        self._changes: dict[str, list[ModuleChange]] = {}

    def has(self, *names: str) -> bool:
        return all(quantity_of(name).name in self.before.known for name in names)

    def figures(self, name: str) -> tuple[int, int]:
        return self.before.root[name], self.after.root[name]

    def growth(self, name: str) -> int:
        return self.after.root[name] - self.before.root[name]

    def allowed(self, name: str) -> Fraction:
        """How far a figure may move. Calls are few, and each new one matters."""
        is_exact = quantity_of(name).unit is Unit.CALLS
        return Fraction(0) if is_exact else self.before.root[name] * self.tolerance

    def grew(self, name: str) -> bool:
        return self.growth(name) > self.allowed(name)

    def fell(self, name: str) -> bool:
        return -self.growth(name) > self.allowed(name)

    def is_steady(self, name: str) -> bool:
        return abs(self.growth(name)) <= self.allowed(name)

    def modules(self, name: str) -> list[ModuleChange]:
        if name not in self._changes:
            self._changes[name] = module_changes(self.before, self.after, name)
        return self._changes[name]

    def modules_behind(self, name: str) -> list[ModuleChange]:
        """Those whose figure moved the same way as the whole model's."""
        return [row for row in self.modules(name) if (row.growth > 0) == (self.growth(name) > 0)]

    def sentence(self, name: str, subject: str = "", figures: tuple[int, int] | None = None) -> str:
        """`forward grew 8.21 G -> 8.90 G (+8.4%, tolerance 2%)`."""
        was, now = figures or self.figures(name)
        verb = "grew" if now > was else "dropped"
        text = f"{subject or figure_label(name)} {verb} {' -> '.join(spelt_pair(name, was, now))}"
        if not was or quantity_of(name).unit is Unit.CALLS:
            return text
        step = percent_change(was, now, self.tolerance)
        return f"{text} ({step}, tolerance {percent(self.tolerance)})"

    @functools.cached_property
    def names(self) -> list[str]:
        return shown_figures(self.before, self.after)

    def shift(self, name: str, to_wider: bool) -> Shift | None:
        """FLOPs that some dtypes lost and wider (or narrower) ones gained, past the tolerance."""
        dtypes = self.before.root.parts(name) | self.after.root.parts(name)
        growth = {dtype: self.growth(f"{name}.{dtype}") for dtype in dtypes}
        shifts = []
        for bits in sorted(set(map(value_bits, dtypes)))[1:]:
            targets = {d: n for d, n in growth.items() if (value_bits(d) >= bits) == to_wider}
            sources = {d: -n for d, n in growth.items() if d not in targets}
            source, target = (max(side, key=side.__getitem__) for side in (sources, targets))
            shifts.append(Shift(source, target, min(sum(sources.values()), sum(targets.values()))))
        largest = max(shifts, key=lambda shift: shift.flops, default=None)
        return largest if largest and largest.flops > self.allowed(name) else None


def shown_quantities(*entries: Entry) -> list[str]:
    """The quantities that reports show. One device's FLOPs are left out if they are all of them."""
    return [
        name
        for name in RECORDED
        if not is_matmul_part(name)
        and any(
            name in entry.known
            and (name not in PROGRAM_OF or entry.root[name] != entry.root[PROGRAM_OF[name]])
            for entry in entries
        )
    ]


def shown_figures(*entries: Entry) -> list[str]:
    """The same, with its parts in the place of each split quantity."""
    names = []
    for name in shown_quantities(*entries):
        parts = sorted({part for entry in entries for part in entry.root.parts(name)})
        names += [f"{name}.{part}" for part in parts] if QUANTITIES[name].is_split else [name]
    return names


def differences_in_setting(before: Entry, after: Entry) -> Iterator[str]:
    if before.inputs != after.inputs:
        pairs = itertools.zip_longest(before.inputs, after.inputs, fillvalue="none")
        changed = first_few([f"{was} -> {now}" for was, now in pairs if was != now], MOST_NAMED)
        yield f"the input shapes differ from the baseline's: {changed}"
    if before.training != after.training and None not in (before.training, after.training):
        was, now = ("train" if entry.training else "eval" for entry in (before, after))
        yield f"the model is in {now} mode, and the baseline was recorded in {was} mode"
    if before.passes != after.passes:
        was, now = (" and ".join(entry.passes) for entry in (before, after))
        yield f"the counted passes differ: the baseline has {was}, and this count has {now}"


def changed_dtypes(before: Entry, after: Entry) -> list[tuple[str, str]]:
    """Each change among the inputs' dtypes, once."""
    pairs = zip(before.input_dtypes or (), after.input_dtypes or (), strict=False)
    return list(dict.fromkeys((was, now) for was, now in pairs if was != now))


def upgrades(before: Entry, after: Entry) -> list[str]:
    return [
        f"{name} {version} -> {after.libraries[name]}"
        for name, version in before.libraries.items()
        if after.libraries.get(name, version) != version
    ]

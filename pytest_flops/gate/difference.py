"""Two entries side by side, in exact arithmetic."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

from pytest_flops.baseline.entry import Entry
from pytest_flops.baseline.figures import PROGRAM_OF, RECORDED, figure_label, is_matmul_part
from pytest_flops.common.text import first_few, percent, percent_change
from pytest_flops.gate.amounts import spelt_pair
from pytest_flops.gate.attribution import MOST_NAMED, ModuleChange, aligned, module_changes
from pytest_flops.gate.tolerances import Tolerances, tolerance_of
from pytest_flops.model.quantities import QUANTITIES, Unit, flops_name, quantity_of
from pytest_flops.model.spec import value_bits

_NEARLY_NOTHING = Fraction(1, 100)  # A figure below this share of the whole step hardly matters.
_TINY_LEAK = Fraction(1, 1000)  # A step may retain this share of its peak, as for a logged loss.
_Item = TypeVar("_Item")


def precision(dtype: str) -> int:
    """Return the bits of a product's factors. TF32 is stored in 32 bits, and uses 19 of them."""
    return 19 if dtype == "tf32" else value_bits(dtype)


# The parts of these quantities are better or worse. A higher rank is slower.
RANKS: dict[str, Callable[[str], int]] = {
    "matmul_by_dtype": precision,
    "attention_kernels": lambda kernel: {"efficient": 1, "math": 2}.get(kernel, 0),
}


class Shift(NamedTuple):
    """Products that went from one dtype to another, or attention that went to another kernel."""

    source: str
    target: str
    amount: int


class Difference:
    """A baseline's entry and a later one, reduced to what they can be compared by.

    `step` has all the whole model's figures of the later count, whatever the entries track.
    """

    def __init__(
        self,
        before: Entry,
        after: Entry,
        tolerances: Tolerances | None = None,
        step: Mapping[str, int] | None = None,
    ) -> None:
        self.before, self.after = aligned(before, after)
        self._tolerances, self._step = tolerances or {}, step or {}
        self._changes: dict[str, list[ModuleChange]] = {}

    def has(self, *names: str) -> bool:
        return all(quantity_of(name).name in self.before.known for name in names)

    def figures(self, name: str) -> tuple[int, int]:
        return self.before.root[name], self.after.root[name]

    def growth(self, name: str) -> int:
        return self.after.root[name] - self.before.root[name]

    def tolerance(self, name: str) -> Fraction:
        return tolerance_of(name, self._tolerances)

    def allowed(self, name: str) -> Fraction:
        """Return how far a figure may move. Growth from nearly nothing is judged by the step."""
        was, unit = self.before.root[name], quantity_of(name).unit
        tolerance, peak = self.tolerance(name), self._step.get("peak_bytes", 0)
        if name == "retained_bytes":
            return max(was * tolerance, peak * _TINY_LEAK)
        if unit is Unit.BYTES:
            # A test with a small batch has few activations beside its weights, and they matter
            # all the same. So bytes get far less room than FLOPs do.
            return tolerance * max(Fraction(was), peak * _NEARLY_NOTHING)
        whole = self._step.get(flops_name("total", per_device=name in PROGRAM_OF), 0)
        is_small = unit is Unit.FLOPS and was < whole * _NEARLY_NOTHING
        is_pass = name.endswith(("backward", "recompute"))
        return tolerance * (whole if is_small and is_pass else was)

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
        """Return the modules whose figure moved the same way as the whole model's."""
        return [row for row in self.modules(name) if (row.growth > 0) == (self.growth(name) > 0)]

    def sentence(
        self,
        name: str,
        subject: str = "",
        figures: tuple[int, int] | None = None,
        is_held: bool = True,
    ) -> str:
        """Return text like `forward grew 8.21 G -> 8.90 G (+8.4%, tolerance 2%)`."""
        (was, now), tolerance = figures or self.figures(name), self.tolerance(name)
        verb = "grew" if now > was else "dropped"
        text = f"{subject or figure_label(name)} {verb} {' -> '.join(spelt_pair(name, was, now))}"
        if not was or (quantity_of(name).unit is Unit.CALLS and not tolerance):
            return text
        if not is_held:
            return f"{text} ({percent_change(was, now)})"
        return f"{text} ({percent_change(was, now, tolerance)}, tolerance {percent(tolerance)})"

    @functools.cached_property
    def names(self) -> list[str]:
        return shown_figures(self.before, self.after)

    def shift(self, name: str, to_worse: bool) -> Shift | None:
        """Find what some parts of a quantity lost and slower (or faster) ones gained."""
        parts, rank = self.before.root.parts(name) | self.after.root.parts(name), RANKS[name]
        growth = {part: self.growth(f"{name}.{part}") for part in parts}
        shifts = []
        for least in sorted(set(map(rank, parts)))[1:]:
            targets = {part: n for part, n in growth.items() if (rank(part) >= least) == to_worse}
            sources = {part: -n for part, n in growth.items() if part not in targets}
            source, target = (max(side, key=side.__getitem__) for side in (sources, targets))
            shifts.append(Shift(source, target, min(sum(sources.values()), sum(targets.values()))))
        largest = max(shifts, key=lambda shift: shift.amount, default=None)
        return largest if largest and largest.amount > self.allowed(name) else None


def shown_quantities(*entries: Entry) -> list[str]:
    """Return the quantities that reports show. `per_device` is shown only for sharded work."""
    return [
        name
        for name in RECORDED
        if not is_matmul_part(name)
        and name != "slowdowns"
        and any(
            name in entry.known
            and (name not in PROGRAM_OF or entry.root[name] != entry.root[PROGRAM_OF[name]])
            for entry in entries
        )
    ]


def shown_figures(*entries: Entry) -> list[str]:
    """Return the shown quantities, with each split one replaced by its parts."""
    names = []
    for name in shown_quantities(*entries):
        parts = sorted({part for entry in entries for part in entry.root.parts(name)})
        names += [f"{name}.{part}" for part in parts] if is_shown_in_parts(name) else [name]
    return names


def is_shown_in_parts(name: str) -> bool:
    """The parts of `seconds` only say what bounds it, so it is shown and held as a whole."""
    return name in QUANTITIES and QUANTITIES[name].is_split and name != "seconds"


def _unmatched(items: Sequence[_Item], others: Sequence[_Item]) -> list[_Item]:
    """Order is ignored, since naming arguments or reordering a batch's keys changes it."""
    return list((Counter(items) - Counter(others)).elements())


def differences_in_setting(before: Entry, after: Entry) -> Iterator[str]:
    if before.device != after.device:
        was, now = (entry.device or "no named device" for entry in (before, after))
        yield f"the device differs: the baseline is for {was}, and this count is for {now}"
    gone, new = _unmatched(before.inputs, after.inputs), _unmatched(after.inputs, before.inputs)
    if gone or new:
        pairs = itertools.zip_longest(gone, new, fillvalue="none")
        changed = first_few([f"{was} -> {now}" for was, now in pairs], MOST_NAMED)
        yield f"the input shapes differ from the baseline's: {changed}"
    if before.training != after.training and None not in (before.training, after.training):
        was, now = ("train" if entry.training else "eval" for entry in (before, after))
        yield f"the model is in {now} mode, and the baseline was recorded in {was} mode"
    if before.passes != after.passes:
        was, now = (" and ".join(entry.passes) for entry in (before, after))
        yield f"the counted passes differ: the baseline has {was}, and this count has {now}"


def changed_dtypes(before: Entry, after: Entry) -> list[tuple[str, str]]:
    """Return each change among the inputs' dtypes, once."""
    old, new = (
        sorted(zip(entry.inputs, entry.input_dtypes or (), strict=False))
        for entry in (before, after)
    )
    pairs = zip(_unmatched(old, new), _unmatched(new, old), strict=False)
    return list(dict.fromkeys((was, now) for (_, was), (_, now) in pairs if was != now))


def upgrades(before: Entry, after: Entry) -> list[str]:
    return [
        f"{name} {version} -> {after.libraries[name]}"
        for name, version in before.libraries.items()
        if after.libraries.get(name, version) != version
    ]

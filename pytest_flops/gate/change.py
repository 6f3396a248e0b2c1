"""One measurement before and after, as a reviewer sees it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from pytest_flops.baseline.entry import Entry
from pytest_flops.common.text import percent_change
from pytest_flops.gate.amounts import spelt, spelt_pair
from pytest_flops.gate.attribution import ModuleChange
from pytest_flops.gate.comparison import unrecorded
from pytest_flops.gate.difference import (
    Difference,
    changed_dtypes,
    differences_in_setting,
    is_shown_in_parts,
    shown_quantities,
    upgrades,
)
from pytest_flops.model.options import Options

STATUSES = ("changed", "new", "removed", "same", "unrecorded")


def title(test: str, name: str) -> str:
    return test if name == Options.name else f"{test} ({name})"


@dataclass(frozen=True)
class Change:
    """A measurement's entry in a baseline and in a later count or baseline. Either may be None."""

    test: str
    name: str
    before: Entry | None
    after: Entry | None
    has_baseline: bool = True  # This is False if the marker checks ceilings alone.

    @property
    def title(self) -> str:
        return title(self.test, self.name)

    @functools.cached_property
    def difference(self) -> Difference | None:
        return Difference(self.before, self.after) if self.before and self.after else None

    @functools.cached_property
    def status(self) -> str:
        if not self.has_baseline:
            return "unrecorded"
        if self.before is None or self.after is None or self.difference is None:
            return "new" if self.before is None else "removed"
        is_same = self.difference.before.modules == self.difference.after.modules
        is_lost = not self.before.known.isdisjoint(self.after.unknown)
        is_other_setting = any(differences_in_setting(self.before, self.after))
        return "same" if is_same and not is_lost and not is_other_setting else "changed"

    @property
    def quantities(self) -> list[str]:
        return shown_quantities(*filter(None, (self.before, self.after)))

    def figures(self, name: str) -> tuple[int | None, int | None]:
        """Return the whole model's figure before and after."""
        was, now = (entry.figure(name) if entry else None for entry in (self.before, self.after))
        return was, now

    @functools.cached_property
    def moved(self) -> list[str]:
        """These are the whole model's figures that differ."""
        difference = self.difference
        return list(filter(difference.growth, difference.names)) if difference else []

    def described(self, name: str) -> str:
        """Return text like `8.21 G -> 8.90 G (+8.4%)`, or one figure if there is no other."""
        if is_shown_in_parts(name):
            entries = filter(None, (self.before, self.after))
            if parts := sorted({part for entry in entries for part in entry.root.parts(name)}):
                return ", ".join(f"{part} {self.described(f'{name}.{part}')}" for part in parts)
        was, now = self.figures(name)
        if was is not None and self.after is not None and name in self.after.unknown:
            return f"{spelt(name, was)} -> unknown"
        if was is None or now is None or was == now:
            return spelt(name, was if now is None else now)
        return f"{' -> '.join(spelt_pair(name, was, now))} ({percent_change(was, now)})"

    def summary(self) -> str:
        """Say in one line what recording `after` changes."""
        if self.before is None or self.after is None:
            return ""
        parts = []
        for name in self.moved:
            was, now = self.figures(name)
            step = percent_change(was, now) if was else f"0 -> {spelt(name, now)}"
            parts.append(f"{name} {step}")
        parts += differences_in_setting(self.before, self.after)
        if added := unrecorded(self.before, self.after):
            parts.append(f"now records {', '.join(added)}")
        # The new entry may also lack quantities, which are now untracked or unknown.
        if lost := unrecorded(self.after, self.before):
            parts.append(f"no longer records {', '.join(lost)}")
        return ", ".join(parts) or ("only modules differ" if self.status == "changed" else "")

    def rank(self) -> tuple[int, float]:
        """Sort the largest changes first, and then what is new, removed and the same."""
        pairs = map(self.figures, self.moved)
        shares = [abs((now or 0) - was) / was if was else 1 for was, now in pairs]
        return STATUSES.index(self.status), -max(shares, default=0)

    def modules(self, name: str) -> list[ModuleChange]:
        difference = self.difference
        return difference.modules(name) if difference and difference.has(name) else []

    def remarks(self) -> list[str]:
        """Say what differs besides the figures."""
        if self.before is None or self.after is None:
            return []
        remarks = list(differences_in_setting(self.before, self.after))
        if dtypes := changed_dtypes(self.before, self.after):
            remarks.append(f"other input dtypes: {', '.join(map(' -> '.join, dtypes))}")
        if lost := unrecorded(self.after, self.before):
            remarks.append(f"no longer recorded: {', '.join(lost)}")
        versions = upgrades(self.before, self.after)
        if self.before.rules != self.after.rules:
            versions.append(f"counting rules {self.before.rules} -> {self.after.rules}")
        if self.before.device == self.after.device and self.before.estimate != self.after.estimate:
            versions.append("the estimate of time")
        return remarks + ([f"other versions: {', '.join(versions)}"] if versions else [])

"""One measurement before and after, as a reviewer sees it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_flops.baseline.entry import PASSES, Entry, at_one_depth
from pytest_flops.common.text import change, rounded, told_apart
from pytest_flops.gate.comparison import differences_in_setting, upgrades
from pytest_flops.gate.findings import Finding
from pytest_flops.gate.movers import Mover, movers
from pytest_flops.model.options import Options

STATUSES = ("changed", "new", "removed", "same", "unrecorded")


def title(test: str, name: str) -> str:
    return test if name == Options.name else f"{test} ({name})"


@dataclass(frozen=True)
class Change:
    test: str
    name: str
    before: Entry | None
    after: Entry | None
    has_baseline: bool = True  # False if its marker checks ceilings alone

    @property
    def title(self) -> str:
        return title(self.test, self.name)

    @functools.cached_property
    def status(self) -> str:
        if not self.has_baseline:
            return "unrecorded"
        if self.before is None or self.after is None:
            return "new" if self.before is None else "removed"
        before, after = at_one_depth(self.before, self.after)
        is_same = (before.modules, before.params) == (after.modules, after.params)
        return "same" if is_same and not any(differences_in_setting(before, after)) else "changed"

    def figures(self, which: str) -> tuple[int | None, int | None]:
        """Forward, backward or params, before and after."""
        before, after = (
            None if entry is None else getattr(entry if which == "params" else entry.root, which)
            for entry in (self.before, self.after)
        )
        return before, after

    def described(self, which: str) -> str:
        was, now = self.figures(which)
        if self.before is None or self.after is None or was == now:
            return rounded(was if now is None else now)
        return f"{' -> '.join(told_apart(was, now))} ({change(was, now)})"

    def rank(self) -> tuple[int, float]:
        """Changes first, the largest leading; then what is new, removed and the same."""
        pairs = [self.figures(which) for which in PASSES]
        shares = [abs((now or 0) - was) / was for was, now in pairs if was and self.after]
        return STATUSES.index(self.status), -max(shares, default=0)

    def movers(self, which: str) -> list[Mover]:
        if self.before is None or self.after is None or None in self.figures(which):
            return []
        return movers(self.before, self.after, which, matmul=False)

    def remarks(self) -> list[str]:
        if self.before is None or self.after is None:
            return []
        versions = upgrades(self.before, self.after)
        if self.before.rules != self.after.rules:
            versions.append(f"counting rules {self.before.rules} -> {self.after.rules}")
        recorded = [f"other versions: {', '.join(versions)}"] if versions else []
        return [*differences_in_setting(self.before, self.after), *recorded]


class Result(NamedTuple):
    """A measurement of a test run."""

    change: Change
    document: dict[str, Any]  # as `Report.to_dict` gives it
    findings: list[Finding]
    has_failed: bool

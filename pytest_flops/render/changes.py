"""Changes as plain text, and the order that every report gives them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pytest_flops.baseline.figures import ALWAYS_RECORDED, public_name
from pytest_flops.common.text import plural, printable
from pytest_flops.gate.attribution import ModuleChange, change_table
from pytest_flops.gate.change import STATUSES, Change
from pytest_flops.gate.findings import Finding
from pytest_flops.model.quantities import PASSES, quantity_of
from pytest_flops.render.document import Document

ESTIMATES = ("seconds", "reserved_bytes")
_WORDS = {"same": "unchanged", "unrecorded": "without a baseline by choice"}


class Result(NamedTuple):
    """A measurement of a test run."""

    change: Change
    document: Document
    findings: list[Finding]
    has_failed: bool

    def rank(self) -> tuple[bool, tuple[int, float]]:
        """Failures sort first, and then the largest changes."""
        return not self.has_failed, self.change.rank()


def overview(changes: Sequence[Change]) -> tuple[list[Change], list[Change]]:
    """Split changes into those that a reviewer should look at, the largest first, and the rest."""
    ranked = sorted(changes, key=Change.rank)
    moved = sum(change.status not in _WORDS for change in ranked)
    return ranked[:moved], ranked[moved:]


def tally(changes: Sequence[Change], failed: int = 0) -> str:
    if not changes:
        return "No measurements."
    counts = Counter(change.status for change in changes)
    parts = [
        f"{counts[status]} {_WORDS.get(status, status)}" for status in STATUSES if counts[status]
    ]
    failures = f" {failed} failed." if failed else ""
    return f"{plural(len(changes), 'measurement')}: {', '.join(parts)}.{failures}"


def noteworthy(change: Change) -> list[str]:
    """Choose the quantities to list: the passes, the parameters, and any that changed or is new."""
    moved = {quantity_of(name).name for name in change.moved}
    return [
        name
        for name in sorted(change.quantities, key=lambda name: name != "seconds")
        if name in ALWAYS_RECORDED
        or name in moved
        or (change.difference is None and any(change.figures(name)))
    ]


def explanations(change: Change) -> dict[str, list[ModuleChange]]:
    """Find the modules behind each figure that moved, unless an earlier figure had the same."""
    explained: dict[str, list[ModuleChange]] = {}
    seen: set[str] = set()
    for name in dict.fromkeys(["seconds", *PASSES, *change.moved]):
        if name != "seconds" and public_name(name) == "seconds":
            continue  # The parts of the time would only list the same modules again.
        rows = change.modules(name)
        labels = {row.label for row in rows}
        if rows and (name in PASSES or not labels <= seen):
            explained[name] = rows
            seen |= labels
    return explained


def recorded_estimate(change: Change) -> str:
    """Word the time and the memory from two baselines alone, for when there is no count."""
    entry = change.after or change.before
    if entry is None or entry.device is None:
        return ""
    names = [name for name in ESTIMATES if name in entry.known]
    figures = ", ".join(f"{name} {change.described(name)}" for name in names)
    return f"estimates for {entry.device}: {figures}" if figures else ""


def plain(changes: Sequence[Change]) -> str:
    lines = []
    for change in overview(changes)[0]:
        lines.append(f"{printable(change.title)}: {change.status}")
        estimates = recorded_estimate(change)
        lines.extend(f"  {printable(text)}" for text in (estimates, *change.remarks()) if text)
        explained = explanations(change)
        for quantity in noteworthy(change):
            is_told = quantity in ESTIMATES
            lines += [printable(f"  {quantity} {change.described(quantity)}")] * (not is_told)
            for name, rows in explained.items():
                if quantity_of(name).name == quantity:
                    heading = "module" if name == quantity and not is_told else name
                    lines.extend(f"  {line}" for line in change_table(rows, heading))
        lines.append("")
    return "\n".join([*lines, tally(changes)]) + "\n"

"""Changes as plain text, and the order that every report gives them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pytest_flops.baseline.entry import PASSES
from pytest_flops.common.text import plural, printable
from pytest_flops.gate.change import STATUSES, Change
from pytest_flops.gate.movers import change_table

FIGURES = (*PASSES, "params")
_WORDS = {"same": "unchanged", "unrecorded": "without a baseline by choice"}


def overview(changes: Sequence[Change]) -> tuple[list[Change], list[Change]]:
    """Those that a reviewer should look at, the largest first, and the rest."""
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


def plain(changes: Sequence[Change]) -> str:
    lines = []
    for change in overview(changes)[0]:
        lines.append(f"{printable(change.title)}: {change.status}")
        lines.extend(f"  {printable(remark)}" for remark in change.remarks())
        for which in FIGURES:
            lines.append(f"  {which} {change.described(which)}")
            if which in PASSES:
                lines.extend(f"  {line}" for line in change_table(change.movers(which)))
        lines.append("")
    return "\n".join([*lines, tally(changes)]) + "\n"

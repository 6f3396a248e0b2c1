"""Figures and names as people read them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fractions import Fraction

PREFIXES = ("", "K", "M", "G", "T", "P", "E", "Z", "Y")


def rounded(amount: int | None) -> str:
    """Three significant digits: `8.21 G`."""
    if amount is None:
        return "-"
    if abs(amount) < 1000:
        return str(amount)
    scaled = Fraction(round(amount, 3 - len(str(abs(amount)))))
    power = min((len(str(abs(scaled))) - 1) // 3, len(PREFIXES) - 1)
    scaled /= 1000**power
    decimals = max(3 - len(str(int(abs(scaled)))), 0)
    return f"{float(scaled):.{decimals}f} {PREFIXES[power]}"


def told_apart(first: int | None, second: int | None) -> tuple[str, str]:
    """Two figures, rounded unless they would then look equal."""
    if first != second and rounded(first) == rounded(second):
        return f"{first:,}", f"{second:,}"
    return rounded(first), rounded(second)


def percent(share: Fraction) -> str:
    return f"{float(share * 100):.10g}%"


def change(before: int | None, after: int | None, limit: Fraction = Fraction(0)) -> str:
    """`+8.4%`, with as many digits as it takes to differ from zero and from `limit`."""
    if before == after:
        return ""
    if not before or after is None:
        return "gone" if after is None else "new"
    growth = Fraction(after - before, before) * 100
    alike = {0, limit * 100} - {abs(growth)}
    digits = next((d for d in range(1, 30) if abs(round(growth, d)) not in alike), 30)
    whole, part = divmod(round(abs(growth) * 10**digits), 10**digits)
    return f"{'+' if growth > 0 else '-'}{whole}.{part:0{digits}d}%"


def printable(text: str) -> str:
    """Users' text with no power over a terminal: control characters become escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def natural(text: str) -> tuple[list[str | tuple[int, str]], str]:
    """A sort key that puts `layers.2` before `layers.10`."""
    parts = re.split(r"([0-9]+)", text)
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)], text


def folded(paths: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Labels such as `layers.{0..5}.mlp`, each with exactly the paths that it stands for."""
    groups = {tuple(re.split(r"([0-9]+)", path)): [path] for path in sorted(paths, key=natural)}
    for position in range(max(map(len, groups), default=0) - 2, 0, -2):
        siblings: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        for parts in groups:
            is_index = position < len(parts) and _is_index(parts, position)
            key = (*parts[:position], "*", *parts[position + 1 :]) if is_index else parts
            siblings.setdefault(key, []).append(parts)
        merged = {}
        for members in siblings.values():
            parts = members[0]
            if len(members) > 1:
                numbers = _ranges([member[position] for member in members])
                parts = (*parts[:position], f"{{{numbers}}}", *parts[position + 1 :])
            merged[parts] = [path for member in members for path in groups[member]]
        groups = merged
    return [("".join(parts), members) for parts, members in groups.items()]


def _is_index(parts: Sequence[str], position: int) -> bool:
    """`layers.3` and `Dense_3` number repeats; `fc1` and `fc2` are different layers."""
    before = parts[position - 1]
    return not before or before[-1] in "._" or parts[position + 1].startswith(".")


def _ranges(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in numbers:
        if runs and len(number) < 10 and number == str(int(runs[-1][-1][-9:]) + 1):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else run[0] for run in runs)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented lines with the first column to the left and the others to the right."""
    widths = [max(len(row[index]) for row in rows) for index in range(len(rows[0]))]
    return [
        "  " + "    ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def first_few(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def plural(number: int, noun: str, nouns: str | None = None) -> str:
    return f"{number} {noun if number == 1 else nouns or noun + 's'}"

"""Figures and names as people read them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from fractions import Fraction

PREFIXES = ("", "K", "M", "G", "T", "P", "E", "Z", "Y")


def rounded(amount: int | None) -> str:
    """Spell an amount with three significant digits, such as `8.21 G`."""
    if amount is None:
        return "-"
    if abs(amount) < 1000:
        return str(amount)
    scaled = Fraction(round(amount, 3 - len(str(abs(amount)))))
    power = min((len(str(abs(scaled))) - 1) // 3, len(PREFIXES) - 1)
    scaled /= 1000**power
    decimals = max(3 - len(str(int(abs(scaled)))), 0)
    return f"{float(scaled):.{decimals}f} {PREFIXES[power]}"


def rounded_bytes(amount: int | None) -> str:
    """Spell bytes in powers of 1024 with at least three significant digits, such as `7.65 GiB`."""
    if amount is None:
        return "-"
    power = min(max(abs(amount).bit_length() - 1, 0) // 10, len(PREFIXES) - 1)
    if not power:
        return f"{amount} B"
    scaled = amount / 1024**power
    decimals = 2 if abs(scaled) < 9.995 else 1 if abs(scaled) < 99.95 else 0
    return f"{scaled:.{decimals}f} {PREFIXES[power]}iB"


def rounded_pair(
    first: int | None, second: int | None, spell: Callable[[int | None], str] = rounded
) -> tuple[str, str]:
    """Spell two figures, and round them unless they would then look equal."""
    if first != second and spell(first) == spell(second):
        return f"{first:,}", f"{second:,}"
    return spell(first), spell(second)


def percent(share: Fraction) -> str:
    return f"{float(share * 100):.10g}%"


def percent_change(before: int | None, after: int | None, limit: Fraction = Fraction(0)) -> str:
    """Spell a change as `+8.4%`, with enough digits to differ from zero and from `limit`."""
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
    """Escape the control characters in a user's text, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def natural(text: str) -> tuple[list[str | tuple[int, str]], str]:
    """Return a sort key that puts `layers.2` before `layers.10`."""
    parts = re.split(r"([0-9]+)", text)
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)], text


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return indented lines, with the first column aligned left and the others right."""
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

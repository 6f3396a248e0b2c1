"""Amounts and tolerances, read exactly as people type them and spelt as people read them."""

from __future__ import annotations

import numbers
import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from pytest_flops.common.checks import unusable
from pytest_flops.common.errors import ArgumentError
from pytest_flops.common.text import rounded, rounded_bytes, rounded_pair
from pytest_flops.model.quantities import Unit, quantity_of

_NUMBER = (
    r"(?P<number>(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+(?:_[0-9]+)*)(?:\.[0-9]*)?|\.[0-9]+)"
    r"(?P<exponent>e[+-]?[0-9]{1,2})?"
)
_SUFFIXES = {
    Unit.FLOPS: r"(?P<prefix>[kmgbtpez]?)\s*(?:flops?|(?P<macs>macs?))?",
    Unit.BYTES: r"(?:(?P<prefix>[kmgtpez])(?P<binary>i)?)?\s*(?:b|bytes?)?",
    Unit.PARAMETERS: r"(?P<prefix>[kmgbtpez]?)\s*(?:params?|parameters?)?",
    Unit.CALLS: r"(?P<prefix>k?)\s*(?:calls?)?",
    Unit.NANOSECONDS: r"(?P<time>[num\N{MICRO SIGN}]?s|min)?",
}
_EXAMPLES = {
    Unit.FLOPS: "4.2e9, '4.2G' or '2.1 GMACs'",
    Unit.BYTES: "'80 GiB', '12GB' or 1e9",
    Unit.PARAMETERS: "124e6 or '124M'",
    Unit.CALLS: "0 or 3",
    Unit.NANOSECONDS: "'350 ms', '1.2 s' or 0.35",
}
_AMOUNTS = {
    unit: re.compile(rf"{_NUMBER}\s*{suffix}", re.IGNORECASE) for unit, suffix in _SUFFIXES.items()
}
_SHARE = re.compile(_NUMBER + r"\s*(?P<percent>%?)", re.IGNORECASE)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "b": 3, "t": 4, "p": 5, "e": 6, "z": 7}
_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9}
_LONGEST_TEXT = 100


class Amount(NamedTuple):
    """A ceiling, in the unit of its quantity."""

    value: int
    is_matmul: bool = False  # The amount was given in MACs, which only matrix products have.


def parse_amount(given: object, label: str, unit: Unit = Unit.FLOPS) -> Amount:
    number, is_macs, time = _exact(given), False, "s"
    if match := _matched(_AMOUNTS[unit], given):
        found = match.groupdict()
        base, is_macs = 1024 if found.get("binary") else 1000, bool(found.get("macs"))
        number = _number(match) * base ** _POWERS[(found.get("prefix") or "").lower()]
        time = (found.get("time") or time).casefold().replace("\N{GREEK SMALL LETTER MU}", "u")
    if number is not None and unit is Unit.NANOSECONDS:
        return Amount(int(number * _NANOSECONDS[time]))
    if number is not None and (unit is not Unit.CALLS or number.denominator == 1):
        return Amount(int(number * (2 if is_macs else 1)), is_macs)
    expected = f"a number of {unit.value}, 0 or more, such as {_EXAMPLES[unit]}"
    fitting = [other for other, pattern in _AMOUNTS.items() if _matched(pattern, given)]
    if len(fitting) == 1 and fitting != [unit]:
        problem = f"that is an amount of {fitting[0].value}. Give {expected}"
    elif isinstance(given, str) and "," in given:
        problem = "a comma may only separate thousands, and decimals take a point: '4.2G'"
    else:
        raise unusable(label, given, expected)
    raise ArgumentError(f"{label}={given!r} cannot be used: {problem}.")


def spelt(name: str, figure: int | None) -> str:
    """Spell a figure in the unit of its quantity."""
    unit = quantity_of(name).unit
    if unit is Unit.CALLS and figure is not None:
        return f"{figure:,}"
    if unit is Unit.NANOSECONDS and figure is not None:
        return _rounded_time(figure)
    return rounded_bytes(figure) if unit is Unit.BYTES else rounded(figure)


def _rounded_time(nanoseconds: int) -> str:
    """Give three significant digits, as in `412 ms`."""
    amount = round(nanoseconds, 3 - len(str(abs(nanoseconds))))
    unit = next((unit for unit in ("s", "ms", "us") if abs(amount) >= _NANOSECONDS[unit]), "ns")
    scaled = amount / _NANOSECONDS[unit]
    decimals = 0 if unit == "ns" else max(3 - len(str(int(abs(scaled)))), 0)
    return f"{scaled:.{decimals}f} {unit}"


def spelt_pair(name: str, first: int | None, second: int | None) -> tuple[str, str]:
    """Spell two figures so that they look different if they are."""
    pair = rounded_pair(first, second, lambda figure: spelt(name, figure))
    if quantity_of(name).unit is Unit.NANOSECONDS and pair[0] != spelt(name, first):
        return f"{pair[0]} ns", f"{pair[1]} ns"
    return pair


def parse_tolerance(given: object, label: str = "tolerance") -> Fraction:
    share = _exact(given)
    if (match := _matched(_SHARE, given)) and "," not in match["number"]:
        if match["percent"]:
            return _number(match) / 100
        share = _number(match)
    if share is None:
        raise unusable(label, given, "a share of 0 or more, such as 0.02 or '2%'")
    if share >= 1:
        raise ArgumentError(
            f"{label}={given!r} is ambiguous. For {given} percent write '{given}%' or "
            f"{float(share / 100):g}; for more than double, write a percentage such as '150%'."
        )
    return share


def _exact(given: object) -> Fraction | None:
    """Return the number as typed: 0.03 is three hundredths, and not the float nearest to it."""
    if isinstance(given, bool) or not isinstance(given, numbers.Real | Decimal):
        return None
    try:
        number = Fraction(str(given))
    except ValueError:  # The number is NaN or infinite.
        return None
    return number if number >= 0 else None


def _matched(pattern: re.Pattern[str], given: object) -> re.Match[str] | None:
    is_text = isinstance(given, str) and len(given) <= _LONGEST_TEXT
    return pattern.fullmatch(str(given).strip()) if is_text else None


def _number(match: re.Match[str]) -> Fraction:
    return Fraction(Decimal(match["number"].replace(",", "") + (match["exponent"] or "")))

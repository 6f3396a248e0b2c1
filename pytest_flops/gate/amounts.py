"""Ceilings and tolerances as people type them, read exactly."""

from __future__ import annotations

import numbers
import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from pytest_flops.common.errors import ArgumentError

_NUMBER = (
    r"(?P<number>(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+(?:_[0-9]+)*)(?:\.[0-9]*)?|\.[0-9]+)"
    r"(?P<exponent>e[+-]?[0-9]{1,2})?"
)
_AMOUNT = re.compile(
    _NUMBER + r"\s*(?P<prefix>[kmgbtpez]?)\s*(?P<unit>flops?|macs?|params?|parameters?)?",
    re.IGNORECASE,
)
_SHARE = re.compile(_NUMBER + r"\s*(?P<percent>%?)", re.IGNORECASE)
_THOUSANDS = {"": 0, "k": 1, "m": 2, "g": 3, "b": 3, "t": 4, "p": 5, "e": 6, "z": 7}
_LONGEST_TEXT = 100


class Amount(NamedTuple):
    value: int
    is_matmul: bool = False  # given in MACs, which only products have


def parse_amount(given: object, label: str, of_params: bool = False) -> Amount:
    examples = "124e6 or '124M'" if of_params else "4.2e9, '4.2G' or '2.1 GMACs'"
    advice = f"give an amount of 0 or more, such as {examples}"
    if (number := _exact(given)) is not None:
        return Amount(int(number))
    if match := _matched(_AMOUNT, given):
        unit = (match["unit"] or "").lower()
        if not unit or unit.startswith("param") == of_params:
            is_macs = unit.startswith("mac")
            value = _number(match) * 1000 ** _THOUSANDS[match["prefix"].lower()]
            return Amount(int(value * (2 if is_macs else 1)), is_macs)
    elif isinstance(given, str) and "," in given:
        advice = "a comma may only separate thousands, and decimals take a point: '4.2G'"
    raise ArgumentError(f"{label}={given!r} cannot be used: {advice}.")


def parse_tolerance(given: object, label: str = "tolerance") -> Fraction:
    share = _exact(given)
    if (match := _matched(_SHARE, given)) and "," not in match["number"]:
        if match["percent"]:
            return _number(match) / 100
        share = _number(match)
    if share is None:
        raise ArgumentError(
            f"{label}={given!r} cannot be used: give a share of 0 or more, such as 0.02 or '2%'."
        )
    if share >= 1:
        raise ArgumentError(
            f"{label}={given!r} is ambiguous. For {given} percent write '{given}%' or "
            f"{float(share / 100):g}; for more than double, write a percentage such as '150%'."
        )
    return share


def _exact(given: object) -> Fraction | None:
    """The number that was typed: 0.03 is three hundredths, not the float nearest to it."""
    if isinstance(given, bool) or not isinstance(given, numbers.Real | Decimal):
        return None
    try:
        number = Fraction(str(given))
    except ValueError:  # NaN or infinity
        return None
    return number if number >= 0 else None


def _matched(pattern: re.Pattern[str], given: object) -> re.Match[str] | None:
    is_text = isinstance(given, str) and len(given) <= _LONGEST_TEXT
    return pattern.fullmatch(str(given).strip()) if is_text else None


def _number(match: re.Match[str]) -> Fraction:
    return Fraction(Decimal(match["number"].replace(",", "") + (match["exponent"] or "")))

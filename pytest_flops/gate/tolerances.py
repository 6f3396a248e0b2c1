"""How far each quantity may grow over its baseline."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fractions import Fraction

from pytest_flops.baseline.figures import PUBLIC_NAMES, public_name
from pytest_flops.common.checks import unusable
from pytest_flops.common.errors import reject_unknown
from pytest_flops.gate.amounts import parse_tolerance
from pytest_flops.model.quantities import PASSES, QUANTITIES, Unit

# These are the tolerances that the user has set, by the marker's name for each quantity.
Tolerances = Mapping[str, Fraction]

# Calls are few and each new one matters, so only a tolerance that names them applies to them.
_CALLS = frozenset(name for name, quantity in QUANTITIES.items() if quantity.unit is Unit.CALLS)
_USUAL = Fraction(1, 100)
_DEFAULTS = {
    "moved_bytes": Fraction(10, 100),  # It is only a proxy for time, and refactors often move it.
    "seconds": Fraction(5, 100),
    **dict.fromkeys(_CALLS, Fraction(0)),
}
_NAMED = re.compile(r"([A-Za-z_]\w*)\s*[=:]\s*([^\s,]*(?:\s*%)?)\s*,?")


def tolerance_of(figure: str, tolerances: Tolerances) -> Fraction:
    name = public_name(figure)
    return tolerances.get(name, _DEFAULTS.get(name, _USUAL))


def parse_tolerances(given: object, label: str) -> Tolerances:
    """Read one share for everything, a mapping by quantity, or text like `2% peak_bytes=5%`."""
    if isinstance(given, Mapping):
        return _by_quantity(given, label)
    # pytest hands over a table of pyproject.toml as the text of a dict, with braces and quotes.
    text = re.sub(r"""[{}'"]""", "", given) if isinstance(given, str) else ""
    if named := dict(_NAMED.findall(text)):
        rest = _NAMED.sub("", text).strip().removesuffix(",")
        return {**(parse_tolerances(rest, label) if rest else {}), **_by_quantity(named, label)}
    share = parse_tolerance(given, label)
    return {name: share for name in PUBLIC_NAMES if name not in _CALLS}


def _by_quantity(given: Mapping[str, object], label: str) -> Tolerances:
    if not given:
        raise unusable(label, given, "a share, or shares by quantity such as {'peak_bytes': '2%'}")
    reject_unknown(given, PUBLIC_NAMES, f"a quantity that {label} can name")
    shares = {name: parse_tolerance(share, f"{label}[{name!r}]") for name, share in given.items()}
    # A total is compared through its two passes.
    return (dict.fromkeys(PASSES, shares["total"]) if "total" in shares else {}) | shares

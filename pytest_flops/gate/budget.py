"""What a `flops_budget` marker asks of a measurement."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from pytest_flops.common.checks import is_count
from pytest_flops.common.errors import ArgumentError, reject_unknown
from pytest_flops.gate.amounts import Amount, parse_amount, parse_tolerance

CEILINGS = ("forward", "backward", "total", "params")


@dataclass(frozen=True)
class Budget:
    forward: Amount | None = None
    backward: Amount | None = None
    total: Amount | None = None
    params: Amount | None = None
    modules: Mapping[str, Mapping[str, Amount]] = field(default_factory=dict)
    tolerance: Fraction = Fraction(1, 100)
    metric: str = "all"
    baseline: bool = True
    depth: int | None = None
    allow_uncounted: frozenset[str] = frozenset()
    max_order: Mapping[str, float] = field(default_factory=dict)

    def allows(self, op: str) -> bool:
        """`mylib::foo` also goes by `mylib.foo`, `mylib.foo.default` and `foo`."""
        dotted = op.replace("::", ".")
        names = {op, dotted, f"{dotted}.default", f"torch.ops.{dotted}", op.rpartition("::")[2]}
        if op == "while_loop":
            names.add("while")  # the primitive's name
        return not names.isdisjoint(self.allow_uncounted)


def parse_marker(
    args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[str | None, dict[str, Any]]:
    """The measurement that a marker is for, if it names one, and the fields of Budget it sets."""
    if len(args) > 1 or (args and "forward" in kwargs):
        raise ArgumentError(
            "Only the forward ceiling may be given without its name, and only once: "
            "flops_budget('9G', backward='18G')."
        )
    given = {**dict(zip(["forward"], args, strict=False)), **kwargs}
    reject_unknown(given, [*_PARSERS, "name"], "an argument of flops_budget")
    name = given.pop("name", None)
    if name is not None and not (isinstance(name, str) and name):
        raise _unusable("name", name, "the name that .using(name=...) gives a measurement")
    # None lifts a limit that a wider marker set, and leaves a setting as it was.
    lifted = {key: getattr(Budget(), key) for key in _LIMITS if given.get(key, ...) is None}
    parsed = {
        key: parse_field(key, value, key) for key, value in given.items() if value is not None
    }
    return name, lifted | parsed


def parse_field(key: str, value: Any, label: str) -> Any:
    return _PARSERS[key](value, label)


def module_pattern(pattern: str) -> re.Pattern[str]:
    """`*` stays within one segment of a path, and `**` stands for any number of segments."""
    *leading, last = pattern.split(".")
    parts = [r"(?:[^.]*\.)*" if part == "**" else _segment(part) + r"\." for part in leading]
    return re.compile("".join(parts) + _segment(last), re.DOTALL)


def _segment(part: str) -> str:
    if part == "*":
        return "[^.]+"
    wildcards = {"*": "[^.]*", "**": ".*"}
    return "".join(wildcards.get(piece, re.escape(piece)) for piece in re.split(r"(\*\*?)", part))


def _unusable(label: str, value: Any, expected: str) -> ArgumentError:
    return ArgumentError(f"{label}={value!r} cannot be used: give {expected}.")


def _checked(is_valid: Callable[[Any], bool], expected: str) -> Callable[[Any, str], Any]:
    def parse(value: Any, label: str) -> Any:
        if not is_valid(value):
            raise _unusable(label, value, expected)
        return value

    return parse


def _modules(value: Any, label: str) -> dict[str, dict[str, Amount]]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise _unusable(label, value, "ceilings by path, such as {'layers.*.attn': '300M'}")
    parsed = {}
    for pattern, given in value.items():
        where = f"{label}[{pattern!r}]"
        ceilings = given if isinstance(given, Mapping) else {"forward": given}
        if not ceilings:
            raise _unusable(where, given, "an amount, or ceilings such as {'backward': '1G'}")
        reject_unknown(ceilings, CEILINGS, f"a ceiling of {where}")
        parsed[pattern] = {
            which: parse_amount(amount, where, which == "params")
            for which, amount in ceilings.items()
        }
    return parsed


def _names(value: Any, label: str) -> frozenset[str]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    is_list = isinstance(names, list | tuple | set | frozenset)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise _unusable(label, value, "the names of operations, such as ['mylib::flash']")
    return frozenset(names)


def _are_orders(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(dim, str)
        and isinstance(power, numbers.Real)
        and not isinstance(power, bool)
        and float(power) >= 0
        for dim, power in value.items()
    )


_LIMITS = (*CEILINGS, "modules", "max_order", "depth", "allow_uncounted")
_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "forward": parse_amount,
    "backward": parse_amount,
    "total": parse_amount,
    "params": lambda value, label: parse_amount(value, label, of_params=True),
    "modules": _modules,
    "tolerance": parse_tolerance,
    "metric": _checked(lambda value: value in ("all", "matmul"), "'all' or 'matmul'"),
    "baseline": _checked(lambda value: isinstance(value, bool), "True or False"),
    "depth": _checked(is_count, "a whole number, 0 or more"),
    "allow_uncounted": _names,
    "max_order": _checked(_are_orders, "powers of 0 or more by dim, such as {'seq': 1}"),
}

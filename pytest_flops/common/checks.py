"""Checks of the values that users give in options, markers and files."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import NamedTuple, SupportsInt, TypeGuard

from pytest_flops.common.errors import ArgumentError


class Check(NamedTuple):
    """A test of a value, with the words for what passes it."""

    is_valid: Callable[[object], bool]
    expected: str

    def require(self, label: str, value: object) -> None:
        if not self.is_valid(value):
            raise unusable(label, value, self.expected)


def unusable(label: str, value: object, expected: str) -> ArgumentError:
    return ArgumentError(f"{label}={value!r} cannot be used: give {expected}.")


def is_count(value: object) -> TypeGuard[SupportsInt]:
    """Return whether this is a whole number of 0 or more. NumPy's are, and bools are not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def is_mapping_of(value: object, key_type: type, is_valid: Callable[[object], bool]) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(key, key_type) and is_valid(item) for key, item in value.items()
    )


def one_of(*choices: str) -> Check:
    return Check(lambda value: value in choices, " or ".join(map(repr, choices)))


def optional(check: Check) -> Check:
    return Check(lambda value: value is None or check.is_valid(value), check.expected)


FLAG = Check(lambda value: isinstance(value, bool), "True or False")
COUNT = Check(is_count, "a whole number, 0 or more")

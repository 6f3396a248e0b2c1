"""Tables from the names of operations to their rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

_Rule = TypeVar("_Rule")


def registrar(table: dict[str, _Rule]) -> Callable[[str], Callable[[_Rule], _Rule]]:
    """Return a decorator factory that files a rule under each of the names in a string."""

    def for_names(names: str) -> Callable[[_Rule], _Rule]:
        def register(function: _Rule) -> _Rule:
            for name in names.split():
                if name in table:
                    raise ValueError(f"{name} already has a rule")
                table[name] = function
            return function

        return register

    return for_names

"""What the gate has to say about a test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pytest_flops.common.text import printable

# A note fails the test only under --flops-strict, and a remark never does.
Level = Literal["failure", "note", "remark"]


class Cause(NamedTuple):
    """A clause that says what happened, with the figure whose modules show where."""

    text: str
    quantity: str
    is_guess: bool = False  # The message then also lists the operations of those modules.


class Finding(NamedTuple):
    """One thing that is wrong with a measurement, or worth knowing about it."""

    headline: str
    details: Sequence[str] = ()
    level: Level = "failure"
    asks_for_update: bool = False

    @property
    def is_note(self) -> bool:
        return self.level != "failure"

    def fails(self, strict: bool) -> bool:
        return self.level == "failure" or (strict and self.level == "note")

    def lines(self) -> list[str]:
        return [printable(line) for line in (self.headline, *self.details)]

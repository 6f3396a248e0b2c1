"""What the gate has to say about a test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pytest_flops.common.text import printable


class Finding(NamedTuple):
    headline: str
    details: Sequence[str] = ()
    is_note: bool = False  # fails the test only under --flops-strict
    asks_for_update: bool = False

    def fails(self, strict: bool) -> bool:
        return strict or not self.is_note

    def lines(self) -> list[str]:
        return [printable(line) for line in (self.headline, *self.details)]


def figure_name(which: str, matmul: bool) -> str:
    return f"{which} matmul" if matmul and which != "params" else which

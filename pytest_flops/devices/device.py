"""`Device`: a known accelerator, with some of its figures changed."""

from __future__ import annotations

import re
from typing import Any

from pytest_flops.common.checks import is_count, unusable
from pytest_flops.common.errors import reject_unknown
from pytest_flops.devices.table import TABLE, Hardware

_RATE = "a rate such as '25 GB/s'"
_CHANGEABLE = {
    "memory": "an amount such as '94 GiB'",
    **dict.fromkeys(("bandwidth", "link", "network", "host_link"), _RATE),
    "node_size": "a number of devices",
}
_AMOUNT = re.compile(r"([0-9]+(?:\.[0-9]*)?) *([KMGT])(i?)([Bb])(/s)?")


class Device(Hardware):
    """An accelerator to count for, such as `Device("h100", memory="94 GiB")`."""

    __module__ = "pytest_flops"

    def __init__(self, name: str, **changes: int | str) -> None:
        reject_unknown([name], TABLE, "a known device")
        reject_unknown(changes, _CHANGEABLE, "a figure of a Device that can be changed")
        figures: dict[str, Any] = {
            figure: _parsed(figure, value) for figure, value in changes.items()
        }
        super().__init__(**vars(TABLE[name]) | figures)

    @property
    def changes(self) -> dict[str, int]:
        """These are the figures that differ from the table's."""
        known = vars(TABLE[self.name])
        return {name: vars(self)[name] for name in _CHANGEABLE if vars(self)[name] != known[name]}

    def __repr__(self) -> str:
        changes = "".join(f", {name}={value}" for name, value in self.changes.items())
        return f"Device({self.name!r}{changes})"


def as_device(device: str | Device) -> Device:
    return device if isinstance(device, Device) else Device(device)


def _parsed(figure: str, value: object) -> int:
    expected = _CHANGEABLE[figure]
    if is_count(value) and int(value) > 0:
        return int(value)
    match = _AMOUNT.fullmatch(value) if isinstance(value, str) and figure != "node_size" else None
    if match is None or bool(match[5]) != (expected is _RATE) or not float(match[1]):
        raise unusable(figure, value, expected)
    unit: int = (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1)
    return round(float(match[1]) * unit / (8 if match[4] == "b" else 1))

"""The constants that were fitted to measurements. `benchmarks.estimates` writes their file."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple


class Calibration(NamedTuple):
    """The factors that turn a kernel's time at a device's peak rates into its estimated time."""

    fitted_on: str
    measured: Mapping[str, float]  # The device's own measurements determine these factors.
    assumed: Mapping[str, float]  # These are carried over from other devices, or are guesses.

    def factor(self, name: str) -> float:
        return self.measured[name] if name in self.measured else self.assumed[name]


@functools.cache
def calibration_of(device: str) -> Calibration | None:
    fitted = json.loads(resources.files(__package__).joinpath("fitted.json").read_bytes())
    row = fitted["devices"].get(device)
    return Calibration(row["fitted_on"], row["measured"], fitted["assumed"]) if row else None

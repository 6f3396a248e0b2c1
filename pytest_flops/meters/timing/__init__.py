"""The pass that estimates the time of a step."""

from __future__ import annotations

from pytest_flops.devices import Device
from pytest_flops.model.trace import Trace


def add_seconds(trace: Trace, device: Device) -> None:
    """Add `seconds` and `slowdowns`, with their parts, to each module's own figures."""
    for name in ("seconds", "slowdowns"):
        trace.tree.unknown[name] = f"There are no measurements of the {device.label}."

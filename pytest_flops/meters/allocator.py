"""The pass that replays a trace through the rules of the framework's allocator."""

from __future__ import annotations

from pytest_flops.devices import Device
from pytest_flops.model.trace import Trace


def add_reserved_bytes(trace: Trace, device: Device) -> None:
    trace.tree.unknown["reserved_bytes"] = "The allocator is not modelled."

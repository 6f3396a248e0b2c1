"""The device of the `fake_device` block that is open, which counts in that block take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pytest_flops.devices.device import Device

# A block's patches hold for the whole process, so its device does too.
_open: list[Device] = []


def current_device() -> Device | None:
    return _open[-1] if _open else None


@contextlib.contextmanager
def as_current(device: Device) -> Iterator[None]:
    _open.append(device)
    try:
        yield
    finally:
        _open.pop()

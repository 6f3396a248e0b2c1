"""The accelerators that a count can be made for."""

from pytest_flops.devices.device import Device

__all__ = ["Device"]

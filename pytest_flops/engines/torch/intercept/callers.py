"""Telling the model's code from that of PyTorch and of this package."""

from __future__ import annotations

import sys
from types import FrameType

_INSIDERS = frozenset({"torch", "triton", "pytest_flops"})


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_models(frame: FrameType) -> bool:
    return package_of(frame) not in _INSIDERS


def caller() -> FrameType:
    """The frame that called the patch which is running."""
    frame = sys._getframe(1)
    while frame.f_back is not None and package_of(frame) == "pytest_flops":
        frame = frame.f_back
    return frame

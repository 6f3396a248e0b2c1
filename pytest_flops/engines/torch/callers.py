"""Telling the model's code from that of PyTorch and of this package."""

from __future__ import annotations

import linecache
import sys
import traceback
from collections.abc import Iterable
from types import FrameType, TracebackType

_INSIDERS = frozenset({"torch", "triton", "pytest_flops"})
# Decorators and imports leave frames of these modules between the model's code and PyTorch's.
_GO_BETWEENS = frozenset({"contextlib", "functools", "importlib", "typing_extensions"})


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_models(frame: FrameType) -> bool:
    return package_of(frame) not in _INSIDERS


def caller() -> FrameType:
    """Return the frame that called the patch which is running."""
    frame = sys._getframe(1)
    while frame.f_back is not None and package_of(frame) == "pytest_flops":
        frame = frame.f_back
    return frame


def model_line() -> str:
    """Return the line of the user's code that is running, as `file:number: code`."""
    return _innermost(traceback.walk_stack(sys._getframe(1)))


def failed_line(trace: TracebackType | None) -> str:
    """Return the line of the user's code at which an exception was raised."""
    return _innermost(reversed(list(traceback.walk_tb(trace))))


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, number in frames:
        if is_models(frame) and package_of(frame) not in _GO_BETWEENS:
            file = frame.f_code.co_filename
            code = linecache.getline(file, number).strip()
            return f"{file}:{number}" + (f": {code}" if code else "")
    return "an unknown line"

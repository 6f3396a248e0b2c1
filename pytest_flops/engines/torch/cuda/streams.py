"""The streams and events of the emulated GPU. Each stream is one lane of the trace."""

from __future__ import annotations

import contextlib
import contextvars
from typing import Self

import torch

from pytest_flops.engines.torch.cuda import gpu


class _Finished:
    """Has always finished its work, although waiting for it still counts as a host sync."""

    device = gpu.CUDA

    @classmethod
    def make(cls, *args: object, **kwargs: object) -> Self:
        return cls()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """With this, `isinstance` takes the stand-in for PyTorch's class."""
        return next(real for real, stand_in in STAND_INS.items() if stand_in is type(self))

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        if (emulated := gpu.current()) is not None:
            emulated.synchronize()

    def _ignore(self, *args: object, **kwargs: object) -> None:
        """The trace has each call's operands, and so knows what has to wait for what."""


class Event(_Finished):
    record = wait = _Finished._ignore

    def elapsed_time(self, end: object) -> float:
        return 0.0


class Stream(_Finished):
    cuda_stream = device_index = priority = 0
    wait_stream = wait_event = _Finished._ignore

    def __init__(self) -> None:
        self._outer: list[Stream] = []

    def __enter__(self) -> Self:
        self._outer.append(current())
        select(self)
        return self

    def __exit__(self, *error: object) -> None:
        select(self._outer.pop())

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: object = None) -> object:
        return event or Event()


STAND_INS: dict[type, type[_Finished]] = {torch.cuda.Stream: Stream, torch.cuda.Event: Event}
DEFAULT = Stream()
_current = contextvars.ContextVar("stream", default=DEFAULT)


def current() -> Stream:
    return _current.get()


def select(stream: Stream) -> None:
    _current.set(stream)
    if (emulated := gpu.current()) is not None:
        emulated.select(stream)


def selected(stream: Stream | None) -> contextlib.AbstractContextManager[object]:
    return stream or contextlib.nullcontext()

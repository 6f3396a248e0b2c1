"""Telling the code that a trace follows from other code that meets its patches."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

_current: contextvars.ContextVar[Activity | None] = contextvars.ContextVar(
    "flops_jax", default=None
)


class Activity:
    """A switch that is on for the traced model: not in other threads, nor in a cost rule."""

    @property
    def is_on(self) -> bool:
        return _current.get() is self

    @contextlib.contextmanager
    def turned(self, on: bool) -> Iterator[None]:
        token = _current.set(self if on else None)
        try:
            yield
        finally:
            _current.reset(token)

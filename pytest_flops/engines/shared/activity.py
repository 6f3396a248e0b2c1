"""Telling whether a count is the one that is running in this thread.

A patch holds for the whole process. It must let through the calls of other threads, and those of
a count that a cost rule makes inside this one.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class _Local(threading.local):
    """Each thread has the activity of its own count here."""

    current: Activity | None = None


_local = _Local()


class Activity:
    """The switch of one count's patches."""

    @property
    def is_on(self) -> bool:
        return _local.current is self

    def turned(self, on: bool) -> contextlib.AbstractContextManager[None]:
        return running(self if on else None)


def is_counting() -> bool:
    """Return whether any count is running in this thread."""
    return _local.current is not None


@contextlib.contextmanager
def running(activity: Activity | None) -> Iterator[None]:
    before, _local.current = _local.current, activity
    try:
        yield
    finally:
        _local.current = before

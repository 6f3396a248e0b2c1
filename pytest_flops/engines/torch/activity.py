"""Whether a count is the one that is running in this thread.

Patches hold for the whole process, so each asks this before it acts. It lets through other
threads, and the counts that a cost rule makes.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from pytest_flops.engines.torch import compat


class _Local(threading.local):
    """The activity of this thread's count."""

    current: Activity | None = None


_local = _Local()


class Activity:
    """The switch of one count's patches."""

    @property
    def is_on(self) -> bool:
        return _local.current is self

    def switched_on(self) -> contextlib.AbstractContextManager[None]:
        return _running(self)


def is_counting() -> bool:
    """Whether any count is running in this thread."""
    return _local.current is not None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """No count sees the block."""
    with _running(None), compat.modes_paused():
        yield


@contextlib.contextmanager
def _running(activity: Activity | None) -> Iterator[None]:
    before, _local.current = _local.current, activity
    try:
        yield
    finally:
        _local.current = before

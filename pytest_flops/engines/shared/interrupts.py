"""Holding Ctrl-C back while a model is being changed or put back."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType


class _Handler:
    """Stands in front of the process's SIGINT handler, and passes the signal on now or later."""

    def __init__(self, previous: Callable[[int, FrameType | None], object]) -> None:
        self.previous = previous
        self.holds = True
        self.is_pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # While one interrupt unwinds the stack, a second would cut its clean-up short.
        self.is_pending = self.holds or isinstance(sys.exception(), KeyboardInterrupt)
        if not self.is_pending:
            self.previous(number, frame)

    def hold(self, holds: bool) -> None:
        self.holds = holds
        if self.is_pending and not holds:
            self(signal.SIGINT, None)


def _current_handler() -> object:
    """Return the handler of SIGINT, or None outside the main thread, which alone gets signals."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None


@contextlib.contextmanager
def uninterruptible() -> Iterator[None]:
    """Delay a Ctrl-C until the block ends, or until an `interruptible` block starts inside it."""
    previous = _current_handler()
    if not callable(previous):
        yield
        return
    handler = _Handler(previous)
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        # The block may have set a handler of its own, which stays.
        if signal.getsignal(signal.SIGINT) is handler:
            signal.signal(signal.SIGINT, previous)
        handler.hold(False)


class interruptible:
    """Lets Ctrl-C through again inside `uninterruptible`, while the user's code runs."""

    def __enter__(self) -> None:
        self._held: list[_Handler] = []
        handler = _current_handler()
        while isinstance(handler, _Handler) and handler.holds:
            self._held.append(handler)
            handler = handler.previous
        for handler in reversed(self._held):
            handler.hold(False)

    def __exit__(self, *exception: object) -> None:
        for handler in self._held:
            handler.hold(True)

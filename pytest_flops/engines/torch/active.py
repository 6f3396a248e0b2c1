"""Which count, if any, is running in this thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_flops.engines.torch.session import Session


class _Local(threading.local):
    session: Session | None = None


local = _Local()


def session() -> Session:
    assert local.session is not None
    return local.session


@contextlib.contextmanager
def running(now: Session | None) -> Iterator[None]:
    before, local.session = local.session, now
    try:
        yield
    finally:
        local.session = before

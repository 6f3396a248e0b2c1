"""Hiding a block of code from every count."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pytest_flops.engines.shared.activity import Activity as Activity
from pytest_flops.engines.shared.activity import is_counting as is_counting
from pytest_flops.engines.shared.activity import running
from pytest_flops.engines.torch import compat


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Neither the patches of a count nor its dispatch mode see what the block does."""
    with running(None), compat.modes_paused():
        yield

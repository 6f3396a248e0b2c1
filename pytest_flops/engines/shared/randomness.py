"""A fixed seed for a count, and the user's random state back afterwards."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

SEED = 0


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Seed Python's and NumPy's global generators for the block."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(SEED)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
            numpy.random.seed(SEED)
        yield


def generator_restorer(item: Any) -> Callable[[], object] | None:
    """For a random generator of Python, NumPy or PyTorch, a function that rewinds it to now."""
    cls = type(item)
    if cls is random.Random:
        return functools.partial(item.setstate, item.getstate())
    match str(cls.__module__).partition(".")[0], cls.__name__:
        case ("numpy", "RandomState") | ("torch", "Generator"):
            return functools.partial(item.set_state, item.get_state())
        case ("numpy", "Generator"):
            return functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    return None

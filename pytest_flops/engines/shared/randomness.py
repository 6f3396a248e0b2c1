"""A fixed seed for a count, and the user's random state back afterwards."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pytest_flops.common.loaded import loaded_types

SEED = 0

_WITH_STATE_METHODS = ("numpy.random:RandomState", "torch:Generator")
_WITH_BIT_GENERATOR = "numpy.random:Generator"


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


def is_generator_class(cls: type) -> bool:
    """Return whether instances are random generators of Python, NumPy or PyTorch with a state."""
    generators = (random.Random, *loaded_types(*_WITH_STATE_METHODS, _WITH_BIT_GENERATOR))
    return issubclass(cls, generators) and not issubclass(cls, random.SystemRandom)


def generator_restorer(generator: Any) -> Callable[[], object]:
    """Return a function that rewinds a random generator to where it is now."""
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    if issubclass(type(generator), loaded_types(_WITH_BIT_GENERATOR)):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    return functools.partial(generator.set_state, generator.get_state())

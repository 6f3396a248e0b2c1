"""The moment at which the most memory is alive."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class MemoryKind(StrEnum):
    """What a piece of memory is for."""

    WEIGHTS = "weights"
    INPUTS = "inputs"
    OUTPUTS = "outputs"  # The outputs' gradients count here too.
    ACTIVATIONS = "activations"
    TEMPORARIES = "temporaries"
    GRADIENTS = "gradients"  # These are the gradients of parameters.
    OPTIMIZER_STATE = "optimizer_state"


class Moment(NamedTuple):
    """The bytes that are alive while a module runs in the forward or the backward pass."""

    bytes: int
    module: str
    phase: str
    by_kind: Mapping[str, int]  # There is a figure for each MemoryKind.


@dataclass(frozen=True)
class Peak:
    """The most bytes that are alive at one time: where that happens, and what they are for."""

    bytes: int
    module: str
    phase: str  # The phase is "forward" or "backward".
    by_kind: Mapping[str, int]  # There is a figure for each MemoryKind, and they add up to `bytes`.
    # For charts, the step is cut into a few hundred equal stretches, each with its fullest moment.
    timeline: tuple[Moment, ...] = field(default=(), repr=False)

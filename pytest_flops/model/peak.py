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
    OUTPUTS = "outputs"  # and their gradients
    ACTIVATIONS = "activations"
    TEMPORARIES = "temporaries"
    GRADIENTS = "gradients"  # of parameters
    OPTIMIZER_STATE = "optimizer_state"


class Moment(NamedTuple):
    """The bytes that are alive while a module runs in the forward or the backward pass."""

    bytes: int
    module: str
    phase: str


@dataclass(frozen=True)
class Peak:
    """The most bytes that are alive at one time: where that happens, and what they are for."""

    bytes: int
    module: str
    phase: str  # "forward" or "backward"
    by_kind: Mapping[str, int]  # a figure for each MemoryKind; they add up to `bytes`
    # The fullest moment of each of a few hundred equal stretches of the step, for a chart.
    timeline: tuple[Moment, ...] = field(default=(), repr=False)

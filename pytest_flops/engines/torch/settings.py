"""How one pass over a model treats values. A count may take several passes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pytest_flops.model.options import Options


class Limits(NamedTuple):
    """The bytes up to which tensors that need no weights are really computed."""

    each: int
    together: int  # alive at one time
    ever: float  # freed memory counts too, since the allocator often cannot use it again


# A count starts with the first, and moves on when the model reads a tensor that was skipped.
USUAL = Limits(each=1 << 25, together=1 << 27, ever=1 << 28)
RAISED = Limits(each=1 << 31, together=1 << 31, ever=math.inf)


@dataclass(frozen=True)
class Settings:
    """Fixed for one pass."""

    options: Options
    device: torch.device  # where specs become tensors
    limits: Limits | None = USUAL  # None if everything really runs
    samples: bool = False  # random numbers stand for the computed values that the model reads
    needs_graph: bool = False  # The module cannot run under `no_grad`.
    is_block: bool = False  # The code is a `watch` block, which cannot be started again.
    compiles: bool = False  # The pass follows `torch.compile`, after an eager pass has met it.

    @property
    def executes(self) -> bool:
        return self.limits is None

    @property
    def is_watching(self) -> bool:
        """A `watch` block that really runs is the user's own work, so nothing is undone."""
        return self.is_block and self.executes

    @property
    def is_step(self) -> bool:
        """Whether the counted code runs its own backward pass."""
        return self.is_block or self.options.step

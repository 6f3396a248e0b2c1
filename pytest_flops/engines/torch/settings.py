"""The settings of one pass over a model. A count may take several passes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pytest_flops.model.options import Options


class Limits(NamedTuple):
    """A tensor that needs no weights is really computed if it stays within these bytes."""

    each: int
    together: int  # This limits the real tensors that are alive at one time.
    ever: float  # Freed memory counts here too, since the allocator often cannot use it again.


# A count starts with the usual limits, and raises them if the model reads a skipped tensor.
USUAL = Limits(each=1 << 25, together=1 << 27, ever=1 << 28)
RAISED = Limits(each=1 << 31, together=1 << 31, ever=math.inf)


@dataclass(frozen=True)
class Settings:
    """These choices stay fixed for one pass."""

    options: Options
    device: torch.device  # Specs become tensors on this device.
    limits: Limits | None = USUAL  # There are no limits if everything really runs.
    samples: bool = False  # Random numbers stand for the computed values that the model reads.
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
        """The counted code is a step if it runs its own backward pass."""
        return self.is_block or self.options.step

"""The parts of a count that every patch and handler is given."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_flops.costs.registry import Rules
from pytest_flops.engines.torch.abstract.masks import Masks
from pytest_flops.engines.torch.abstract.planner import Planner
from pytest_flops.engines.torch.abstract.sampling import Sampler
from pytest_flops.engines.torch.abstract.stand_in import StandIns
from pytest_flops.engines.torch.abstract.values import Values
from pytest_flops.engines.torch.isolation.journal import Journal
from pytest_flops.engines.torch.isolation.substitutes import Substitutes
from pytest_flops.engines.torch.recording.meters import Meters
from pytest_flops.engines.torch.settings import Settings


@dataclass(frozen=True)
class Context:
    """The settings, the recording and the values of one pass over a model."""

    settings: Settings
    rules: Rules
    meters: Meters
    values: Values
    masks: Masks
    stand_ins: StandIns
    journal: Journal
    substitutes: Substitutes
    planner: Planner | None  # There is no planner if everything really runs.
    sampler: Sampler | None

"""Models under `torch.compile`."""

from __future__ import annotations

import torch

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.intercept.higher_order import HigherOrder
from pytest_flops.engines.torch.intercept.wiring import Wiring


def install(wiring: Wiring) -> None:
    patches = wiring.patches

    def run_eagerly() -> None:
        patches.enter_context(torch.compiler.set_stance("force_eager"))

    patches.when_imported(compat.DYNAMO, run_eagerly)
    HigherOrder(wiring.context).install(patches)

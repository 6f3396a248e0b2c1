"""Models under `torch.compile`.

Every model is first counted eagerly. If it has compiled code and a device is named, a second pass
lets Dynamo and AOTAutograd make their graphs, and runs those under the counting mode. The second
pass gives memory, traffic and kernels. The FLOPs stay those of the first (see `eager_figures`).
"""

from __future__ import annotations

import logging

import torch

from pytest_flops.engines.torch.compat import DYNAMO
from pytest_flops.engines.torch.intercept.higher_order import HigherOrder
from pytest_flops.engines.torch.intercept.wiring import Wiring
from pytest_flops.model.tree import Tree

_log = logging.getLogger("pytest_flops")


def install(wiring: Wiring) -> None:
    def follow_dynamo() -> None:
        # That module imports Dynamo, which a model without compiled code must not wait for.
        from pytest_flops.engines.torch.compiled.regions import Regions

        Regions(wiring).install()

    wiring.patches.when_imported(DYNAMO, follow_dynamo)
    HigherOrder(wiring.context).install(wiring.patches)


def give_up(eager: Tree, error: Exception) -> None:
    """Say that the compiled pass has failed, or raise the error if the user's run would too."""
    __tracebackhide__ = True
    from pytest_flops.engines.torch.compiled.compat import REFUSALS

    if isinstance(error, REFUSALS):
        raise error
    _log.debug("The compiled pass failed.", exc_info=error)
    error = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises.
    cause = " ".join(str(error).strip().splitlines()[:2])
    eager.notes.append(
        f"torch.compile could not be followed with PyTorch {torch.__version__}, so these are the "
        f"figures of the eager model. The cause was {type(error).__name__}: {cause}"
    )

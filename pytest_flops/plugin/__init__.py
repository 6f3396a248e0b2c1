"""The pytest plugin. A run that holds no budget and no baseline loads little more than this.

PYTEST_DONT_REWRITE: pytest 8.4 would warn when a second run in one process loads it with `-p`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from pytest_flops.plugin import options
from pytest_flops.plugin.collection import Collection
from pytest_flops.plugin.recorder import Recorder

if TYPE_CHECKING:
    from pytest_flops.api.counting import Counter

_COLLECTION = pytest.StashKey[Collection]()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "flops_budget(forward=None, *, backward, total, params, modules, tolerance, metric, "
        "baseline, depth, allow_uncounted, max_order, name): limit what the flops fixture counts",
    )
    settings = options.read(config)
    collection = config.stash[_COLLECTION] = Collection(config, settings, _FIXTURE_FUNCTION)
    config.pluginmanager.register(collection, "flops-collection")
    if not hasattr(config, "workerinput"):  # under pytest-xdist, only the controller writes
        config.pluginmanager.register(Recorder(config, settings, collection), "flops-recorder")


@pytest.fixture
def flops(request: pytest.FixtureRequest) -> Counter:
    """Count a model's FLOPs, and hold them against the test's budget and baseline.

    Call it as `flops(model, *inputs)`, or with options as `flops.using(...)(model, *inputs)`.
    """
    return request.config.stash[_COLLECTION].checker().meter_for(request)


_FIXTURE_FUNCTION = flops.__wrapped__  # type: ignore[attr-defined]

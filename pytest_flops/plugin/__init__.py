"""The pytest plugin. A run that holds no budget and no baseline loads little more than this.

PYTEST_DONT_REWRITE: pytest 8.4 would warn when a second run in one process loads it with `-p`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

from pytest_flops.plugin import options
from pytest_flops.plugin.collection import Collection
from pytest_flops.plugin.controller import Controller
from pytest_flops.plugin.naming import MARKER
from pytest_flops.plugin.reloading import LibraryKeeper

if TYPE_CHECKING:
    from pytest_flops.api.counting import Counter

_COLLECTION = pytest.StashKey[Collection]()
_MARKER_HELP = (
    f"{MARKER}(forward=None, *, backward, total, recompute, params, trainable_params, "
    "weight_bytes, activation_bytes, peak_bytes, moved_bytes, host_syncs, matmul_by_dtype, "
    "collective_bytes, collectives, per_device, uncounted_calls, uncounted_bytes, seconds, fits, "
    "launches, attention_kernels, graph_breaks, compiled_graphs, host_bytes, retained_bytes, "
    "reserved_bytes, modules, max_order, tolerance, metric, track, baseline, depth, "
    "allow_uncounted, name): set ceilings on what the flops fixture counts, such as forward='9G' "
    "or seconds='350 ms', and say how it is compared with its baseline"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(LibraryKeeper(), "flops-libraries")
    config.addinivalue_line("markers", _MARKER_HELP)
    settings = options.read(config)
    collection = config.stash[_COLLECTION] = Collection(config, settings, _FIXTURE_FUNCTION)
    config.pluginmanager.register(collection, "flops-collection")
    if not hasattr(config, "workerinput"):
        # Under pytest-xdist, only the controller writes baselines and reports.
        config.pluginmanager.register(Controller(config, settings, collection), "flops-controller")


@pytest.fixture
def flops(request: pytest.FixtureRequest) -> Counter:
    """Count a model's FLOPs and memory, and check them against the test's budget and baseline.

    Call it as `flops(model, *inputs)`, or with options as `flops.using(...)(model, *inputs)`.
    """
    return request.config.stash[_COLLECTION].worker.counter_for(request)


@pytest.fixture
def _flops_fakes() -> Iterator[contextlib.ExitStack]:
    """A test's fake devices and meshes share this, so that they end in the reverse order."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def fake_mesh(_flops_fakes: contextlib.ExitStack) -> Callable[..., object]:
    """Make a PyTorch DeviceMesh of fake ranks, which is torn down after the test.

    Call it as `fake_mesh(8)`, or with named dimensions as `fake_mesh(dp=4, tp=2)`.
    """
    from pytest_flops.api import mesh

    return _entering(_flops_fakes, mesh.fake_mesh)


@pytest.fixture
def fake_device(_flops_fakes: contextlib.ExitStack) -> Callable[..., object]:
    """Let the rest of the test see an accelerator that is not there, and count for it.

    Call it as `fake_device("h100")`, or as `fake_device("h100", stand_ins=["flash_attn"])`.
    """
    from pytest_flops.api.fake_device import fake_device as block

    return _entering(_flops_fakes, block)


def _entering(
    stack: contextlib.ExitStack, block: Callable[..., contextlib.AbstractContextManager[object]]
) -> Callable[..., object]:
    def enter(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        return stack.enter_context(block(*args, **kwargs))

    return enter


_FIXTURE_FUNCTION = flops.__wrapped__  # type: ignore[attr-defined]

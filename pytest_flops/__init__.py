"""Compute budgets for PyTorch and JAX models, enforced by pytest.

PYTEST_DONT_REWRITE: pytest would warn about a plugin that was imported before it started.
"""

import importlib
import typing

if typing.TYPE_CHECKING:
    from pytest_flops.api.counting import count
    from pytest_flops.api.fake_device import fake_device
    from pytest_flops.api.mesh import fake_mesh
    from pytest_flops.api.report import Report
    from pytest_flops.common.errors import FlopsError, UncountedWarning
    from pytest_flops.costs.cost import Cost
    from pytest_flops.costs.registry import register_cost
    from pytest_flops.devices import Device
    from pytest_flops.model.spec import spec

__version__ = "0.3.0"
__all__ = [
    "Cost",
    "Device",
    "FlopsError",
    "Report",
    "UncountedWarning",
    "count",
    "fake_device",
    "fake_mesh",
    "register_cost",
    "spec",
]

# Each public name is imported on first use, since pytest loads this package for every suite.
_HOMES = {
    "Cost": "costs.cost",
    "Device": "devices",
    "FlopsError": "common.errors",
    "Report": "api.report",
    "UncountedWarning": "common.errors",
    "count": "api.counting",
    "fake_device": "api.fake_device",
    "fake_mesh": "api.mesh",
    "register_cost": "costs.registry",
    "spec": "model.spec",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not typing.TYPE_CHECKING:  # Type checkers skip this, so that they still catch a misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

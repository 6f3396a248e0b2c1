"""Compute budgets for PyTorch and JAX models, enforced by pytest.

PYTEST_DONT_REWRITE: pytest would warn about a plugin that was imported before it started.
"""

import importlib
import typing

if typing.TYPE_CHECKING:
    from pytest_flops.core.cost import Cost
    from pytest_flops.core.declared import register_cost
    from pytest_flops.core.errors import FlopsError, UncountedWarning
    from pytest_flops.core.spec import spec
    from pytest_flops.counting import count
    from pytest_flops.report import Report

__version__ = "0.1.0"
__all__ = ["Cost", "FlopsError", "Report", "UncountedWarning", "count", "register_cost", "spec"]

# Imported on first use, since pytest loads this package for every suite.
_HOMES = {
    "Cost": "core.cost",
    "FlopsError": "core.errors",
    "Report": "report",
    "UncountedWarning": "core.errors",
    "count": "counting",
    "register_cost": "core.declared",
    "spec": "core.spec",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not typing.TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

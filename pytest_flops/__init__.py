"""Compute budgets for PyTorch and JAX models, enforced by pytest.

PYTEST_DONT_REWRITE: pytest would warn about a plugin that was imported before it started.
"""

from pytest_flops.core.cost import Cost
from pytest_flops.core.declared import register_cost
from pytest_flops.core.errors import FlopsError, UncountedWarning
from pytest_flops.core.spec import spec
from pytest_flops.counting import count
from pytest_flops.report import Report

__version__ = "0.1.0"
__all__ = ["Cost", "FlopsError", "Report", "UncountedWarning", "count", "register_cost", "spec"]

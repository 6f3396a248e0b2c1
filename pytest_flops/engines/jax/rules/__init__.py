"""What each JAX primitive costs, as pure functions of an equation.

A walk over `equations(jaxpr)` asks `work_of` first, then `bodies_of`, and last `gap_of`.
Importing a family of rules registers it.
"""

from pytest_flops.engines.jax.rules import elementwise, free, linalg, products  # noqa: F401
from pytest_flops.engines.jax.rules.control_flow import Bodies, bodies_of
from pytest_flops.engines.jax.rules.equations import equations
from pytest_flops.engines.jax.rules.gaps import gap_of, is_callback, kernel_name, unknown_length
from pytest_flops.engines.jax.rules.kernels import grouped_operands
from pytest_flops.engines.jax.rules.labels import labels_of
from pytest_flops.engines.jax.rules.precision import precision_of
from pytest_flops.engines.jax.rules.registry import work_of

__all__ = [
    "Bodies",
    "bodies_of",
    "equations",
    "gap_of",
    "grouped_operands",
    "is_callback",
    "kernel_name",
    "labels_of",
    "precision_of",
    "unknown_length",
    "work_of",
]

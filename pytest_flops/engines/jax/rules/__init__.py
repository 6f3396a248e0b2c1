"""Cost rules for JAX's primitives, by family. Importing a family registers it."""

from pytest_flops.engines.jax.rules import elementwise, free, linalg, products  # noqa: F401

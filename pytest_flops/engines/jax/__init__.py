"""The JAX engine: the model is traced on abstract arrays, and its jaxpr is walked."""

from pytest_flops.engines.jax.run import ambient_state, count

__all__ = ["ambient_state", "count"]

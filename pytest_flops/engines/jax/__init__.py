"""The JAX engine, which traces a model on abstract arrays and walks the jaxpr."""

from pytest_flops.engines.jax.devices.disguise import fake_device
from pytest_flops.engines.jax.run import ambient_state, count

__all__ = ["ambient_state", "count", "fake_device"]

"""What the tests need on the oldest Flax."""

from flax import nnx

if not hasattr(nnx, "List"):  # it takes plain lists and dicts
    nnx.List, nnx.Dict = list, dict

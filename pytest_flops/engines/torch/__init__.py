"""The PyTorch engine: the model runs under a dispatch mode, on weightless tensors if it can."""

from pytest_flops.engines.torch.attempts import ambient_state, count
from pytest_flops.engines.torch.watching import watch

__all__ = ["ambient_state", "count", "watch"]

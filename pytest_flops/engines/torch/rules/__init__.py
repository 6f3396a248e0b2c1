"""Cost rules for PyTorch's operators, by family. Importing a family registers it."""

from pytest_flops.engines.torch.rules import (  # noqa: F401
    attention,
    attention_kernels,
    convolutions,
    elementwise,
    free,
    layers,
    linalg,
    products,
    recurrent,
    resampling,
)

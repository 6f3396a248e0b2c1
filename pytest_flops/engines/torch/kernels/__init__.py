"""Kernels of other libraries, which PyTorch's dispatcher does not see."""

from __future__ import annotations

from pytest_flops.engines.torch.intercept.wiring import Wiring
from pytest_flops.engines.torch.kernels.flash_attention import FlashAttention
from pytest_flops.engines.torch.kernels.triton import Triton


def install(wiring: Wiring) -> None:
    Triton(wiring.context, wiring.declared).install(wiring.patches)
    FlashAttention(wiring).install()

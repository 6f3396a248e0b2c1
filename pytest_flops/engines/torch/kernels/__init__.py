"""Kernels of other libraries, which PyTorch's dispatcher does not see."""

from __future__ import annotations

import functools

from pytest_flops.engines.torch.intercept.wiring import Wiring
from pytest_flops.engines.torch.kernels.flash_attention import FlashAttention
from pytest_flops.engines.torch.kernels.triton import Triton, open_wrapper


def install(wiring: Wiring) -> None:
    Triton(wiring.context, wiring.declared).install(wiring.patches)
    FlashAttention(wiring).install()
    wiring.mode.extensions.append(functools.partial(open_wrapper, wiring.mode))

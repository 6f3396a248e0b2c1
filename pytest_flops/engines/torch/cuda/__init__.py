"""Counting a model as a GPU would see it, without one."""

from __future__ import annotations

from pytest_flops.engines.torch.cuda.dtypes import run_as_on_gpu
from pytest_flops.engines.torch.cuda.missing_gpu import MissingGpu
from pytest_flops.engines.torch.cuda.tensors import Cuda
from pytest_flops.engines.torch.intercept.wiring import Wiring


def install(wiring: Wiring) -> None:
    context = wiring.context
    if context.settings.options.accelerator is None:
        MissingGpu(context).install(wiring.patches)
        return
    wiring.mode.run_kernel = run_as_on_gpu
    Cuda(context).install(wiring.patches)

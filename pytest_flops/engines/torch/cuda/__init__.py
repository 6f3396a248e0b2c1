"""Counting a model as a GPU would see it, without one."""

from __future__ import annotations

import functools

from pytest_flops.engines.torch.abstract.weightless import Weightless
from pytest_flops.engines.torch.cuda import (
    compat,
    emulation,
    gpu,
    kernels,
    offloading,
    on_cpu,
    waits,
)
from pytest_flops.engines.torch.cuda.attention import AttentionCalls
from pytest_flops.engines.torch.cuda.counted import CountedGpu
from pytest_flops.engines.torch.cuda.missing_gpu import MissingGpu
from pytest_flops.engines.torch.intercept.wiring import Wiring


def install(wiring: Wiring) -> None:
    context, patches, mode = wiring.context, wiring.patches, wiring.mode
    kernels.install(wiring)
    AttentionCalls(wiring).install()
    mode.extensions.append(functools.partial(waits.check_for_overflow, wiring))
    mode.run_kernel = on_cpu.run_kernel
    device = context.settings.options.accelerator
    if device is None:
        MissingGpu(context).install(patches)
        return
    compat.allow_foreach_kernels(patches, Weightless)
    emulated = CountedGpu(context, device, gpu.opened[-1].count if gpu.opened else 1)
    emulated.open()
    patches.callback(emulated.close)
    mode.extensions.append(waits.Waits(wiring, emulated).handler_for)
    if context.settings.device.type != "cuda":  # Otherwise the model is on a real one.
        mode.run_kernel = on_cpu.run_in_any_dtype
        emulation.emulate(patches, emulated)
        offloading.follow_offloading(patches, emulated)

"""FSDP's offloading. Its device is the CPU underneath, so its moves would otherwise do nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.cuda.gpu import Gpu
from pytest_flops.engines.torch.distributed.compat import FSDP_MODULE, FsdpGroup


def follow_offloading(patches: PatchTable, gpu: Gpu) -> None:
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    for name in ("unshard", "post_backward"):
        target = f"{FSDP_MODULE}:FSDPParamGroup.{name}"
        patches.apply(Patch(target, functools.partial(_transfer, gpu), has_ranks))


def _transfer(
    gpu: Gpu, original: Callable[..., object], state: object, /, *args: object, **kwargs: object
) -> object:
    __tracebackhide__ = True
    group = FsdpGroup(state)

    def move(to: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if len(args) != 2 or not isinstance(args[1], torch.device):
            return to(*args, **kwargs)
        # FSDP names its own device by the object that it holds, and the host by a new one.
        with gpu.placing(on_host=args[1] is not group.device):
            return to(*args, **{**kwargs, "copy": True})

    with Patches() as patches:
        if group.is_offloaded:
            gpu.put_on_host(group.shards())
            patches.wrap(torch.Tensor, "to", move)
        return original(state, *args, **kwargs)

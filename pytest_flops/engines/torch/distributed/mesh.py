"""A device mesh whose other ranks do not exist."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh as DeviceMesh
from torch.distributed.device_mesh import init_device_mesh as init_device_mesh

from pytest_flops.common.errors import FlopsError
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.distributed import compat


@contextlib.contextmanager
def fake_mesh(shape: tuple[int, ...], names: tuple[str, ...] | None) -> Iterator[DeviceMesh]:
    __tracebackhide__ = True
    if not dist.is_available():
        raise FlopsError(
            "fake_mesh needs torch.distributed, which this build of PyTorch leaves out. "
            "Install a build that has it."
        )
    with fake_world(math.prod(shape)), Patches() as patches:
        compat.allow_sync_batch_norm(patches)
        compat.skip_pinning(patches)
        yield init_device_mesh("cpu", shape, mesh_dim_names=names)


@contextlib.contextmanager
def fake_world(size: int) -> Iterator[None]:
    __tracebackhide__ = True
    if dist.is_initialized():
        backend, running = dist.get_backend(), dist.get_world_size()
        if (backend, running) != (compat.FAKE_BACKEND, size):
            raise FlopsError(
                f"fake_mesh cannot start {size} ranks: this process is already in a {backend} "
                f"process group of {running}. Leave the other fake_mesh first, or call "
                "torch.distributed.destroy_process_group()."
            )
        yield  # Whoever started these ranks also ends them.
        return
    hook = sys.excepthook  # PyTorch replaces this with a hook that prints the rank.
    compat.forget_meshes()
    compat.start_fake_world(size)
    try:
        yield
    finally:
        sys.excepthook = hook
        if dist.is_initialized():
            dist.destroy_process_group()
        compat.forget_meshes()

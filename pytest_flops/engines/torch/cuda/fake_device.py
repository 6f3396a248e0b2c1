"""PyTorch's side of `fake_device`: a GPU that imports and constructors see too."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_parameter_registration_hook

from pytest_flops.common.errors import FlopsError
from pytest_flops.devices import Device
from pytest_flops.engines.shared import patching
from pytest_flops.engines.shared.activity import Activity
from pytest_flops.engines.shared.patch_table import PatchTable
from pytest_flops.engines.torch.abstract import blank
from pytest_flops.engines.torch.cuda import compat, emulation, gpu, idle, translation
from pytest_flops.engines.torch.distributed import compat as distributed
from pytest_flops.engines.torch.distributed import mesh

_Function = Callable[..., Any]
_CUDA_VERSION = "12.8"  # A build for the CPU says that it has this, the first to know every GPU.
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"


@contextlib.contextmanager
def fake_gpu(device: Device, count: int) -> Iterator[None]:
    patches = PatchTable(Activity(), translation.hidden)
    try:
        with patching.LOCK:
            patches.__enter__()
            if not idle.is_open():
                _patch_building(patches)
            emulation.emulate(patches, idle.IdleGpu(device, count))
            patches.enter_context(idle.SkipLargeWork())  # type: ignore[no-untyped-call]
        yield
    finally:
        with patching.LOCK:
            patches.close()


def _patch_building(patches: PatchTable) -> None:
    patches.set(torch.version, "cuda", torch.version.cuda or _CUDA_VERSION)
    patches.callback(register_module_parameter_registration_hook(idle.drop_large_weight).remove)
    compat.skip_compiling(patches, lambda: isinstance(gpu.current(), idle.IdleGpu))
    patches.wrap(torch.serialization, "default_restore_location", _restore)
    if not dist.is_available():
        return
    patches.intercept(dist.init_process_group, functools.partial(_start_ranks, patches))
    compat.skip_random_tracker(patches)
    distributed.allow_sync_batch_norm(patches)
    distributed.skip_pinning(patches)
    patches.intercept(mesh.init_device_mesh, _with_cpu_at(0))
    patches.wrap(mesh.DeviceMesh, "__init__", _with_cpu_at(1))
    patches.set(mesh.DeviceMesh, "device_type", _DeviceType(mesh.DeviceMesh))
    patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _without_device_ids)
    patches.when_imported(_FSDP1, functools.partial(_patch_first_fsdp, patches))


def _restore(original: _Function, storage: Any, location: str) -> object:
    """`torch.load` finds the place of each storage with this."""
    emulated = gpu.current()
    if emulated is None or not gpu.names_gpu(location):
        return original(storage, location)
    emulated.put(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage), on_host=False)
    return storage


def _start_ranks(patches: PatchTable, original: _Function, /, *args: Any, **kwargs: Any) -> None:
    """A script's own process group becomes one of fake ranks, of which this is the first."""
    emulated, backend = gpu.current(), args[0] if args else kwargs.get("backend")
    if emulated is None or (backend == distributed.FAKE_BACKEND and "store" in kwargs):
        original(*args, **kwargs)
    elif not dist.is_initialized():
        size = args[3] if len(args) > 3 else kwargs.get("world_size", -1)
        size = size if size > 0 else int(os.environ.get("WORLD_SIZE", emulated.count))
        patches.enter_context(mesh.fake_world(size))


def _with_cpu_at(position: int) -> _Function:
    """Return a handler that makes a mesh of CPUs, where `device_type` asks for GPUs."""

    def on_call(original: _Function, /, *args: object, **kwargs: object) -> object:
        if gpu.current() and gpu.names_gpu(kwargs.get("device_type")):
            kwargs["device_type"] = "cpu"
        elif gpu.current() and args[position : position + 1] == ("cuda",):
            args = (*args[:position], "cpu", *args[position + 1 :])
        return original(*args, **kwargs)

    return on_call


class _DeviceType:
    """Tells the user's code that a mesh is one of GPUs. PyTorch's own code still sees CPUs."""

    def __init__(self, cls: type) -> None:
        self._real = vars(cls).get("device_type")  # Older versions keep it in each instance.

    def __get__(self, instance: object, owner: type) -> object:
        if instance is None:
            return self
        real = self._real.__get__(instance) if self._real else vars(instance)["device_type"]
        is_told = gpu.current() is not None and gpu.is_told(sys._getframe(1))
        return "cuda" if is_told and real == "cpu" else real

    def __set__(self, instance: object, value: str) -> None:
        vars(instance)["device_type"] = value


def _without_device_ids(original: _Function, /, *args: object, **kwargs: object) -> None:
    """DDP refuses `device_ids` and `output_device` for a module that it finds on the CPU."""
    if gpu.current() is not None:
        args = (*args[:2], *[None] * len(args[2:4]), *args[4:])
        kwargs = {k: v for k, v in kwargs.items() if k not in ("device_ids", "output_device")}
    original(*args, **kwargs)


def _patch_first_fsdp(patches: PatchTable) -> None:
    def on_cpu(original: _Function, wrapper: object, /, module: Any, *args: Any, **kw: Any) -> None:
        if gpu.current() is not None:
            if any(weight.is_meta or blank.is_blank(weight) for weight in module.parameters()):
                raise FlopsError(
                    "FullyShardedDataParallel needs real weights, and fake_device gives none to a "
                    "model of this size. Shard it with fully_shard, or count a smaller model."
                )
            kw["device_id"] = torch.device("cpu")
        original(wrapper, module, *args, **kw)

    patches.wrap(sys.modules[_FSDP1].FullyShardedDataParallel, "__init__", on_cpu)

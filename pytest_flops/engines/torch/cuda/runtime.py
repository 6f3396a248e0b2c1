"""What `torch.cuda` and its relatives answer about the emulated GPU, which is always idle."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.cuda.nccl

from pytest_flops.common.errors import FlopsError
from pytest_flops.devices import Device
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.cuda import attention_choice, gpu, streams

_Function = Callable[..., object]
_Answer = Callable[..., object]  # It is given the Gpu, and then the call's arguments.

# Code compares these versions with a least one, so they are recent enough for every GPU.
_CUDNN_VERSION, _NCCL_VERSION = 91100, (2, 27, 5)

# NVIDIA's CUDA programming guide gives these by compute capability: the threads and the KiB of
# shared memory of one multiprocessor. The MiB of L2 cache are those of the GPUs in our table.
_LIMITS = {
    (8, 0): (2048, 164, 40),
    (8, 6): (1536, 100, 6),
    (8, 9): (1536, 100, 72),
    (9, 0): (2048, 228, 50),
    (10, 0): (2048, 228, 126),
    (12, 0): (1536, 100, 96),
}


class Properties(types.SimpleNamespace):
    """What `get_device_properties` returns. Kernels' launchers choose their block sizes by it."""


def _properties(device: Device) -> Properties:
    threads, shared, cache = _LIMITS[device.capability]
    bus_width = 5120
    return Properties(
        name=device.kind,
        gcnArchName=device.kind,
        major=device.capability[0],
        minor=device.capability[1],
        total_memory=device.memory,
        multi_processor_count=device.multiprocessors,
        max_threads_per_multi_processor=threads,
        regs_per_multiprocessor=65536,
        shared_memory_per_multiprocessor=shared << 10,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=(shared - 1) << 10,
        L2_cache_size=cache << 20,
        warp_size=32,
        max_threads_per_block=1024,
        clock_rate=1_410_000,
        # The clock, in kHz, is such that the usual formula gives the device's bandwidth.
        memory_clock_rate=device.bandwidth * 4 // bus_width // 1000,
        memory_bus_width=bus_width,
        uuid="00000000-0000-0000-0000-000000000000",
        **dict.fromkeys(("is_integrated", "is_multi_gpu_board"), 0),
        **dict.fromkeys(("pci_bus_id", "pci_device_id", "pci_domain_id"), 0),
    )


def _always(value: object, names: str) -> dict[str, _Answer]:
    return dict.fromkeys(names.split(), lambda *args, **kwargs: value)


def _about_gpu(answer: Callable[[gpu.Gpu], object]) -> _Answer:
    return lambda emulated, *args, **kwargs: answer(emulated)


def _can_use(kernel: str, emulated: gpu.Gpu, params: Any, debug: bool = False) -> bool:
    if emulated.executes and gpu.module_of(gpu.caller()).startswith("torch."):
        return False  # PyTorch would go on to call the kernel's operator itself.
    operands = params.query, params.key, params.value, params.attn_mask
    call = attention_choice.Attention(
        *operands, params.dropout, params.is_causal, None, params.enable_gqa
    )
    return attention_choice.refusal(kernel, call, emulated.device.capability) is None


def _refuse_graph(*args: object, **kwargs: object) -> None:
    raise FlopsError(
        "A CUDA graph that is captured by hand cannot be counted, because replaying it runs no "
        "operator. Turn the capture off in this test, and count the function that it captures."
    )


_EITHER_API = {
    **_always(True, "is_available"),
    **_always(None, "empty_cache reset_peak_memory_stats reset_accumulated_memory_stats"),
    **_always(0, "memory_allocated max_memory_allocated memory_reserved max_memory_reserved"),
    **_always(streams.DEFAULT, "default_stream"),
    "memory_stats": _about_gpu(lambda emulated: collections.defaultdict(int)),
    **dict.fromkeys(
        ("mem_get_info", "get_memory_info"),
        _about_gpu(lambda emulated: (emulated.device.memory,) * 2),
    ),
    "device_count": _about_gpu(lambda emulated: emulated.count),
    "synchronize": _about_gpu(lambda emulated: emulated.synchronize()),
    "current_stream": _about_gpu(lambda emulated: streams.current()),
    "set_stream": lambda emulated, stream: streams.select(stream),
}
_ANSWERS: dict[object, dict[str, _Answer]] = {
    torch.cuda: {
        **_EITHER_API,
        **_always(True, "is_initialized is_bf16_supported is_tf32_supported"),
        **_always(True, "can_device_access_peer"),
        **_always(None, "init set_device set_rng_state set_rng_state_all set_sync_debug_mode"),
        **_always(None, "reset_max_memory_allocated set_per_process_memory_fraction"),
        **_always(None, "reset_max_memory_cached ipc_collect"),
        **_always(0, "current_device get_sync_debug_mode utilization"),
        **_always("", "memory_summary"),
        **_always(False, "is_current_stream_capturing"),
        "stream": lambda emulated, stream: streams.selected(stream),
        "get_rng_state": _about_gpu(lambda emulated: torch.get_rng_state()),
        "get_rng_state_all": _about_gpu(lambda emulated: [torch.get_rng_state()]),
        "get_device_name": _about_gpu(lambda emulated: emulated.device.kind),
        "get_device_capability": _about_gpu(lambda emulated: emulated.device.capability),
        "get_device_properties": _about_gpu(lambda emulated: _properties(emulated.device)),
        "get_arch_list": _about_gpu(lambda _: [f"sm_{major}{minor}" for major, minor in _LIMITS]),
        "initial_seed": _about_gpu(lambda emulated: torch.initial_seed()),
        **dict.fromkeys(("graph_pool_handle", "make_graphed_callables"), _refuse_graph),
    },
    torch.cuda.CUDAGraph: {"__new__": _refuse_graph},
    torch.cuda.memory: _always(None, "_record_memory_history _dump_snapshot"),
    torch.cuda.profiler: _always(None, "start stop"),
    torch.cuda.nccl: _always(_NCCL_VERSION, "version"),
    torch.distributed: _always(True, "is_nccl_available"),
    torch.accelerator: {
        **_EITHER_API,
        **_always(torch.device("cuda"), "current_accelerator"),
        **_always(None, "set_device_index"),
    },
    torch.backends.cuda: {
        **_always(True, "is_built is_flash_attention_available"),
        **{
            f"can_use_{kernel}_attention": functools.partial(_can_use, kernel)
            for kernel in ("flash", "efficient", "cudnn")
        },
    },
    torch.backends.cudnn: {**_always(True, "is_available"), **_always(_CUDNN_VERSION, "version")},
}
# These do nothing for any caller, since PyTorch's own helpers call them for the user.
_IGNORED: dict[object, str] = {
    torch.Tensor: "record_stream",
    torch.cuda.nvtx: "range_push range_pop range_start range_end mark",
    torch.cuda.device: "__init__ __enter__ __exit__",
}


class Runtime:
    """PyTorch's own code is still told that there is no GPU, since it would try to use one."""

    def __init__(self) -> None:
        self._caches: set[Callable[[], object]] = set()

    def install(self, patches: Patches) -> None:
        patches.callback(self._clear_caches)
        for owner, answers in _ANSWERS.items():
            for name, answer in answers.items():
                # Swapping the code also reaches a function that was imported by name.
                if (function := getattr(owner, name, None)) is not None:
                    patches.intercept(function, functools.partial(self._answer, answer))
        for owner, names in _IGNORED.items():
            for name in names.split():
                patches.wrap(owner, name, _ignore)
        patches.intercept(torch.accelerator.current_device_index, _device_index)
        patches.wrap(torch, "get_device_module", self._device_module)
        for real, stand_in in streams.STAND_INS.items():
            make = functools.partial(self._answer, stand_in.make, real.__new__)
            patches.set(real, "__new__", staticmethod(make))
        patches.set(torch, "Generator", _AnyGenerator)

    def _asked_gpu(self) -> gpu.Gpu | None:
        """Return the GPU that the caller of the running patch is told of."""
        emulated = gpu.current()
        if emulated is None:
            return None
        frame = gpu.caller()
        module = gpu.module_of(frame)
        if not (gpu.is_told(frame) or _asks_for_compiled_code(module, frame.f_code.co_name)):
            return None
        if frame.f_code.co_name == "<module>" and not emulated.may_tell_import(module):
            return None
        if clear := getattr(frame.f_globals.get(frame.f_code.co_name), "cache_clear", None):
            self._caches.add(clear)  # A cached function would keep the answer for good.
        return emulated

    def _clear_caches(self) -> None:
        while self._caches:
            self._caches.pop()()

    def _answer(
        self, answer: _Answer, original: _Function, /, *args: object, **kwargs: object
    ) -> object:
        emulated = self._asked_gpu()
        return original(*args, **kwargs) if emulated is None else answer(emulated, *args, **kwargs)

    def _device_module(self, original: _Function, device: object = None) -> object:
        return torch.cuda if device is None and self._asked_gpu() else original(device)


def _asks_for_compiled_code(module: str, function: str) -> bool:
    """Dynamo folds in some answers while it traces, and makes graph nodes of other questions."""
    return module == "torch._dynamo.variables.torch" or (module, function) in (
        ("torch._dynamo.utils", "run_node"),
        ("torch.fx.interpreter", "call_function"),
    )


def _ignore(original: _Function, /, *args: object, **kwargs: object) -> object:
    return None if gpu.current() else original(*args, **kwargs)


def _device_index(original: _Function) -> object:
    """Even PyTorch's own code gets the emulated GPU's index.

    Dynamo's guards ask for it, and on a machine without a GPU the true call raises an error.
    """
    return 0 if gpu.current() else original()


_Generator = torch.Generator


class _GeneratorMaker(type):
    """Stands for the type of `torch.Generator`, a class in C whose `__new__` cannot be patched."""

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return _Generator("cpu" if gpu.current() and gpu.names_gpu(device) else device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)

    def __getattr__(cls, attribute: str) -> object:
        return getattr(_Generator, attribute)


_AnyGenerator = _GeneratorMaker("Generator", (), {})

"""What `torch.cuda` answers the model under `.using(device="cuda")`: one idle A100."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import callers
from pytest_flops.engines.torch.activity import Activity

_Function = Callable[..., object]


@dataclass(frozen=True)
class _Properties:
    """Kernels' launchers choose their block sizes by these."""

    name: str = "NVIDIA A100 (emulated)"
    major: int = 8
    minor: int = 0
    total_memory: int = 80 << 30
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    shared_memory_per_multiprocessor: int = 164 << 10
    L2_cache_size: int = 40 << 20
    warp_size: int = 32
    max_threads_per_block: int = 1024
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 163 << 10
    clock_rate: int = 1_410_000  # kHz
    memory_clock_rate: int = 1_593_000
    memory_bus_width: int = 5120
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_bus_id: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    gcnArchName: str = "NVIDIA A100 (emulated)"
    uuid: str = "00000000-0000-0000-0000-000000000000"


def _nothing(*args: object, **kwargs: object) -> None:
    pass


class _Event:
    """Has always happened."""

    __init__ = record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: object) -> float:
        return 0.0


class _Stream:
    """Has always finished. It is a context manager, as the real one is."""

    device = torch.device("cuda", 0)
    cuda_stream = device_index = priority = 0
    __init__ = __exit__ = wait_stream = wait_event = synchronize = _nothing

    def __enter__(self) -> Self:
        return self

    def query(self) -> bool:
        return True

    def record_event(self, event: object = None) -> object:
        return event or _Event()


_A100 = _Properties()
_ANSWERS: dict[str, object] = {
    **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
    **dict.fromkeys(("init", "synchronize", "set_device", "set_stream", "empty_cache")),
    **dict.fromkeys(("reset_peak_memory_stats", "set_rng_state")),
    **dict.fromkeys(("memory_allocated", "max_memory_allocated"), 0),
    **dict.fromkeys(("memory_reserved", "max_memory_reserved"), 0),
    **dict.fromkeys(("current_stream", "default_stream"), _Stream()),
    "current_device": 0,
    "device_count": 1,
    "is_current_stream_capturing": False,
    "stream": contextlib.nullcontext(),
    "get_device_name": _A100.name,
    "get_device_capability": (_A100.major, _A100.minor),
    "get_device_properties": _A100,
    "mem_get_info": (_A100.total_memory, _A100.total_memory),
}
_ACCELERATOR_ANSWERS: dict[str, object] = {
    **{name: _ANSWERS[name] for name in ("is_available", "device_count", "current_stream")},
    "synchronize": None,
    "current_accelerator": torch.device("cuda"),
    "current_device_index": 0,
}
_NVTX = ("range_push", "range_pop", "range_start", "range_end", "mark")


class CudaRuntime:
    """PyTorch's own code still gets the true answers, since it would act on them."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._caches: set[Callable[[], object]] = set()

    def install(self, patches: Patches) -> None:
        patches.callback(self._clear_caches)
        for module, answers in ((torch.cuda, _ANSWERS), (torch.accelerator, _ACCELERATOR_ANSWERS)):
            for name, answer in answers.items():
                patches.wrap(module, name, functools.partial(self._answer, answer))
        patches.wrap(torch.cuda, "get_rng_state", self._rng_state)
        patches.wrap(torch.Tensor, "record_stream", functools.partial(self._quietly, None))
        for name in _NVTX:
            patches.wrap(torch.cuda.nvtx, name, functools.partial(self._quietly, 0))
        for cls in (torch.cuda.device, torch.cuda.StreamContext):
            for name in ("__init__", "__enter__", "__exit__"):
                patches.wrap(cls, name, functools.partial(self._quietly, None))
        self._replace(patches, torch.cuda, "Stream", _Stream)
        self._replace(patches, torch.cuda, "Event", _Event)
        self._replace(patches, torch, "Generator", functools.partial(_generator, torch.Generator))

    def _is_asked_by_model(self) -> bool:
        if not self._activity.is_on:
            return False
        frame = callers.caller()
        # A module that is imported now, or a cached function, would keep the answer for good.
        if not callers.is_models(frame) or frame.f_code.co_name == "<module>":
            return False
        if clear := getattr(frame.f_globals.get(frame.f_code.co_name), "cache_clear", None):
            self._caches.add(clear)
        return True

    def _clear_caches(self) -> None:
        while self._caches:
            self._caches.pop()()

    def _answer(
        self, answer: object, original: _Function, /, *args: object, **kwargs: object
    ) -> object:
        return answer if self._is_asked_by_model() else original(*args, **kwargs)

    def _quietly(
        self, answer: object, original: _Function, /, *args: object, **kwargs: object
    ) -> object:
        return answer if self._activity.is_on else original(*args, **kwargs)

    def _rng_state(self, original: _Function, /, *args: object, **kwargs: object) -> object:
        return torch.get_rng_state() if self._is_asked_by_model() else original(*args, **kwargs)

    def _replace(self, patches: Patches, owner: object, name: str, make: _Function) -> None:
        """Put a class in place of one of PyTorch's, for which `isinstance` still works."""
        real, is_asked_by_model = getattr(owner, name), self._is_asked_by_model
        kinds = (real, make) if isinstance(make, type) else real

        class Maker(type):
            """Makes the stand-in for the model, and the real thing for anyone else."""

            def __call__(cls, *args: object, **kwargs: object) -> object:
                return (make if is_asked_by_model() else real)(*args, **kwargs)

            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, kinds)

            def __getattr__(cls, attribute: str) -> object:
                return getattr(real, attribute)

        patches.set(owner, name, Maker(name, (), {}))


def _generator(real: type[torch.Generator], device: object = None) -> torch.Generator:
    return real()

"""The emulated GPU that a thread sees, and which code is told of it.

Autograd refuses tensors of a device that is not there, so every tensor stays on the CPU underneath.
Only the user's code is told of the GPU, and what it asks of that device is translated back.
"""

from __future__ import annotations

import abc
import contextlib
import sys
from collections.abc import Iterator
from types import FrameType

import torch

from pytest_flops.devices import Device

CUDA = torch.device("cuda", 0)

# These packages would act on a GPU in ways that cannot be translated, so they get the truth.
_INSIDERS = frozenset({"torch", "triton", "pytest_flops"})
# These parts of PyTorch are plain Python whose choices depend on the device, like a model's.
_TOLD = (
    "torch.optim.",
    "torch.random",
    "torch.amp.grad_scaler",
    "torch.cuda.amp.common",
    "torch.autograd.graph",
    "torch.nn.modules.module",
    "torch.nn.attention.bias",
    "torch._higher_order_ops.associative_scan",
)
# A call passes through these modules on its way to a patch. The rest of our code is a caller.
_PATCHES = frozenset(
    f"pytest_flops.engines.{name}"
    for name in ("shared.patching", "torch.cuda.runtime", "torch.cuda.translation")
)


class Gpu(abc.ABC):
    """One emulated GPU. A count has one, and a `fake_device` block has one between its counts."""

    def __init__(self, device: Device, count: int) -> None:
        self.device = device
        self.count = count  # The machine has this many GPUs.
        self.executes = False  # Every operator really runs, which a GPU's own operators cannot.
        # This says whether new tensors are on the host. None leaves it to their operands.
        self.makes_on_host: bool | None = None

    @property
    @abc.abstractmethod
    def is_on(self) -> bool:
        """Whether the code that is running now sees this GPU."""

    @abc.abstractmethod
    def is_on_host(self, tensor: torch.Tensor) -> bool: ...

    @abc.abstractmethod
    def put(self, tensors: object, on_host: bool) -> None:
        """Say where tensors are that exist already."""

    def put_on_host(self, tensors: object) -> None:
        self.put(tensors, on_host=True)

    @abc.abstractmethod
    def made_from_data(self, tensor: torch.Tensor, on_host: bool) -> None:
        """Take in a tensor that was filled from Python's numbers, which no dispatch mode sees."""

    @abc.abstractmethod
    def note_read(self, tensor: torch.Tensor) -> None:
        """The user's code is about to read the tensor's values."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """The host waits until the GPU has done all its work."""

    def select(self, stream: object) -> None:  # noqa: B027
        """The work from now on runs on this stream."""

    @abc.abstractmethod
    def may_tell_import(self, module: str) -> bool:
        """Say whether a module that is being imported may see the GPU, which it would remember."""

    @contextlib.contextmanager
    def placing(self, on_host: bool | None) -> Iterator[None]:
        """Tensors that the block makes are on the host, or on the GPU, whatever their operands."""
        before, self.makes_on_host = self.makes_on_host, on_host
        try:
            yield
        finally:
            self.makes_on_host = before


opened: list[Gpu] = []


def current() -> Gpu | None:
    for gpu in reversed(opened):
        if gpu.is_on:
            return gpu
    return None


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_ours(frame: FrameType) -> bool:
    return module_of(frame).startswith("pytest_flops.")


def is_told(frame: FrameType) -> bool:
    return is_module_told(module_of(frame))


def is_module_told(module: str) -> bool:
    return module.partition(".")[0] not in _INSIDERS or module.startswith(_TOLD)


def caller() -> FrameType:
    """Return the frame that called the patch which is running."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_patch(frame):
        frame = frame.f_back
    return frame


def _is_patch(frame: FrameType) -> bool:
    # A function whose code was swapped runs our code with the globals of its own module.
    return module_of(frame) in _PATCHES or "_flops_around" in frame.f_code.co_varnames


def names_gpu(device: object) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")

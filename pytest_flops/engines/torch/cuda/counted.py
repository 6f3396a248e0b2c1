"""The emulated GPU during a count: what lies on the host, what is copied, and who waits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import torch

from pytest_flops.devices import Device
from pytest_flops.engines.torch import compat as torch_compat
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.cuda import compat, idle, streams
from pytest_flops.engines.torch.cuda.gpu import Gpu
from pytest_flops.engines.torch.forms import stored_tensors, tensors_in
from pytest_flops.engines.torch.memory.allocations import Backed, Storage
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.model.operation import Kernel, Operation
from pytest_flops.model.trace import Block

_COPIES = frozenset({"copy", "_to_copy", "_foreach_copy"})
_NUMBER_BYTES = 8  # One number that is read back, such as a loss, has not been offloaded.
_FIRST_LANE = 100  # The lanes below this are those of collectives.
_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_TF32_KERNELS = (Kernel.PRODUCT, Kernel.CONVOLUTION)


class CountedGpu(Gpu):
    """Every tensor is on the GPU, except what the model makes on the host or moves there."""

    def __init__(self, context: Context, device: Device, count: int) -> None:
        super().__init__(device, count)
        self._meters = context.meters
        self._storages = context.meters.storages
        self.is_named = context.settings.options.named_device is not None
        self.executes = context.settings.executes
        self._has_host_tensors = False
        # These blocks are on the host for the model's own bookkeeping, and hold nothing offloaded.
        self._scratch: set[Block] = set()
        self._lanes: dict[object, int] = {streams.DEFAULT: 0}

    def open(self) -> None:
        self._meters.recorder.adjustments.append(self._adjust)
        for memory in idle.moved_to_host():
            with torch_compat.modes_paused():
                tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory)
            self._move(self._storages.of(tensor), on_host=True)

    def close(self) -> None:
        for block in self._scratch:
            block.nbytes = 0

    @property
    def is_on(self) -> bool:
        return self._meters.activity.is_on

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        return self._has_host_tensors and any(part.is_on_host for part in self._known(tensor))

    def _known(self, tensor: torch.Tensor) -> list[Storage]:
        """Return those of a tensor's storages that the count has seen."""
        with compat.functions_paused():
            parts, find = stored_tensors(tensor), self._storages.real.storage_of
            found = (part.backing if isinstance(part, Backed) else find(part) for part in parts)
            return [storage for storage in found if storage is not None]

    def put(self, tensors: object, on_host: bool) -> None:
        with compat.functions_paused():
            for storage in self._storages.under(tensors_in(tensors)):
                self._move(storage, on_host)

    def _move(self, storage: Storage, on_host: bool) -> None:
        storage.is_on_host, storage.is_remote = on_host, self.is_named and not on_host
        self._has_host_tensors |= on_host
        if (block := storage.block) is not None:
            block.is_on_host = on_host
            is_scratch = on_host and not (storage.is_derived and storage.nbytes > _NUMBER_BYTES)
            (self._scratch.add if is_scratch else self._scratch.discard)(block)

    def made_from_data(self, tensor: torch.Tensor, on_host: bool) -> None:
        self.put(tensor, on_host)
        if not on_host and tensor.numel():  # The numbers come from the host in a blocking copy.
            self.synchronize()

    def note_read(self, tensor: torch.Tensor) -> None:
        """The count's own patches see the read."""

    def synchronize(self) -> None:
        if self.is_named:
            self._meters.recorder.record_host_sync(self._meters.ownership.here())

    def select(self, stream: object) -> None:
        self._meters.recorder.lane = self._lanes.setdefault(stream, _FIRST_LANE + len(self._lanes))

    def may_tell_import(self, module: str) -> bool:
        if idle.is_open():
            return True
        self._meters.tree.remark(
            f"The module {module} looked for a GPU while the count imported it, and was told that "
            "there is none. Import it inside a `fake_device` block to count its GPU branches."
        )
        return False

    def _adjust(
        self,
        operation: Operation,
        frame: Frame,
        reads: Sequence[Storage],
        writes: Sequence[Storage],
    ) -> Operation:
        if self.makes_on_host or self._has_host_tensors:
            operation = self._placed(operation, reads, writes)
        if not self.is_named:
            return operation
        if self.makes_on_host is False or any(storage.is_remote for storage in reads):
            for storage in writes:  # Reading it waits for the GPU, whatever its values come from.
                storage.is_remote = True
        if operation.work.matmul and operation.product_dtype == "float32":
            is_math = operation.attention is not None and operation.attention.name == "math"
            if is_math or operation.kernel in _TF32_KERNELS or operation.name in _RECURRENT:
                uses_cudnn = operation.kernel is Kernel.CONVOLUTION or operation.name in _RECURRENT
                return _in_float32(operation, uses_cudnn, compat.uses_tf32(uses_cudnn))
        return operation

    def _placed(
        self, operation: Operation, reads: Sequence[Storage], writes: Sequence[Storage]
    ) -> Operation:
        """Put a call's new results on their side, and return the call as the GPU sees it."""
        on_host = self.makes_on_host
        if on_host is None:
            on_host = bool(reads) and all(storage.is_on_host for storage in reads)
        for storage in writes:
            if storage not in reads and (on_host or storage.is_on_host):
                self._move(storage, on_host)
        hosts = [storage for storage in (*reads, *writes) if storage.is_on_host]
        if not hosts or operation.is_host_sync:
            return operation
        is_mixed = len(hosts) < len(reads) + len(writes)
        for storage in writes:
            is_offloaded = (is_mixed or storage.is_derived) and storage.nbytes > _NUMBER_BYTES
            if is_offloaded and storage.block is not None:
                self._scratch.discard(storage.block)
        if not is_mixed:
            return _on_host(operation)
        if operation.name in _COPIES:
            return _as_transfer(operation)
        if all(len(spec.shape) for spec in operation.operands) and "index" not in operation.name:
            # A GPU would refuse these operands, so the model was written without a device in mind.
            for storage in hosts:
                if storage.block in self._scratch:
                    self._move(storage, on_host=False)
        return operation


@functools.lru_cache(maxsize=4096)
def _on_host(operation: Operation) -> Operation:
    return dataclasses.replace(operation, kernel=Kernel.NONE, launches=0, moved_bytes=0)


@functools.lru_cache(maxsize=4096)
def _as_transfer(operation: Operation) -> Operation:
    """A copy engine moves the bytes without a kernel, and touches the GPU's memory only once."""
    nbytes = operation.moved_bytes // 2
    return dataclasses.replace(
        operation, kernel=Kernel.COPY, launches=0, moved_bytes=nbytes, transfer_bytes=nbytes
    )


@functools.lru_cache(maxsize=4096)
def _in_float32(operation: Operation, uses_cudnn: bool, uses_tf32: bool) -> Operation:
    if uses_tf32:
        return dataclasses.replace(operation, product_dtype="tf32")
    switch = (
        "`torch.backends.cudnn.allow_tf32` is off"
        if uses_cudnn
        else 'TF32 is off, which `torch.set_float32_matmul_precision("high")` turns on'
    )
    return dataclasses.replace(operation, reason=operation.reason or switch)

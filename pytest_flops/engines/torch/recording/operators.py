"""What one operator's call adds to the meters."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch.nn.parameter import is_lazy

from pytest_flops.engines.torch.forms import tensors_in
from pytest_flops.engines.torch.memory.allocations import Backed, Storage
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.engines.torch.recording.meters import Meters
from pytest_flops.engines.torch.recording.recorder import DATAFLOW
from pytest_flops.engines.torch.rules import attention
from pytest_flops.engines.torch.rules.operations import operation_of
from pytest_flops.engines.torch.rules.operators import Operator
from pytest_flops.engines.torch.rules.registry import Fused, Knowledge
from pytest_flops.model.operation import FREE, Operation, Work
from pytest_flops.model.tree import join_path

_MASK_DTYPES = (torch.bool, torch.uint8)


class OperatorMeter:
    """Follows an operator's operands, and records its cost."""

    def __init__(self, meters: Meters, known: Knowledge) -> None:
        self._meters = meters
        self._known = known
        self._storages = meters.storages
        self._recorder = meters.recorder

    def read(self, tensors: list[torch.Tensor], frame: Frame) -> list[Storage]:
        """Return the storages of a call's operands, which cannot stay hidden once they are read."""
        storages: list[Storage] = []
        for tensor in tensors:
            if isinstance(tensor, Backed):
                storages.append(tensor.backing)
            else:
                storages += self._storages.under(tensor)
        for storage in storages:
            if storage.block is None and not frame.hidden:
                self._storages.allocations.reveal([storage], frame)
        return storages

    def note_host_read(
        self, operator: Operator, frame: Frame, args: Sequence[object], kwargs: dict[str, object]
    ) -> None:
        """Record a host sync if the operator's result, or its shape, needs values from
        the device.
        """
        read = tensors_in((args, kwargs))
        if operator.name == "index":
            read = [index for index in read[1:] if index.dtype in _MASK_DTYPES]
        elif operator.name == "masked_select":
            read = read[1:]
        elif kwargs.get("output_size") is not None:
            read = []
        if awaited := [storage for storage in self._storages.under(read) if storage.is_awaited]:
            self._recorder.record_host_sync(frame, awaited)

    def charge(
        self,
        operator: Operator,
        frame: Frame,
        args: Sequence[object],
        kwargs: dict[str, object],
        result: object,
        reads: Sequence[Storage] = (),
        writes: Sequence[Storage] = (),
    ) -> Operation | None:
        """Record a call by its rule. Return the record if it holds for any call that is alike."""
        is_unseen = frame.muted and (frame.region is None or frame.region.has_run is not False)
        # A lazy parameter has no shape yet, so no rule could read it.
        if is_unseen or (args and isinstance(args[0], torch.Tensor) and is_lazy(args[0])):
            if is_unseen:
                self._recorder.record(DATAFLOW, frame, reads, writes)
            return None
        tree, call = self._meters.tree, operator.call(args, kwargs, result, self._known)
        cost = FREE if operator.rule is None else operator.rule(call)
        work = cost if isinstance(cost, Work) else cost.forward if isinstance(cost, Fused) else FREE
        operation = operation_of(operator, call, work)
        if operator.rule is not None and operator.name in attention.KERNEL_OF:
            operation = attention.with_kernel(operation, operator.rule, call)
        gap = operator.gap(call, frame.node.path) if operator.rule is None else None
        if gap is not None and not frame.muted:
            tree.cannot_count(gap)
            operation = dataclasses.replace(operation, name=gap.op, is_uncounted=True)
        self._recorder.record(operation, frame, reads, writes)
        if isinstance(cost, Fused):
            self._meters.fused.charge_gradient_later(operation, cost, frame)
        elif not isinstance(cost, Work):
            for child, share in cost.items():
                node = tree.nodes.get(join_path(frame.node.path, child)) if child else None
                part = dataclasses.replace(operation, work=share, moved_bytes=0, launches=0)
                self._recorder.record(part, dataclasses.replace(frame, node=node or frame.node))
        return operation if isinstance(cost, Work) and operator.rule is not None else None


def any_derived(storages: Sequence[Storage]) -> bool:
    """Return whether any of these storages has values that come from weights or inputs."""
    return True in [storage.is_derived for storage in storages]

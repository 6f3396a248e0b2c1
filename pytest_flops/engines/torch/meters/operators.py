"""What one operator's call adds to the meters."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.forms import tensors_in
from pytest_flops.engines.torch.meters.bundle import Meters
from pytest_flops.engines.torch.meters.storages import Backed, Storage
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.engines.torch.rules.operations import operation_of
from pytest_flops.engines.torch.rules.operators import Operator
from pytest_flops.engines.torch.rules.registry import Fused, Knowledge
from pytest_flops.model.operation import FREE, Operation, Work
from pytest_flops.model.tree import join_path

_MASK_DTYPES = (torch.bool, torch.uint8)

_LAZY = (UninitializedParameter, UninitializedBuffer)


class OperatorMeter:
    """Follows an operator's operands, and records its cost."""

    def __init__(self, meters: Meters, known: Knowledge) -> None:
        self._meters = meters
        self._known = known
        self._storages = meters.storages
        self._activations = meters.activations
        self._recorder = meters.recorder

    def read(self, tensors: list[torch.Tensor], frame: Frame) -> bool:
        """Returns whether any of the operands comes from weights or inputs."""
        storages: list[Storage] = []
        for tensor in tensors:
            if isinstance(tensor, Backed):
                storages.append(tensor.backing)
            else:
                storages += self._storages.under(tensor)
        if not frame.hidden:
            self._storages.reveal(storages, frame)
            if self._activations.is_reading and not frame.aside and not compat.is_accumulating():
                self._activations.read(storages, frame.node)
        return any(storage.is_derived for storage in storages)

    def note_host_read(
        self, operator: Operator, frame: Frame, args: Sequence[object], kwargs: dict[str, object]
    ) -> None:
        """For an operator whose result, or its shape, the host may have to wait for."""
        read = tensors_in((args, kwargs))
        if operator.name == "index":
            read = [index for index in read[1:] if index.dtype in _MASK_DTYPES]
        elif operator.name == "masked_select":
            read = read[1:]
        elif kwargs.get("output_size") is not None:
            read = []
        if any(storage.is_awaited for storage in self._storages.under(read)):
            self._recorder.record_host_sync(frame)

    def record(self, operation: Operation, frame: Frame) -> None:
        if frame.region is not None and frame.region.has_run is False and operation.work.matmul:
            frame.region.has_run = True
        self._recorder.record(operation, frame)

    def charge(
        self,
        operator: Operator,
        frame: Frame,
        args: Sequence[object],
        kwargs: dict[str, object],
        result: object,
    ) -> None:
        """Ask the operator's rule."""
        if frame.muted and (frame.region is None or frame.region.has_run is not False):
            return
        if args and isinstance(args[0], _LAZY):  # it has no shape yet
            return
        tree, call = self._meters.tree, operator.call(args, kwargs, result, self._known)
        if operator.rule is None:
            gap = operator.gap(call, frame.node.path)
            if gap is not None and not frame.muted:
                tree.cannot_count(gap)
        cost = FREE if operator.rule is None else operator.rule(call)
        if isinstance(cost, Work):
            self.record(operation_of(operator, call, cost), frame)
        elif isinstance(cost, Fused) and frame.muted:
            self.record(operation_of(operator, call, cost.forward), frame)
        elif isinstance(cost, Fused):
            self._meters.fused.charge(operation_of(operator, call, cost.forward), cost, frame)
        else:
            whole = operation_of(operator, call, FREE)
            self.record(whole, frame)
            for child, work in cost.items():
                node = tree.nodes.get(join_path(frame.node.path, child)) if child else None
                part = dataclasses.replace(whole, work=work, moved_bytes=0)
                self.record(part, dataclasses.replace(frame, node=node or frame.node))

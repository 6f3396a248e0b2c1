"""What one operator's call adds to the meters."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch.nn.parameter import is_lazy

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
        is_derived = False
        for storage in storages:
            is_derived |= storage.is_derived
            if storage.block is None and not frame.hidden:
                self._storages.reveal([storage], frame)
        is_seen = self._activations.is_reading and not (frame.hidden or frame.aside)
        if is_seen and not (frame.muted and compat.is_accumulating()):
            self._activations.read(storages, frame.node)
        return is_derived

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

    def charge(
        self,
        operator: Operator,
        frame: Frame,
        args: Sequence[object],
        kwargs: dict[str, object],
        result: object,
    ) -> Operation | None:
        """Ask the operator's rule. Returns the record, if one says all there is to say."""
        if frame.muted and (frame.region is None or frame.region.has_run is not False):
            return None
        if args and isinstance(args[0], torch.Tensor) and is_lazy(args[0]):  # it has no shape yet
            return None
        tree, call = self._meters.tree, operator.call(args, kwargs, result, self._known)
        if operator.rule is None:
            gap = operator.gap(call, frame.node.path)
            if gap is not None and not frame.muted:
                tree.cannot_count(gap)
        cost = FREE if operator.rule is None else operator.rule(call)
        if isinstance(cost, Work):
            self._recorder.record(operation := operation_of(operator, call, cost), frame)
            return None if operator.rule is None else operation
        if isinstance(cost, Fused) and frame.muted:
            self._recorder.record(operation_of(operator, call, cost.forward), frame)
        elif isinstance(cost, Fused):
            self._meters.fused.charge(operation_of(operator, call, cost.forward), cost, frame)
        else:
            whole = operation_of(operator, call, FREE)
            self._recorder.record(whole, frame)
            for child, work in cost.items():
                node = tree.nodes.get(join_path(frame.node.path, child)) if child else None
                part = dataclasses.replace(whole, work=work, moved_bytes=0)
                self._recorder.record(part, dataclasses.replace(frame, node=node or frame.node))
        return None

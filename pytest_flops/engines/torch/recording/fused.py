"""Calls that are charged as a whole, in place of the kernels that happen to run them."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch.autograd.graph import Node as AutogradNode

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.forms import bytes_of, tensors_in
from pytest_flops.engines.torch.memory.allocations import Kept
from pytest_flops.engines.torch.memory.storages import Storages
from pytest_flops.engines.torch.ownership import Frame, Ownership, Region, makes_node
from pytest_flops.engines.torch.recording.recorder import DATAFLOW, Recorder
from pytest_flops.engines.torch.rules.operations import fused_operation
from pytest_flops.engines.torch.rules.registry import Fused, Saved
from pytest_flops.model.operation import FREE, Kernel, Operation, Phase
from pytest_flops.model.tree import Uncounted

_Result = TypeVar("_Result")


class _Edges(list[AutogradNode | None]):
    """The nodes that receive the gradients of a call's operands."""

    __slots__ = ("__weakref__",)


class Unfused(Fused):
    """A cost that replaces only the FLOPs of the kernels underneath. They keep all their bytes."""


class _UnfusedRegion(Region):
    """The region of a call whose cost is `Unfused`."""


class FusedCalls:
    """Charges such a call's work, traffic and memory, in both passes."""

    def __init__(self, ownership: Ownership, recorder: Recorder, storages: Storages) -> None:
        self._ownership = ownership
        self._recorder = recorder
        self._storages = storages
        self._edges: list[_Edges] = []
        # Autograd has made no node for the calls on a DTensor's shards, but one for the whole call.
        self.is_on_shards = False

    def run(
        self,
        op: str,
        cost: Fused,
        operands: list[torch.Tensor],
        run: Callable[[], _Result],
        if_unknown: Uncounted | None = None,
        runs_kernels: bool = True,
        describe: Callable[[Operation], Operation] | None = None,
    ) -> _Result:
        """Charge `cost` in place of the operators that `run()` calls.

        A declared call gives `if_unknown`, which is listed as uncounted if its backward pass has no
        cost. `describe` may add to the call's record.
        """
        __tracebackhide__ = True
        outside = self._ownership.here()
        if outside.muted:
            return run()
        is_fused = not isinstance(cost, Unfused)
        region = (Region if is_fused else _UnfusedRegion)(op, outside, if_unknown is not None)
        if not is_fused and _without_flops not in self._recorder.adjustments:
            self._recorder.adjustments.insert(0, _without_flops)
        is_selective = compat.is_selective_checkpoint()
        if is_selective and runs_kernels and cost.forward.matmul and not region.is_declared:
            region.has_run = False  # The checkpoint may hand out the result that it saved.
        edges, kept, results = _edges(cost), Kept(), []
        first = compat.next_sequence_number()
        try:
            with (
                self._ownership.changed(
                    muted=is_fused, hidden=cost.saved is not None, region=region
                ),
                self._storages.allocations.anchoring(kept),
            ):
                result = run()
            results = tensors_in(result)
        finally:  # A recomputation raises as soon as it has what the gradient needs.
            operation = fused_operation(op, operands, results, cost.forward)
            if describe is not None:
                operation = describe(operation)
            if not is_fused:
                operation = _without_bytes(operation)
            is_charged = region.has_run is not False or outside.phase is Phase.FORWARD
            self.record(operation if is_charged else None, outside, operands, results)
        is_kept = weakref.ref(kept)
        del kept
        if cost.saved is not None and (anchored := is_kept()) is not None:
            saved = Saved(extra_bytes=cost.saved.extra_bytes) if is_selective else cost.saved
            self._keep(anchored, saved, results, outside)
        self._expect_backward(region, operation, cost, weakref.ref(edges), is_kept, if_unknown)
        for node in filter(None, (tensor.grad_fn for tensor in results)):
            if compat.sequence_number(node) >= first:
                # Holding it here would keep the graph alive.
                compat.keep_alive_with(node, self, edges)
                compat.free_without_recursion(node)
                if isinstance(node, compat.PYTHON_NODE):  # Its backward pass may run no operator.
                    node.register_prehook(self._on_gradient)
        return result

    def record(
        self, operation: Operation | None, frame: Frame, operands: object, results: object
    ) -> None:
        """Give the results their memory, and charge the operation if there is one."""
        storages = self._storages
        storages.allocations.reveal(written := storages.under(results), frame)
        if operation is not None:
            self._recorder.record(operation, frame, storages.under(operands), written)

    def _keep(self, kept: Kept, saved: Saved, results: list[torch.Tensor], frame: Frame) -> None:
        kept += self._storages.under([saved.operands, [results[i] for i in saved.results]])
        if saved.extra_bytes:
            kept.append(self._storages.allocations.new(saved.extra_bytes, frame, is_derived=True))

    def _on_gradient(self, gradients: object) -> None:
        self._ownership.here()

    def charge_gradient_later(self, operation: Operation, cost: Fused, frame: Frame) -> None:
        """Expect the backward pass of an operator for which autograd has just made one node."""
        if not (frame.muted or self.is_on_shards) and makes_node(cost.operands):
            region, now = Region(operation.name, frame, False), compat.next_sequence_number()
            self._ownership.mark(dataclasses.replace(frame, muted=True, region=region), now - 1)
            self._ownership.mark(frame, now)
            self._edges.append(_edges(cost))
            self._expect_backward(region, operation, cost, weakref.ref(self._edges[-1]))

    def _expect_backward(
        self,
        region: Region,
        forward: Operation,
        cost: Fused,
        edges: Callable[[], Sequence[AutogradNode | None] | None],
        kept: Callable[[], Kept | None] = lambda: None,
        if_unknown: Uncounted | None = None,
    ) -> None:
        # Nothing here refers to a tensor, whose memory would then never be released.
        work_for, is_hidden = cost.backward, cost.saved is not None
        sizes = [sum(map(bytes_of, tensors_in(operand))) for operand in cost.operands]
        asked = [makes_node(operand) for operand in cost.operands]

        def on_backward(phase: Phase) -> None:
            nodes = edges()
            needs = asked if nodes is None else [bool(n and compat.is_wanted(n)) for n in nodes]
            frame = dataclasses.replace(region.outside, phase=phase)
            if is_hidden:
                self._storages.allocations.begin_fused_gradient(frame)
            work, saved = work_for(*needs), (is_hidden and kept()) or ()
            if work is not None:
                written = sum(size for size, need in zip(sizes, needs, strict=True) if need)
                gradient = forward.gradient(work, written)
                if isinstance(region, _UnfusedRegion):
                    gradient = _without_bytes(gradient)
                self._recorder.record(gradient, frame, saved)
                return
            self._recorder.write(DATAFLOW, frame.node, phase, saved, repeats=0)
            if if_unknown is not None:
                self._recorder.tree.cannot_count(if_unknown)

        region.on_backward = on_backward


def _without_bytes(operation: Operation) -> Operation:
    return dataclasses.replace(operation, moved_bytes=0, launches=0)


def _without_flops(operation: Operation, frame: Frame, *storages: object) -> Operation:
    """Take the FLOPs off a kernel of an unfused call, since the call as a whole has them."""
    if not isinstance(frame.region, _UnfusedRegion) or not any(operation.work):
        return operation
    if operation.work.matmul and frame.region.has_run is False:
        frame.region.has_run = True
    kernel = Kernel.COPY if operation.work.matmul else operation.kernel
    return dataclasses.replace(operation, work=FREE, kernel=kernel)


def _edges(cost: Fused) -> _Edges:
    return _Edges(compat.gradient_node(x) if makes_node(x) else None for x in cost.operands)

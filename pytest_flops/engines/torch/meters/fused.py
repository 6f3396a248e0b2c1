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
from pytest_flops.engines.torch.meters.activations import Activations
from pytest_flops.engines.torch.meters.recorder import Recorder
from pytest_flops.engines.torch.meters.storages import Kept, Storages
from pytest_flops.engines.torch.ownership import Frame, Ownership, Region, makes_node
from pytest_flops.engines.torch.rules.operations import fused_gradient, fused_operation
from pytest_flops.engines.torch.rules.registry import Fused, Saved
from pytest_flops.model.operation import Operation, Phase
from pytest_flops.model.tree import Uncounted

_Result = TypeVar("_Result")


class _Edges(list[AutogradNode | None]):
    """The nodes that receive the gradients of a call's operands."""

    __slots__ = ("__weakref__",)


class FusedCalls:
    """Charges such a call's work, traffic and memory, in both passes."""

    def __init__(
        self, ownership: Ownership, recorder: Recorder, storages: Storages, activations: Activations
    ) -> None:
        self._ownership = ownership
        self._recorder = recorder
        self._storages = storages
        self._activations = activations
        self._edges: list[_Edges] = []

    def run(
        self,
        op: str,
        cost: Fused,
        operands: list[torch.Tensor],
        run: Callable[[], _Result],
        if_unknown: Uncounted | None = None,
        runs_kernels: bool = True,
    ) -> _Result:
        """Charge `cost` for `run()`. A declared call says what to list `if_unknown`."""
        __tracebackhide__ = True
        outside = self._ownership.here()
        if outside.muted:
            return run()
        region = Region(op, outside, is_declared=if_unknown is not None)
        is_selective = compat.is_selective_checkpoint()
        if is_selective and runs_kernels and cost.forward.matmul and not region.is_declared:
            region.has_run = False  # the checkpoint may hand out the result that it saved
        edges, kept, results = _edges(cost), Kept(), []
        first = compat.next_sequence_number()
        try:
            with (
                self._ownership.changed(muted=True, hidden=cost.saved is not None, region=region),
                self._storages.anchoring(kept),
            ):
                result = run()
            results = tensors_in(result)
        finally:  # a recomputation stops as soon as it has what the gradient needs
            operation = fused_operation(op, operands, results, cost.forward)
            if region.has_run is not False or outside.phase is Phase.FORWARD:
                self._recorder.record(operation, outside)
        self._storages.reveal(self._storages.under(results), outside)
        is_kept = weakref.ref(kept)
        del kept
        if cost.saved is not None and (anchored := is_kept()) is not None:
            saved = Saved(extra_bytes=cost.saved.extra_bytes) if is_selective else cost.saved
            self._keep(anchored, saved, results, outside)
        self._expect_backward(region, operation, cost, weakref.ref(edges), is_kept, if_unknown)
        for node in filter(None, (tensor.grad_fn for tensor in results)):
            if compat.sequence_number(node) >= first:
                compat.keep_alive_with(node, self, edges)  # we must not keep the graph alive
                compat.free_without_recursion(node)
                if isinstance(node, compat.PYTHON_NODE):  # its backward may run no operator
                    node.register_prehook(self._on_gradient)
        return result

    def _keep(self, kept: Kept, saved: Saved, results: list[torch.Tensor], frame: Frame) -> None:
        kept += self._storages.under([saved.operands, [results[i] for i in saved.results]])
        if saved.extra_bytes:
            kept.append(self._storages.new(saved.extra_bytes, frame, is_derived=True))

    def _on_gradient(self, gradients: object) -> None:
        self._ownership.here()

    def charge(self, operation: Operation, cost: Fused, frame: Frame) -> None:
        """For an operator seen below autograd, which has just made the operator's one node."""
        self._recorder.record(operation, frame)
        if not frame.muted and makes_node(cost.operands):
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
                self._storages.begin_fused_gradient(frame)
                self._activations.read(kept() or (), frame.node)
            if (work := work_for(*needs)) is not None:
                written = sum(size for size, need in zip(sizes, needs, strict=True) if need)
                self._recorder.record(fused_gradient(forward, written, work), frame)
            elif if_unknown is not None:
                self._recorder.tree.cannot_count(if_unknown)

        region.on_backward = on_backward


def _edges(cost: Fused) -> _Edges:
    return _Edges(compat.gradient_node(x) if makes_node(x) else None for x in cost.operands)

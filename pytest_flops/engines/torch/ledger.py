"""Who owns the operation that is running, and in which pass.

Autograd numbers its nodes in the order that it makes them. The ledger records the owner from each
number on, and a backward operation looks up the number of the node that runs it.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from pytest_flops.common import nest
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.journal import Journal
from pytest_flops.engines.torch.rules.registry import Fused
from pytest_flops.meters.stream import Stream
from pytest_flops.model.operation import FREE, Operation, Phase, Work
from pytest_flops.model.tree import Node, Tree, Uncounted

_Result = TypeVar("_Result")
Charge = tuple[Node, str, Phase, Work]


@dataclass(slots=True, eq=False)
class Frame:
    node: Node
    phase: Phase
    gradient_phase: Phase  # of a backward pass that starts here
    task: int
    muted: bool = False
    region: Region | None = None
    module: Any = None


@dataclass(eq=False)
class Region:
    """A call that is charged as a whole: once now, and once in each backward pass through it."""

    op: str
    outside: Frame
    backward: Callable[..., Work | None]
    if_unknown: Uncounted | None = None
    edges: list[Any] = dataclasses.field(default_factory=list)
    charged_in: int = -1


class Ledger:
    def __init__(self, tree: Tree, journal: Journal | None, gradient_phase: Phase) -> None:
        self.tree = tree
        self.stream = Stream(tree)
        self._journal = journal
        self._stack = [Frame(tree.root, Phase.FORWARD, gradient_phase, compat.graph_task())]
        self.marked = self._stack[0]
        self._starts = [0]
        self._owners = [self.marked]
        self._last_node: tuple[Any, Frame] = None, self.marked
        self._held: list[Charge] | None = None
        self.saw_backward = False

    def here(self) -> Frame:
        top = self._stack[-1]
        task = compat.graph_task()
        return top if task == top.task else self._in_backward(top, task)

    def _in_backward(self, top: Frame, task: int) -> Frame:
        node, phase = compat.running_node(), top.gradient_phase
        self.saw_backward |= phase is Phase.BACKWARD
        if node is None:
            return Frame(top.node, phase, phase, task, top.muted)
        if type(node) is compat.ACCUMULATE_GRAD:
            if self._journal is not None:
                self._journal.before_gradient(node.variable)
            return Frame(top.node, phase, phase, task, muted=True)  # depends on old `.grad`s
        if isinstance(node, compat.PYTHON_NODE) and torch.is_grad_enabled():
            phase = _redone(phase)  # a reentrant checkpoint
        number = compat.sequence_number(node)
        if self._last_node[0] == (number, task, phase):
            return self._last_node[1]
        origin = self._owners[bisect.bisect_right(self._starts, number) - 1]
        if origin.region is not None and not top.muted:
            self._charge_backward(origin.region, task, top.gradient_phase)
        frame = Frame(origin.node, phase, phase, task, origin.muted or top.muted, origin.region)
        self._last_node = (number, task, phase), frame
        return frame

    def _charge_backward(self, region: Region, task: int, phase: Phase) -> None:
        if region.charged_in == task:
            return
        region.charged_in = task
        needs = [edge is not None and compat.is_wanted(edge) for edge in region.edges]
        work = region.backward(*needs)
        if work is not None:
            self._post((region.outside.node, region.op, phase, work))
        elif region.if_unknown is not None:
            self.tree.cannot_count(region.if_unknown)

    def mark(self, owner: Frame, start: int) -> None:
        """Autograd's nodes belong to `owner` from number `start` on."""
        self._starts.append(max(start, self._starts[-1]))
        self._owners.append(owner)
        self.marked = owner

    def claim_new_node(self, frame: Frame) -> None:
        """For a node that a backward pass has just made: it belongs where that pass is."""
        is_gradient_of_region = frame.region is not None and frame is not self._stack[-1]
        owner = frame.region.outside if frame.region and is_gradient_of_region else frame
        self.mark(owner, compat.next_sequence_number() - 1)

    def push(self, frame: Frame) -> None:
        self._stack.append(frame)
        self.mark(frame, compat.next_sequence_number())

    def pop(self) -> None:
        self._stack.pop()
        self.mark(self._stack[-1], compat.next_sequence_number())

    def enter_module(self, module: Any, node: Node | None) -> None:
        """A module without a node belongs to its caller."""
        outer = self.here()
        phase = _redone(outer.phase)
        frame = Frame(
            node or outer.node, phase, phase, outer.task, outer.muted, outer.region, module
        )
        self.push(frame)

    @property
    def running_module(self) -> Any:
        return self._stack[-1].module

    @contextlib.contextmanager
    def changed(self, **changes: Any) -> Iterator[None]:
        self.push(dataclasses.replace(self.here(), **changes))
        try:
            yield
        finally:
            self.pop()

    def as_recomputation(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        """`function`, owned by today's owner whenever a backward pass calls it."""
        owner = self.here()

        def recompute(*args: Any, **kwargs: Any) -> _Result:
            phase = _redone(self._stack[-1].gradient_phase)
            with self.changed(
                node=owner.node, phase=phase, gradient_phase=phase, muted=owner.muted, region=None
            ):
                return function(*args, **kwargs)

        return recompute

    def charge(self, frame: Frame, op: str, work: Work, node: Node | None = None) -> None:
        self.tree.steps += 1
        if not frame.muted and work != FREE:
            self._post((node or frame.node, op, frame.phase, work))

    def _post(self, charge: Charge) -> None:
        if self._held is None:
            self.stream.emit(Operation(charge[1], work=charge[3]), charge[0], charge[2])
        else:
            self._held.append(charge)

    @contextlib.contextmanager
    def holding(self) -> Iterator[list[Charge]]:
        """Collect the block's charges, which count only if they are given to `release`."""
        before, self._held = self._held, []
        try:
            yield self._held
        finally:
            self._held = before

    def release(self, charges: list[Charge]) -> None:
        for charge in charges:
            self._post(charge)

    def run_fused(
        self, op: str, cost: Fused, run: Callable[[], _Result], if_unknown: Uncounted | None = None
    ) -> _Result:
        """Charge `cost` in place of whatever `run` does, in both passes."""
        outside = self.here()
        if outside.muted:
            return run()
        # Charged first, since a recomputation stops as soon as it has what the gradient needs.
        self.charge(outside, op, cost.forward)
        region = Region(op, outside, cost.backward, if_unknown, _edges(cost))
        first = compat.next_sequence_number()
        with self.changed(muted=True, region=region):
            result = run()
        for tensor in nest.leaves(result, torch.Tensor):
            node = tensor.grad_fn
            if isinstance(node, compat.PYTHON_NODE) and compat.sequence_number(node) >= first:
                node.register_prehook(self._on_gradient)  # its backward may run no operator
        return result

    def _on_gradient(self, gradients: Any) -> None:
        self.here()

    def charge_fused(self, frame: Frame, op: str, cost: Fused) -> None:
        """For an operator seen below autograd, which has just made the operator's one node."""
        self.charge(frame, op, cost.forward)
        if not frame.muted and makes_node(cost.operands):
            region, now = Region(op, frame, cost.backward), compat.next_sequence_number()
            self.mark(dataclasses.replace(frame, muted=True, region=region), now - 1)
            self.mark(frame, now)
            region.edges = _edges(cost)


def makes_node(operands: Any) -> bool:
    return torch.is_grad_enabled() and any(
        tensor.requires_grad for tensor in nest.leaves(operands, torch.Tensor)
    )


def _edges(cost: Fused) -> list[Any]:
    return [compat.gradient_node(item) if makes_node(item) else None for item in cost.operands]


def _redone(phase: Phase) -> Phase:
    return Phase.RECOMPUTE if phase is Phase.BACKWARD else phase

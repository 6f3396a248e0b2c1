"""Telling which module and which pass own the operation that is running.

Autograd numbers its nodes in the order in which it makes them. Whenever the owner changes, it is
recorded with the next number. A backward operation finds its owner by the number of the node that
runs it.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypedDict, Unpack

import torch
from torch.autograd.graph import Node as AutogradNode

from pytest_flops.common import nest
from pytest_flops.engines.torch import compat
from pytest_flops.model.operation import Phase
from pytest_flops.model.tree import Node


@dataclass(slots=True, eq=False)
class Frame:
    """A frame says who owns the running operations, and which of their costs count."""

    node: Node
    phase: Phase
    gradient_phase: Phase  # A backward pass that starts in this frame is charged to this phase.
    task: int  # This is the id of the backward pass that the frame is in, or -1.
    muted: bool = False  # The frame's work and traffic are not counted.
    hidden: bool = False  # The memory that the frame allocates is not counted either.
    aside: bool = False  # The frame belongs to `setup` or `loss`, and not to the model.
    region: Region | None = None
    module: object = None


class _Changes(TypedDict, total=False):
    """These are the fields of a Frame that `Ownership.changed` accepts."""

    node: Node
    phase: Phase
    gradient_phase: Phase
    muted: bool
    hidden: bool
    aside: bool
    region: Region | None


@dataclass(eq=False)
class Region:
    """A region is a call that is charged as a whole, once now and once in each backward pass."""

    op: str
    outside: Frame
    is_declared: bool
    on_backward: Callable[[Phase], None] = lambda phase: None
    charged_in: int = -1
    # A selective checkpoint may hand out a saved result in place of running the call. Under one,
    # this says whether a product has really run. Elsewhere it is None.
    has_run: bool | None = None


class Ownership:
    """Keeps the stack of running modules, and the owner of every autograd node."""

    def __init__(
        self, root: Node, gradient_phase: Phase, on_gradient: Callable[[torch.Tensor], None]
    ) -> None:
        """`on_gradient` is called with each leaf tensor before its `.grad` changes."""
        self._on_gradient = on_gradient
        self._stack = [Frame(root, Phase.FORWARD, gradient_phase, compat.graph_task())]
        self._marked = self._stack[0]
        self._starts = [0]
        self._owners = [self._marked]
        # A backward pass runs many operators in a row for the same node, so the last answer is
        # kept.
        self._last, self._last_number = self._marked, -1
        self._last_origin: Frame | None = None
        self._nodes_seen = 0
        self._held_graph: list[AutogradNode] = []
        self._failure = 0, self._marked
        self.saw_backward = False

    @property
    def running_module(self) -> object:
        return self._stack[-1].module

    def here(self) -> Frame:
        top = self._stack[-1]
        task = compat.graph_task()
        return top if task == top.task else self._in_backward(top, task)

    def of_operator(self, args: object) -> Frame:
        """Return the frame of an operator, and mark the autograd node that it has just made."""
        top = self._stack[-1]
        task = compat.graph_task()
        frame = top if task == top.task else self._in_backward(top, task)
        if frame is not self._marked and torch.is_grad_enabled() and makes_node(args):
            # A node that is made during a backward pass belongs to that pass's current owner.
            owner = frame.region.outside if frame.region and frame is not top else frame
            self.mark(owner, compat.next_sequence_number() - 1)
        return frame

    def _in_backward(self, top: Frame, task: int) -> Frame:
        node, phase = compat.running_node(), top.gradient_phase
        if phase is Phase.BACKWARD:
            self.saw_backward = True
        if node is None:
            return Frame(top.node, phase, phase, task, top.muted, top.hidden, top.aside)
        if type(node) is compat.ACCUMULATE_GRAD:
            self._on_gradient(compat.accumulated_leaf(node))
            # Accumulating is muted, since its work depends on whether `.grad` was set before the
            # count.
            return Frame(top.node, phase, phase, task, True, top.hidden, top.aside)
        if isinstance(node, compat.PYTHON_NODE) and torch.is_grad_enabled():
            phase = _redone(phase)  # A reentrant checkpoint is redoing its forward pass.
        number, last = compat.sequence_number(node), self._last
        is_same_pass = last.task == task and last.phase is phase
        if number == self._last_number and is_same_pass:
            return last
        self._last_number = number
        self._nodes_seen += 1
        if self._nodes_seen > compat.SHALLOW_GRAPH and not self._held_graph:
            compat.free_without_recursion(node)
        origin = self._owners[bisect.bisect_right(self._starts, number) - 1]
        if origin is self._last_origin and is_same_pass:
            return last
        region = origin.region
        if region is not None and not top.muted and region.charged_in != task:
            region.charged_in = task
            region.on_backward(top.gradient_phase)
        muted, hidden = origin.muted or top.muted, origin.hidden or top.hidden
        self._last_origin = origin
        self._last = Frame(
            origin.node, phase, phase, task, muted, hidden, origin.aside or top.aside, region
        )
        return self._last

    def hold_graph(self, nodes: list[AutogradNode]) -> None:
        """Keep a deep graph alive until `release_graph`, which frees it without recursion.

        That takes much less memory than calling `free_without_recursion` for each of its nodes.
        """
        if len(nodes) > compat.SHALLOW_GRAPH:
            self._held_graph = nodes

    def release_graph(self, is_referenced: bool) -> None:
        """Free the nodes, the newest first. A graph that is still referenced is freed later."""
        while self._held_graph:
            node = self._held_graph.pop()
            if is_referenced:
                compat.free_without_recursion(node)

    def mark(self, owner: Frame, start: int) -> None:
        """Give `owner` the autograd nodes from number `start` on."""
        self._starts.append(max(start, self._starts[-1]))
        self._owners.append(owner)
        self._marked = owner

    def push(self, frame: Frame) -> None:
        self._stack.append(frame)
        self.mark(frame, compat.next_sequence_number())

    def pop(self) -> None:
        frame, error = self._stack.pop(), sys.exception()
        if error is not None and self._failure[0] != id(error):
            self._failure = id(error), frame
        self.mark(self._stack[-1], compat.next_sequence_number())

    def origin_of(self, error: BaseException) -> Frame:
        """Return the innermost frame that this error has ended."""
        return self._failure[1] if self._failure[0] == id(error) else self._stack[0]

    def enter_module(self, outer: Frame, module: object, node: Node | None) -> None:
        """Push a module's frame. A module without a node of its own is charged to its caller."""
        phase = _redone(outer.phase)
        flags = outer.muted, outer.hidden, outer.aside
        self.push(Frame(node or outer.node, phase, phase, outer.task, *flags, outer.region, module))

    @contextlib.contextmanager
    def changed(self, **changes: Unpack[_Changes]) -> Iterator[None]:
        self.push(dataclasses.replace(self.here(), **changes))
        try:
            yield
        finally:
            self.pop()

    def as_recomputation(self, function: Callable[..., object]) -> Callable[..., object]:
        """Wrap a checkpoint's function, so that its present owner gets the work that it redoes."""
        owner = self.here()

        def recompute(*args: object, **kwargs: object) -> object:
            phase = _redone(self._stack[-1].gradient_phase)
            with self.changed(
                node=owner.node,
                phase=phase,
                gradient_phase=phase,
                muted=owner.muted,
                hidden=owner.hidden,
                region=None,
            ):
                return function(*args, **kwargs)

        return recompute


def makes_node(operands: object) -> bool:
    return torch.is_grad_enabled() and any(
        tensor.requires_grad for tensor in nest.leaves(operands, torch.Tensor)
    )


def _redone(phase: Phase) -> Phase:
    return Phase.RECOMPUTE if phase is Phase.BACKWARD else phase

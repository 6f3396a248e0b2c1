"""The stream that an engine writes operations to, and that the meters read."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

from pytest_flops.meters.memory import Block, LiveMemory
from pytest_flops.meters.sums import readings
from pytest_flops.meters.weights import add_weights
from pytest_flops.model.operation import Operation, Phase, Work
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.tree import Node, Tree


class Stream:
    """Everything that one count sees happen. `close` turns it into the figures of the tree."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.memory = LiveMemory(tree.root)

    def emit(self, operation: Operation, owner: Node, phase: Phase, repeats: int = 1) -> None:
        key, records = (operation, phase), owner.records
        records[key] = records.get(key, 0) + repeats

    def emit_shared(
        self, operation: Operation, owners: Sequence[Node], phase: Phase, repeats: int = 1
    ) -> None:
        """For modules that were stacked into one call, and share its work evenly."""
        if repeats % len(owners) == 0:
            for owner in owners:
                self.emit(operation, owner, phase, repeats // len(owners))
            return
        # What cannot be divided, such as a collective, goes to the first of them.
        rest = dataclasses.replace(operation, work=Work(), device_work=None, moved_bytes=0)
        self.emit(rest, owners[0], phase, repeats)
        for index, owner in enumerate(owners):
            self.emit(_share(operation, repeats, index, len(owners)), owner, phase)

    def keep_for_backward(self, owner: Node, nbytes: int, block: Block | None = None) -> None:
        """`owner` is the first module that saved this storage for the backward pass."""
        owner.own["activation_bytes"] = owner.own.get("activation_bytes", 0) + nbytes
        if block is not None and block.kind is MemoryKind.TEMPORARIES:
            block.kind = MemoryKind.ACTIVATIONS

    def close(self) -> Tree:
        tree = self.tree
        tree.record_version(tree.framework)
        nodes = list(tree.root.walk())
        tree.nodes = {node.path: node for node in nodes}
        # Equal layers have equal records, which are then read once.
        read = functools.cache(
            functools.partial(
                _figures_of, functools.cache(functools.partial(readings, has_device=False))
            )
        )
        for node in reversed(nodes):
            node.own = read(*node.records.items()) | node.own
            node.whole = dict(node.own)
            for child in node.children:
                _add(node.whole, child.whole.items())
        add_weights(nodes)
        tree.peak = self.memory.peak()
        tree.root.whole["peak_bytes"] = tree.peak.bytes
        return tree


def _figures_of(
    read: Callable[[Operation, Phase], Iterable[tuple[str, int]]],
    *records: tuple[tuple[Operation, Phase], int],
) -> dict[str, int]:
    figures: dict[str, int] = {}
    for (operation, phase), repeats in records:
        _add(figures, read(operation, phase), repeats)
    return figures


def _add(figures: dict[str, int], amounts: Iterable[tuple[str, int]], repeats: int = 1) -> None:
    for name, amount in amounts:
        figures[name] = figures.get(name, 0) + amount * repeats


def _share(operation: Operation, repeats: int, index: int, owners: int) -> Operation:
    def part(amount: int) -> int:
        each, left = divmod(amount * repeats, owners)
        return each + (index < left)

    return dataclasses.replace(
        operation,
        work=Work(*map(part, operation.work)),
        device_work=operation.device_work and Work(*map(part, operation.device_work)),
        moved_bytes=part(operation.moved_bytes),
        is_host_sync=False,
        collective=None,
    )

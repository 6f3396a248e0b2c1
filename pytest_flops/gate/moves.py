"""Telling matrix products that only moved to another module from products that are new.

A refactor can move a layer into another module, or change its class. One place then gains exactly
the FLOPs that another loses. A layer that got wider while another got narrower is no such move.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from pytest_flops.baseline.entry import Entry
from pytest_flops.gate.difference import Difference
from pytest_flops.model.operation import Phase
from pytest_flops.model.tree import Tree, unnumbered

Group = tuple[str, str]  # A group is known by its path without the numbers, and by its class.


class _Change(NamedTuple):
    """The FLOPs that one module gained or lost in its own work."""

    path: str
    flops: int
    is_whole: bool  # A whole layer or product came or went, and none merely changed its size.


def group_of(entry: Entry, path: str) -> Group:
    line = entry.modules.get(path)
    return unnumbered(path), line.kind if path and line else ""


def new_work(difference: Difference, tree: Tree, name: str) -> Counter[str]:
    """Return the FLOPs that each module gained, unless they have moved there from elsewhere."""
    gains, losses = _changes(difference, tree, name)
    left = Counter((loss.flops, loss.is_whole) for loss in losses)
    new: Counter[str] = Counter()
    # A gain that is no whole product can only be matched with a whole layer, so it chooses first.
    for gain in sorted(gains, key=lambda gain: gain.is_whole):
        choices = [(gain.flops, True), (gain.flops, not gain.is_whole)]
        if match := next((choice for choice in choices if left[choice]), None):
            left[match] -= 1
        else:
            new[gain.path] += gain.flops
    return new


def _changes(difference: Difference, tree: Tree, name: str) -> tuple[list[_Change], list[_Change]]:
    groups: dict[Group, tuple[dict[str, int], dict[str, int]]] = defaultdict(lambda: ({}, {}))
    for side, entry in enumerate((difference.before, difference.after)):
        for path, flops in entry.own(name).items():
            groups[group_of(entry, path)][side][path] = flops
    forward = difference.after.own("matmul_forward"), difference.before.own("matmul_forward")
    gains, losses = [], []
    for old, new in groups.values():
        if old.keys() != new.keys():  # The layers may be renumbered, so they are told by size.
            gains += [_Change(*item, len(new) > len(old)) for item in _without(new, old)]
            losses += [_Change(*item, len(new) < len(old)) for item in _without(old, new)]
            continue
        for path, flops in new.items():
            if flops > old[path]:
                gained = forward[0].get(path, 0) - forward[1].get(path, 0)
                gains.append(_Change(path, flops - old[path], _is_product(tree, path, gained)))
            elif flops < old[path]:
                losses.append(_Change(path, old[path] - flops, False))
    return gains, losses


def _without(layers: dict[str, int], others: dict[str, int]) -> list[tuple[str, int]]:
    """Return the layers that have no counterpart of their size among the others."""
    left, found = Counter(others.values()), []
    for path, flops in layers.items():
        left[flops] -= 1
        if left[flops] < 0:
            found.append((path, flops))
    return found


def _is_product(tree: Tree, path: str, flops: int) -> bool:
    """Tell whether these FLOPs are those of some whole calls of one of a module's products."""
    node = tree.nodes.get(path)
    return node is not None and any(
        flops % operation.work.matmul == 0 and 0 < flops <= operation.work.matmul * repeats
        for (operation, phase), repeats in node.records.items()
        if phase is Phase.FORWARD and operation.work.matmul
    )

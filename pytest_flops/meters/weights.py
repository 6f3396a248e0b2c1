"""The pass that adds up weights. A weight counts once, however many modules hold it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

from pytest_flops.model.tree import Node

_Weights = dict[Hashable, Mapping[str, int]]


def add_weights(nodes: Sequence[Node]) -> None:
    """Give each node the figures of its weights. `nodes` has parents before their children."""
    below: dict[Node, tuple[_Weights, frozenset[Node]]] = {}
    # Many layers may share the same large module, whose weights are then gathered once.
    gathered: dict[frozenset[Node], tuple[_Weights, dict[str, int]]] = {}
    for node in reversed(nodes):
        if not (node.children or node.shared):
            below[node] = node.weights, frozenset()
            node.own.update(own := _total(node.weights.values()))
            node.whole.update(own)
            continue
        weights, shared = dict(node.weights), set(node.shared)
        for child_weights, child_shared in map(below.pop, node.children):
            weights.update(child_weights)
            shared.update(child_shared)
        below[node] = weights, (key := frozenset(shared))
        if key not in gathered:
            reached = _reachable_weights(key)
            gathered[key] = reached, _total(reached.values())
        elsewhere, figures = gathered[key]
        others = (weight for identity, weight in weights.items() if identity not in elsewhere)
        node.own.update(_total(node.weights.values()))
        node.whole.update(_total([figures, *others]))


def _reachable_weights(roots: Iterable[Node]) -> _Weights:
    weights: _Weights = {}
    pending, seen = list(roots), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            weights.update(node.weights)
            pending += node.children + node.shared
    return weights


def _total(weights: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: dict[str, int] = {}
    for weight in weights:
        for name, figure in weight.items():
            total[name] = total.get(name, 0) + figure
    return total

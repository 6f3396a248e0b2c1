"""Counting how often each module is called, and recording the arrays that it is called with.

Both are read off the jaxpr, since Python sees a scan's body only once or twice, and does not see
the body of a cached `jit` at all.
"""

from __future__ import annotations

import operator
from collections import Counter

from jax.extend.core import Jaxpr

from pytest_flops.engines.jax.analysis.nesting import Nesting
from pytest_flops.engines.jax.analysis.scopes import Opening, Position, Purpose, Scopes
from pytest_flops.model.tree import Tree, parent_path


def record(tree: Tree, jaxpr: Jaxpr, scopes: Scopes, nesting: Nesting) -> None:
    described = set()
    first_use: dict[str, int] = {}
    for (_, paths, call), times in _openings(jaxpr, nesting.start, scopes, nesting).items():
        for path in paths:
            node = tree.node(path, call.kind if call else "")
            above = path
            while above and above not in first_use:
                first_use[above], above = len(first_use), parent_path(above)
            if call is None or call.is_counted:
                node.calls += max(times // len(paths), min(times, 1))
            if call is not None and path not in described and (call.is_counted or call.outputs):
                described.add(path)
                node.inputs, node.outputs = call.inputs, call.outputs
    # NNX keeps attributes in the order of their names, so the children are sorted by first use.
    for node in tree.nodes.values():
        node.children.sort(key=lambda child: first_use.get(child.path, len(first_use)))


def _openings(jaxpr: Jaxpr, outer: Position, scopes: Scopes, nesting: Nesting) -> Counter[Opening]:
    """Count the module calls and named scopes of a jaxpr, in the order of their first
    appearance.
    """
    counts: Counter[Opening] = Counter()
    direct: set[Opening] = set()
    for eqn in jaxpr.eqns:
        here, openings = scopes.follow(outer, eqn)
        if here.purpose in (Purpose.SETUP, Purpose.LOSS) or here.is_transposed:
            continue
        for opening in openings:
            counts[opening] += 0
            direct.add(opening)
        bodies, inside = nesting.bodies_of(eqn, here)
        if bodies and not bodies.is_kernel:
            found = [_openings(body, inside, scopes, nesting) for body, _ in bodies.runs]
            if bodies.are_alternatives:
                _keep_busiest(found)
            for openings_of_body, (_, times) in zip(found, bodies.runs, strict=True):
                for opening, inner in openings_of_body.items():
                    counts[opening] += inner * (1 if bodies.is_parallel else times)
    # A gradient may have moved a part of a scanned call out of its scan, which is no further call.
    for opening in direct:
        counts[opening] = counts[opening] or 1
    return counts


def _keep_busiest(branches: list[Counter[Opening]]) -> None:
    """Only one branch runs, so a module keeps the calls of the branch that calls it most."""
    totals: list[Counter[tuple[str, ...]]] = [Counter() for _ in branches]
    for total, branch in zip(totals, branches, strict=True):
        for opening, times in branch.items():
            total[opening.paths] += times * (opening.call is None or opening.call.is_counted)
    for total, branch in zip(totals, branches, strict=True):
        for opening in branch:
            if max(totals, key=operator.itemgetter(opening.paths)) is not total:
                branch[opening] = 0

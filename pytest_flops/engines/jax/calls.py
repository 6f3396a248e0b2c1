"""How often each module is called, and with what.

Read off the jaxpr, since Python sees a scan's body once or twice and a cached jit's not at all.
"""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.marks import Context, Marks, Opening
from pytest_flops.engines.jax.rules import bodies_of
from pytest_flops.engines.jax.walk import Trips, trips_at
from pytest_flops.model.tree import Tree, parent_path


def record(tree: Tree, jaxpr: Any, marks: Marks, trips: Trips) -> None:
    described = set()
    first_use: dict[str, int] = {}
    for (_, paths, site), times in _openings(jaxpr, Context(), marks, trips).items():
        for path in paths:
            node = tree.node(path, site.kind if site else "")
            above = path
            while above and above not in first_use:
                first_use[above], above = len(first_use), parent_path(above)
            if site is None or site.is_call:
                node.calls += max(times // len(paths), min(times, 1))
            if site is not None and path not in described and (site.is_call or site.outputs):
                described.add(path)
                node.inputs, node.outputs = site.inputs, site.outputs
    for node in tree.nodes.values():  # NNX keeps attributes in the order of their names
        node.children.sort(key=lambda child: first_use.get(child.path, len(first_use)))


def _openings(jaxpr: Any, outer: Context, marks: Marks, trips: Trips) -> Counter[Opening]:
    """In the order of their first appearance."""
    counts: Counter[Opening] = Counter()
    direct: set[Opening] = set()
    for eqn in compat.opened(jaxpr).eqns:
        here, openings = marks.follow(outer, eqn)
        if here.is_muted or here.is_transposed:
            continue
        for opening in openings:
            counts[opening] += 0
            direct.add(opening)
        if bodies := bodies_of(eqn, trips_at(here.paths[0], trips)):
            found = [_openings(body, here, marks, trips) for body, _ in bodies.runs]
            if bodies.are_alternatives:
                _keep_busiest(found)
            for openings_of_body, (_, times) in zip(found, bodies.runs, strict=True):
                for opening, inner in openings_of_body.items():
                    counts[opening] += inner * (1 if bodies.is_parallel else times)
    for opening in direct:  # a gradient may have hoisted part of a scanned call out of its scan
        counts[opening] = counts[opening] or 1
    return counts


def _keep_busiest(branches: list[Counter[Opening]]) -> None:
    """Only one branch runs, so a module keeps the calls of the branch that calls it most."""
    totals: list[Counter[tuple[str, ...]]] = [Counter() for _ in branches]
    for total, branch in zip(totals, branches, strict=True):
        for opening, times in branch.items():
            total[opening.paths] += times * (opening.site is None or opening.site.is_call)
    for total, branch in zip(totals, branches, strict=True):
        for opening in branch:
            if max(totals, key=operator.itemgetter(opening.paths)) is not total:
                branch[opening] = 0

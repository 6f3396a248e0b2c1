"""What the operations of a count show about a figure that grew.

A baseline does not list operations, so an operation is blamed only if its size matches the growth.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from pytest_flops.baseline.entry import Entry
from pytest_flops.common.text import first_few, plural
from pytest_flops.gate.attribution import MOST_NAMED, ModuleChange, ancestors
from pytest_flops.gate.difference import Difference
from pytest_flops.model.operation import Operation, Phase
from pytest_flops.model.spec import value_bits
from pytest_flops.model.tree import Node, Tree, unnumbered

_Record = tuple[Operation, Phase, int]
_MOST_SOURCES = 6


def records(tree: Tree, entry: Entry, paths: Collection[str]) -> Iterator[_Record]:
    """Yield these modules' own operations, with those of children that the entry does not list."""
    wanted = set(paths)
    for path, node in tree.nodes.items():
        if node.records and _listed_as(path, entry) in wanted:
            yield from _own_records(node)


def all_records(tree: Tree) -> Iterator[_Record]:
    return (record for node in tree.nodes.values() for record in _own_records(node))


def _own_records(node: Node) -> Iterator[_Record]:
    return ((operation, phase, repeats) for (operation, phase), repeats in node.records.items())


def _listed_as(path: str, entry: Entry) -> str:
    """Return the path of the line that holds a module's own figures."""
    spellings = (one for above in (path, *ancestors(path)) for one in (above, unnumbered(above)))
    return next(filter(entry.modules.__contains__, spellings))


class UnfusedAttention(NamedTuple):
    """Modules that compute attention's scores as an array, and grew by about their size."""

    paths: list[str]
    is_new: bool  # The baseline's figures are too small to have included the scores.


def unfused_attention(difference: Difference, tree: Tree, name: str) -> UnfusedAttention | None:
    """Look for the attention behind growth in `activation_bytes` or `moved_bytes`."""
    before, after = difference.before, difference.after
    shift = difference.shift("matmul_by_dtype", to_worse=True)
    was_narrower = Fraction(value_bits(shift.source), value_bits(shift.target)) if shift else 1
    scores: Counter[str] = Counter()
    least: Counter[str] = Counter()  # No unfused attention of these sizes can have cost less.
    holders: dict[str, set[str]] = defaultdict(set)
    for path, node in tree.nodes.items():
        found = list(_score_products(node))
        # Older counting rules took PyTorch's fallback for fused attention, so it is not new.
        if not found and tree.framework == "torch" and before.rules == after.rules:
            found = [
                (call, n, node)
                for call, phase, n in _own_records(node)
                if phase is Phase.FORWARD and math_scores(call)
            ]
        for product, repeats, softmax in found:
            place = _listed_as(_listed_as(path, after), before)
            holders[place] |= {place, _listed_as(softmax.path, after)}
            share = Fraction(sum(product.device_work or product.work), max(sum(product.work), 1))
            sizes = math_scores(product) or product.results[0].nbytes, product.operands[1].nbytes
            size, factor = (int(one * repeats * share * was_narrower) for one in sizes)
            scores[place] += size
            # Fused or not, attention keeps its three inputs. Unfused, it also keeps the scores,
            # and writes and reads them both before and after the softmax, in each pass.
            traffic = 4 * (size + factor) * len(after.passes)
            least[place] += size + 3 * factor if name == "activation_bytes" else traffic
    was, now = (
        {place: sum(own.get(path, 0) for path in holders[place]) for place in scores}
        for own in (before.own(name), after.own(name))
    )
    paths = [path for path in scores if 2 * (now[path] - was[path]) >= scores[path] > 0]
    if 3 * sum(now[path] - was[path] for path in paths) < max(difference.growth(name), 1):
        return None
    return UnfusedAttention(paths, any(was[path] < least[path] for path in paths))


def written_out_attention(difference: Difference, tree: Tree) -> list[str]:
    """Return the modules that have lost their attention kernel, and compute the scores instead."""
    rows = (
        difference.modules_behind("attention_kernels")
        if difference.fell("attention_kernels")
        else []
    )
    lost = {path for row in rows for path in row.paths}
    unfused = (path for path, node in tree.nodes.items() if lost and any(_score_products(node)))
    return sorted(lost.intersection(_listed_as(path, difference.before) for path in unfused))


def math_scores(call: Operation) -> int:
    """Return the bytes of the float32 scores, if this is a call of PyTorch's math attention."""
    if call.attention is None or call.attention.name != "math" or len(call.operands) < 3:
        return 0
    query, key = call.operands[:2]
    return int(4 * math.prod(query.shape[:-1]) * key.shape[-2])


def attention_flops(tree: Tree, dtype: str) -> int:
    """Return the FLOPs that attention, fused or not, does in this dtype."""
    return sum(
        operation.work.matmul * repeats
        for node in tree.nodes.values()
        for is_unfused in [any(_score_products(node))]
        for operation, _, repeats in _own_records(node)
        if operation.product_dtype == dtype
        and (operation.attention or (is_unfused and _is_batched(operation)))
    )


def _is_batched(product: Operation) -> bool:
    factors = product.operands[-2:]
    return len(factors) == 2 and len(product.results) == 1 and all(one.ndim > 2 for one in factors)


def _score_products(node: Node) -> Iterator[tuple[Operation, int, Node]]:
    """Yield each batched product whose result goes through a softmax and into another product.

    It comes with its repeats, and with the module that runs the softmax.
    """
    products = [
        (operation, repeats)
        for operation, phase, repeats in _own_records(node)
        if phase is Phase.FORWARD and operation.work.matmul and _is_batched(operation)
    ]
    softmaxes = {
        operation.results[0].size: holder
        for holder in ((node, *node.children) if products else ())
        for operation, _, _ in _own_records(holder)
        if operation.results and ("softmax" in operation.name or operation.name.endswith("exp"))
    }
    for product, repeats in products:
        size = product.results[0].size
        others = (spec for other, _ in products if other is not product for spec in other.operands)
        if size in softmaxes and any(spec.size == size for spec in others):
            yield product, repeats, softmaxes[size]


def copies(difference: Difference, tree: Tree, row: ModuleChange) -> list[str]:
    """Name the copies and upcasts in these modules that are about as large as their growth."""
    written: Counter[str] = Counter()
    for operation, repeats in _forward_traffic(difference, tree, row):
        # An upcast adds only half of its result. Anything larger was there before.
        size = min(operation.results[0].nbytes, operation.moved_bytes) * repeats
        if (kind := _kind_of_copy(operation)) and size <= 3 * row.growth:
            written[kind] += size
    # Each later operation, in both passes, moves the copy's bytes again.
    factor = 10 if row.name == "moved_bytes" else 2
    return [kind for kind, size in written.most_common() if size * factor >= row.growth]


def _kind_of_copy(operation: Operation) -> str | None:
    operands, result = operation.operands, operation.results[0]
    if any(operation.work) or not operands or operation.collective or operation.is_uncounted:
        return None
    if all(spec.dtype == result.dtype for spec in operands):
        return "a copy"
    is_cast = len(operands) == 1 and "float" in operands[0].dtype
    is_wider = is_cast and value_bits(result.dtype) > value_bits(operands[0].dtype)
    return f"an upcast to {result.dtype}" if is_wider else None


def heaviest_operations(difference: Difference, tree: Tree, row: ModuleChange) -> list[str]:
    moved: Counter[str] = Counter()
    for operation, repeats in _forward_traffic(difference, tree, row):
        result = max(operation.results, key=lambda spec: spec.nbytes)
        moved[f"{operation.name} to {result}"] += operation.moved_bytes * repeats
    return [text for text, _ in moved.most_common(3)]


def _forward_traffic(
    difference: Difference, tree: Tree, row: ModuleChange
) -> Iterator[tuple[Operation, int]]:
    for operation, phase, repeats in records(tree, difference.after, row.paths):
        if phase is Phase.FORWARD and operation.results and operation.moved_bytes:
            yield operation, repeats


def reasons(found: Iterator[_Record], is_wanted: Callable[[Operation], bool]) -> str:
    """Return the reasons that the engine gave for these operations, to follow a clause."""
    given = dict.fromkeys(op.reason for op, _, _ in found if op.reason and is_wanted(op))
    return f": {first_few(list(given), MOST_NAMED)}" if given else ""


def sources(found: Iterator[_Record], name: str) -> Counter[str]:
    """Count the calls that a figure is made of, by the user's line and the engine's reason."""
    family, _, kind = name.partition(".")
    calls: Counter[str] = Counter()
    for operation, phase, repeats in found:
        exchange = operation.collective
        is_exchange = exchange and exchange.group_size > 1 and kind in ("", exchange.kind)
        is_part = {
            "host_syncs": operation.is_host_sync,
            "graph_breaks": operation.is_graph_break and phase is Phase.FORWARD,
            "collectives": is_exchange,
            "collective_bytes": is_exchange,
        }
        if is_part.get(family) and (text := " ".join(filter(None, _origin(operation)))):
            calls[text] += repeats
    return calls


def _origin(operation: Operation) -> Sequence[str]:
    """Say where a call was made. Only a graph break's name would add nothing to its reason."""
    what = operation.reason if operation.is_graph_break else operation.source and operation.name
    return operation.source and f"at {operation.source}", what and f"({what})"


def source_lines(calls: Counter[str]) -> list[str]:
    lines = [f"  {plural(number, 'call')} {text}" for text, number in calls.most_common()]
    more = [f"  and {len(lines) - _MOST_SOURCES} more places"] * (len(lines) > _MOST_SOURCES)
    return [*lines[:_MOST_SOURCES], *more]

"""Which of a module's operations may explain why it uses more memory.

A baseline does not list operations, so these are hints: nothing says that they are new.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from pytest_flops.gate.attribution import ModuleChange
from pytest_flops.model.operation import Operation, Phase
from pytest_flops.model.spec import value_bits
from pytest_flops.model.tree import Tree

_ATTENTION = "unfused attention"
USUAL_SUSPECTS = f"{_ATTENTION}, an upcast or a copy"
_LEAST_SHARE = 5  # operations explain growth only if they move at least a fifth as much


def suspects(tree: Tree, row: ModuleChange) -> str:
    """What to look for in these modules, the likeliest first."""
    moved: Counter[str] = Counter()
    for operation, size in _traffic(tree, row):
        if kind := _kind(operation):
            moved[kind] += size
    likely = [kind for kind, size in moved.most_common() if size * _LEAST_SHARE >= row.growth]
    if _ATTENTION in moved:  # its scores are copied and cast, which moves more than its products
        likely = list(dict.fromkeys([_ATTENTION, *likely]))
    return " or ".join(likely[:2]) or USUAL_SUSPECTS


def heaviest_operations(tree: Tree, row: ModuleChange) -> list[str]:
    moved: Counter[str] = Counter()
    for operation, size in _traffic(tree, row):
        result = max(operation.results, key=lambda spec: spec.nbytes)
        moved[f"{operation.name} to {result}"] += size
    return [text for text, _ in moved.most_common(3)]


def _traffic(tree: Tree, row: ModuleChange) -> Iterator[tuple[Operation, int]]:
    for node in filter(None, map(tree.nodes.get, row.paths)):
        for (operation, phase), repeats in node.records.items():
            if phase is Phase.FORWARD and operation.results and operation.moved_bytes:
                yield operation, operation.moved_bytes * repeats


def _kind(operation: Operation) -> str | None:
    operands, result = operation.operands, operation.results[0]
    if operation.work.matmul:
        # Queries and keys are two batches of one size, and their scores are larger.
        is_batched = len(operands) == 2 and all(len(spec.shape) > 2 for spec in operands)
        is_scores = is_batched and result.size > operands[0].size == operands[1].size
        return _ATTENTION if is_scores else None
    if any(operation.work) or not operands:
        return None
    if all(spec.dtype == result.dtype for spec in operands):
        return "a copy"
    is_cast = len(operands) == 1 and "float" in operands[0].dtype
    is_wider = is_cast and value_bits(result.dtype) > value_bits(operands[0].dtype)
    return f"an upcast to {result.dtype}" if is_wider else None

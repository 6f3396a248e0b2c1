"""Which of its arguments a Triton kernel writes, as far as its source shows."""

from __future__ import annotations

import ast
import functools
import textwrap
from collections.abc import Iterator

_READS = ("load", "load_tensor_descriptor", "gather")


@functools.lru_cache(maxsize=256)
def written_names(source: str) -> frozenset[str]:
    """The names from which the kernel computes an address that it stores to, or hands on."""
    nodes = list(ast.walk(ast.parse(textwrap.dedent(source))))
    origins: dict[str, set[str]] = {}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in _names(target):
                    origins.setdefault(name, set()).update(_names(node.value))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    pending = [name for call in calls for part in _destinations(call) for name in _names(part)]
    written: set[str] = set()
    while pending:
        if (name := pending.pop()) not in written:
            written.add(name)
            pending += origins.get(name, ())
    return frozenset(written)


def _destinations(call: ast.Call) -> list[ast.expr]:
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    if not isinstance(call.func, ast.Attribute):
        return arguments  # another kernel's function, which may store to any of them
    if call.func.attr.startswith(("store", "atomic_")):
        return [call.func.value, *arguments[:1]]  # a descriptor has these as methods
    return []


def _names(node: ast.AST) -> Iterator[str]:
    """A value that was loaded says nothing of the address that it came from."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _READS):
        for child in ast.iter_child_nodes(node):
            yield from _names(child)

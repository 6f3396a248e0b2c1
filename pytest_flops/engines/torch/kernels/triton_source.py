"""What the source of a Triton kernel shows: which arguments it writes, and what it calls."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping

from pytest_flops.engines.torch.kernels import compat

_READS = ("load", "load_tensor_descriptor", "gather")


@functools.lru_cache(maxsize=256)
def written_names(source: str) -> frozenset[str]:
    """Returns the names that go into an address which the kernel stores to or passes on."""
    nodes = list(ast.walk(ast.parse(source)))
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
        return arguments  # A function of the user's may store to any of its arguments.
    if call.func.attr.startswith(("store", "atomic_")):
        return [call.func.value, *arguments[:1]]  # A descriptor has `store` as a method.
    return []


def _names(node: ast.AST) -> Iterator[str]:
    """Yield the names in an expression, except those that say where a value is loaded from."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _READS):
        for child in ast.iter_child_nodes(node):
            yield from _names(child)


def reachable(
    functions: Iterable[object], is_followed: Callable[[object], bool]
) -> Iterator[tuple[str, object]]:
    """Yields what the functions' source mentions, and so on through those that `is_followed`."""
    pending, seen = list(functions), set()
    while pending:
        if id(function := pending.pop()) not in seen:
            seen.add(id(function))
            for name, found in _mentioned(compat.source_of(function), compat.scope_of(function)):
                yield name, found
                if is_followed(found):
                    pending.append(found)


def _mentioned(source: str, scope: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Yields each name and attribute in the source, with what it is in `scope` if anything."""

    def resolved(node: ast.AST) -> object:
        if isinstance(node, ast.Attribute):
            holder = resolved(node.value)
            return vars(holder).get(node.attr) if inspect.ismodule(holder) else None
        return scope.get(node.id) if isinstance(node, ast.Name) else None

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name | ast.Attribute):
            found = resolved(node)
            name = node.attr if isinstance(node, ast.Attribute) else getattr(found, "__name__", "")
            yield name, found

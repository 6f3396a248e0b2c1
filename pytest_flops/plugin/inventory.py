"""Listing all the tests of a file, where a collection gives the evidence for that."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pytest
from _pytest.doctest import DoctestModule

from pytest_flops.baseline import store
from pytest_flops.baseline.codec import UnreadableBaseline
from pytest_flops.baseline.paths import baseline_of, function_of
from pytest_flops.plugin import messages
from pytest_flops.plugin.naming import Node, imported_object, key_of, short_key_of

Children = Mapping[pytest.Collector, Sequence[Node]]


def collected_files(
    paths: Iterable[Path], children: Children, items: Iterable[pytest.Item], baselines: store.Cache
) -> Iterator[messages.CollectedFile]:
    """Yield those Python modules at `paths` whose every test is among `items`."""
    selected = set(items)
    collectors = _file_collectors(children)
    for path in paths:
        # A baseline also serves a module's doctests, and files that differ only in their suffix.
        kinds = collectors[path.parent, path.stem].values()
        done = [_fully_collected(nodes, children, selected) for nodes in kinds]
        found = [pair for pair in done if pair is not None]
        module = next((node for node, _ in found if _is_test_module(node, path)), None)
        baseline = baselines.get(baseline_of(path))
        if module is None or None in done or isinstance(baseline, UnreadableBaseline):
            continue
        keys = {key_of(item): short_key_of(item) for _, tests in found for item in tests}
        short_keys = {key: short for key, short in keys.items() if short}
        collected = set(map(function_of, [*keys, *short_keys.values()]))
        recorded = {key.test for key in baseline.keys()}  # noqa: SIM118
        missing = {test for test in recorded if function_of(test) not in collected}
        yield messages.CollectedFile(
            file=messages.source_file(path, module.config.rootpath),
            tests=sorted({*keys, *_still_defined(missing, module)}),
            short_keys=short_keys,
        )


def _file_collectors(
    children: Children,
) -> dict[tuple[Path, str], dict[tuple[Path, type], list[Node]]]:
    """Group collectors by folder and stem, then by kind. pytest makes a set for each argument."""
    found: dict[tuple[Path, str], dict[tuple[Path, type], list[Node]]] = defaultdict(dict)
    for collector, nodes in children.items():
        for node in nodes if isinstance(collector, pytest.Directory) else ():
            if not isinstance(node, pytest.Directory):
                kinds = found[node.path.parent, node.path.stem]
                kinds.setdefault((node.path, type(node)), []).append(node)
    return found


def _is_test_module(node: Node, path: Path) -> bool:
    is_module = isinstance(node, pytest.Module) and not isinstance(node, DoctestModule)
    return is_module and node.path == path


def _fully_collected(
    alike: list[Node], children: Children, selected: set[pytest.Item]
) -> tuple[Node, list[pytest.Item]] | None:
    for node in alike:
        items = _items_below(node, children)
        if items is not None and selected.issuperset(items):
            return node, items
    return None


def _items_below(top: Node, children: Children) -> list[pytest.Item] | None:
    """Return a collector's tests, or None if one below it failed, was skipped or never ran."""
    found, pending = [], [top]
    while pending:
        node = pending.pop()
        if isinstance(node, pytest.Item):
            found.append(node)
        # --lf makes up an empty result for a file that it passes over, and never imports that file.
        elif children.get(node) or (node in children and imported_object(node) is not None):
            pending.extend(children[node])
        else:
            return None
    return found


def _still_defined(tests: set[str], collector: Node) -> set[str]:
    """Return the tests that only this run lacks, through its settings, its plugins or an `if`."""
    if not tests:
        return tests
    module = imported_object(collector)
    try:
        written = set(_definitions(ast.parse(collector.path.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # The file has changed since it was imported.
        return tests
    package = getattr(module, "__name__", "").partition(".")[0]

    def is_defined(function: str) -> bool:
        is_doctest = function.partition(".")[0] == package and "." in function
        names = function.split("::")
        found = functools.reduce(lambda owner, name: getattr(owner, name, None), names, module)
        return function in written or is_doctest or callable(found)

    return {test for test in tests if is_defined(function_of(test))}


def _definitions(scope: ast.AST, prefix: str = "") -> Iterator[str]:
    """Yield the names of the functions in a module's text, as keys and as short keys."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.ClassDef):
            yield from _definitions(node, f"{prefix}{node.name}::")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + node.name
            for inner in _definitions(node):
                yield from (inner, f"{prefix}{node.name}::{inner}")
        elif not isinstance(node, ast.expr):
            yield from _definitions(node, prefix)

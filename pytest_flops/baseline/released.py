"""Entries of earlier releases, which spell some paths and list some inputs differently."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from pytest_flops.baseline.entry import Entry, Line
from pytest_flops.model.tree import Tree, join_path, parent_path, path_depth, unnumbered

# PyTorch's wrappers hold their module under these attributes, which only format 1 has in paths.
_WRAPPED = frozenset({"module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def in_current_terms(entry: Entry, tree: Tree) -> Entry:
    """Return the entry as it would be recorded today, as far as this count can tell."""
    with_state = tree.arguments_with_state
    if with_state is not None and Counter(entry.inputs) == Counter(one.shape for one in with_state):
        shapes = tuple(tuple(map(int, spec.shape)) for spec in tree.arguments)
        dtypes = entry.input_dtypes and tuple(spec.dtype for spec in tree.arguments)
        entry = replace(entry, inputs=shapes, input_dtypes=dtypes)
    if entry.is_from_format_1 and tree.aliases:
        return _respelled(entry, tree.aliases.get)
    return entry


def without_wrappers(entry: Entry, other: Entry) -> Entry:
    """Drop the segments of wrappers from an entry's paths, where no count gives their aliases."""
    if not entry.is_from_format_1:
        return entry
    suspects = [path for path in entry.modules if path.rpartition(".")[2] in _WRAPPED]
    if not suspects:
        return entry
    children = Counter(parent_path(path) for path in entry.modules if path)
    patterns = set(map(unnumbered, other.modules))
    spellings = {"": ""}
    for path in sorted(entry.modules.keys() - {""}, key=path_depth):
        parent, _, segment = path.rpartition(".")
        above = spellings.get(parent, parent)
        kept = join_path(above, segment)
        is_wrapped = segment in _WRAPPED and children[parent] == 1
        is_users = not patterns.isdisjoint([unnumbered(kept), unnumbered(path)])
        spellings[path] = above if is_wrapped and not is_users else kept
    return _respelled(entry, spellings.get)


def _respelled(entry: Entry, spelling: Callable[[str], str | None]) -> Entry:
    """Rename the paths. A wrapper and its module become one line, with the module's class."""
    modules: dict[str, Line] = {}
    lost_levels = 0
    for path in sorted(entry.modules, key=path_depth):
        line, new_path = entry.modules[path], spelling(path)
        new_path = path if new_path is None else new_path
        modules[new_path] = replace(modules.get(new_path, line), kind=line.kind)
        lost_levels = max(lost_levels, path_depth(path) - path_depth(new_path))
    if entry.depth is None or not lost_levels:
        return replace(entry, modules=modules)
    # Wrappers used up some of the recorded depth, and nothing is known of what lay below it.
    return replace(entry, modules=modules, depth=None).down_to(entry.depth - lost_levels)

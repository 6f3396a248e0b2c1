"""Names for tests that hold under any rootdir, working directory or xdist mode."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_flops.baseline.paths import function_of

MARKER = "flops_budget"
UPDATE_FLAG = "--flops-update-baseline"

Node = pytest.Item | pytest.Collector
_REPEAT = pytest.StashKey[str]()


def number_repeats(siblings: Sequence[Node]) -> None:
    """A collector may give two of its children one name. The second's key ends in `#2`."""
    if len({node.name for node in siblings}) == len(siblings):
        return
    seen: Counter[str] = Counter()
    for node in siblings:
        seen[node.name] += 1
        if seen[node.name] > 1:
            node.stash[_REPEAT] = f"#{seen[node.name]}"


def _within_file(item: pytest.Item) -> list[Node]:
    """Return the nodes from the outermost collector inside the test's file down to the test."""
    chain = [node for node in item.listchain() if isinstance(node, Node)]
    outer = [node for node in chain if isinstance(node, pytest.Directory | pytest.Session)]
    inner = chain[chain.index(outer[-1]) + 1 :]
    return inner[1:] if isinstance(inner[0], pytest.File) else inner


def key_of(item: pytest.Item) -> str:
    """Return the test's name in its baseline file."""
    return "::".join(node.name + node.stash.get(_REPEAT, "") for node in _within_file(item))


def short_key_of(item: pytest.Item) -> str | None:
    """Return another key that the test's entry may have until it is next recorded.

    Format 1 left out the collectors that are files within a file, such as pytest-describe's.
    """
    nodes = _within_file(item)
    nested = [index for index, node in enumerate(nodes) if isinstance(node, pytest.File)]
    if not nested:
        return None
    names = [node.name for node in nodes[nested[-1] + 1 :]]
    is_taken = hasattr(imported_object(nodes[0].parent), function_of(names[0]))
    return None if is_taken else "::".join(names)


def imported_object(collector: object) -> object:
    """Return a collector's module or class if pytest has imported it, without importing it."""
    return vars(collector).get("_obj")


def shown(path: Path, config: pytest.Config) -> str:
    """Spell a path as the user would type it in the folder where they started pytest."""
    try:
        return Path(os.path.relpath(path, config.invocation_params.dir)).as_posix()
    except ValueError:  # The path is on another Windows drive.
        return str(path)


def update_command(item: pytest.Item, whole_file: bool = False) -> str:
    file = shown(item.path, item.config)
    if file.startswith(("-", "@")):
        # pytest would take such a name for a flag, or for a file of arguments.
        file = f"./{file}"
    name = "::".join(node.name for node in _within_file(item))
    # What cannot be printed cannot be pasted, so such a test is selected with its siblings.
    choices = [file] if whole_file else [f"{file}::{name}", f"{file}::{function_of(name)}", file]
    targets = [_quoted(text) for text in choices if text.isprintable()]
    return " ".join(["pytest", UPDATE_FLAG, *targets[:1]])


def _quoted(text: str) -> str:
    """Quote text always, unlike `shlex.quote`, so that the command works in any shell."""
    if os.name == "nt":
        return '"' + text.replace('"', '\\"') + '"'
    return "'" + text.replace("'", "'\"'\"'") + "'"

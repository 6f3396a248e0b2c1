"""Names for tests that hold under any rootdir, working directory or xdist mode."""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from pytest_flops.baseline.paths import function_of

UPDATE_FLAG = "--flops-update-baseline"


def key_of(item: pytest.Item) -> str:
    """The test's name within its file."""
    names = []
    for node in reversed(item.listchain()):
        if isinstance(node, pytest.File | pytest.Directory | pytest.Session):
            break
        names.append(node.name)
    return "::".join(reversed(names))


def shown(path: Path, config: pytest.Config) -> str:
    """As the user would type it, where they started pytest."""
    try:
        return Path(os.path.relpath(path, config.invocation_params.dir)).as_posix()
    except ValueError:  # on another drive
        return str(path)


def update_command(path: Path, key: str | None, config: pytest.Config) -> str:
    file = shown(path, config)
    if file.startswith(("-", "@")):  # pytest would take it for a flag or a file of arguments
        file = f"./{file}"
    # What cannot be printed cannot be pasted, so such a test is selected with its siblings.
    choices = [f"{file}::{key}", f"{file}::{function_of(key)}", file] if key else [file]
    target = next((text for text in choices if text.isprintable()), None)
    return f"pytest {UPDATE_FLAG}" + ("" if target is None else f" {_quoted(target)}")


def _quoted(text: str) -> str:
    if os.name == "nt":
        return '"' + text.replace('"', '\\"') + '"'
    return "'" + text.replace("'", "'\"'\"'") + "'"

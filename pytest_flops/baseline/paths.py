"""Which baseline file belongs to which test file, and which entry to which test function."""

from __future__ import annotations

from pathlib import Path, PurePath
from typing import TypeVar

FOLDER = "__flops__"

_Path = TypeVar("_Path", bound=PurePath)


def baseline_of(test_file: _Path) -> _Path:
    return test_file.parent / FOLDER / f"{test_file.stem}.json"


def source_of(baseline: _Path) -> _Path:
    return baseline.parent.parent / f"{baseline.stem}.py"


def function_of(test: str) -> str:
    """Return a test's name without its parameter id."""
    return test.partition("[")[0]


def orphans(folder: Path) -> list[Path]:
    """Return a folder's baselines that have no test file of any type."""
    try:
        baselines = [path for path in (folder / FOLDER).iterdir() if path.suffix == ".json"]
        stems = {path.stem for path in folder.iterdir() if not path.is_dir()}
    except OSError:
        return []
    # Stems are compared exactly, so `exists` is asked too, for file systems that ignore case.
    return sorted(p for p in baselines if p.stem not in stems and not source_of(p).exists())

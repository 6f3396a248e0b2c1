"""Which test files reach one baseline file through symbolic links."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from pytest_flops.baseline.paths import FOLDER, source_of

_NEVER_SEARCHED = ("__pycache__", "node_modules")


class Links:
    """The folders of a project that have baselines. They are searched for only on first use."""

    def __init__(self, rootdir: Path) -> None:
        rootdir = rootdir.resolve()
        above = (folder for folder in (rootdir, *rootdir.parents) if (folder / ".git").exists())
        self._project = next(above, rootdir)

    def may_serve_another_file(self, baseline: Path, is_orphan: bool) -> bool:
        """Tell whether this baseline's entries may belong to a test file other than its own."""
        real = Path(os.path.realpath(baseline))
        folder = baseline.parent.parent.resolve()
        is_linked = real != folder / FOLDER / baseline.name
        if is_orphan and is_linked and not real.is_relative_to(self._project):
            return True  # Other projects may link to this file too.
        own = os.path.realpath(source_of(baseline))
        others = [
            path for path in self._paths.get(real, ()) if path != folder / FOLDER / baseline.name
        ]
        return any(_has_test_file(path, besides=own) for path in others)

    @functools.cached_property
    def _paths(self) -> dict[Path, list[Path]]:
        """This maps each baseline file to the paths that lead to it."""
        found: dict[Path, list[Path]] = {}
        for folder, subfolders, files in os.walk(self._project):
            if FOLDER in subfolders:
                for path in Path(folder, FOLDER).glob("*.json"):
                    found.setdefault(Path(os.path.realpath(path)), []).append(path)
            is_environment = "pyvenv.cfg" in files or "conda-meta" in subfolders
            subfolders[:] = [
                name
                for name in subfolders
                if not (is_environment or name.startswith(".") or name in _NEVER_SEARCHED)
            ]
        return found


def _has_test_file(baseline: Path, besides: str) -> bool:
    """Look for any file with the baseline's stem, since tests can be in files of any type."""
    folder = baseline.parent.parent
    return any(
        path.stem == baseline.stem and os.path.realpath(path) != besides and not path.is_dir()
        for path in folder.iterdir()
    )

"""A git repository's baselines at a commit, beside those on disk."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pytest_flops.baseline import codec, git
from pytest_flops.baseline.codec import Baseline, UnreadableBaseline
from pytest_flops.baseline.entry import Entries
from pytest_flops.baseline.paths import FOLDER, source_of
from pytest_flops.common.errors import FlopsError


class Versions(NamedTuple):
    """The entries of one test file, then and now."""

    test_file: PurePosixPath
    before: Entries
    after: Entries


class History(NamedTuple):
    """Every baseline that can be compared, and the reason for each place that cannot."""

    files: list[Versions]
    left_out: dict[str, str]


def since(ref: str, folder: Path) -> History:
    """Read the baselines of the repository that holds `folder`, and those of its submodules."""
    root = git.top_folder(folder)
    old, new = git.Files(root, git.commit_of(ref, root)), git.Files(root)
    unreadable = old.unreadable_submodules | new.unreadable_submodules
    left_out = {
        path: "this submodule has changed, and one of its two commits is not here. Fetch both."
        for path in unreadable
        if old.submodules.get(path) != new.submodules.get(path)
    }
    before, after = _baselines(old, left_out), _baselines(new, left_out)
    skipped = tuple(f"{path}/" for path in {*unreadable, *left_out})
    files, reader = [], _Reader()
    for path in sorted(before.keys() | after.keys()):
        if f"{path}/".startswith(skipped):
            continue
        was, now = (
            reader.read(old, before.get(path), f"{path} at {ref}"),
            reader.read(new, after.get(path), path),
        )
        # A conflict that was committed must not stand in the way of the change that repairs it.
        if now.needs_repair:
            raise FlopsError(f"{path} {now.problem}. Run pytest --flops-update-baseline.")
        files.append(Versions(source_of(PurePosixPath(path)), was.entries, now.entries))
    return History(files, left_out)


def _baselines(files: git.Files, left_out: dict[str, str]) -> dict[str, str]:
    """Map the path under which a test file finds its baseline to the place where it really is."""
    names: dict[str, list[str]] = defaultdict(list)
    for path in _candidates(files, left_out):
        real = files.resolve(path)
        if real is not None and real in files:
            names[real].append(path)
        elif real != path:
            left_out[path] = "this link leads to nothing that git tracks in this repository."
    found = {}
    for real, paths in names.items():
        # A folder of baselines that is shared through links shows each file under several paths, so
        # the path that has a test file is preferred.
        used = [path for path in paths if str(source_of(PurePosixPath(path))) in files]
        found[min(used or paths)] = real
    return found


def _candidates(files: git.Files, left_out: dict[str, str]) -> list[str]:
    paths = []
    present = [path for path in files if FOLDER in path and path in files]
    for path in [*present, *files.submodules]:
        folder, name = posixpath.split(path)
        if posixpath.basename(folder) == FOLDER and name.endswith(".json"):
            paths.append(path)
        elif name == FOLDER:  # The folder of baselines is itself a link or a submodule.
            paths += _behind_link(files, path, left_out)
    return paths


def _behind_link(files: git.Files, link: str, left_out: dict[str, str]) -> list[str]:
    real = files.resolve(link)
    if real is None:
        left_out[link] = "this link leads out of the repository, so git has no history of it."
    inside = (posixpath.split(path) for path in files if path.endswith(".json"))
    return [f"{link}/{name}" for folder, name in inside if (folder or ".") == real]


class _Reader:
    """Decodes all the files of a comparison, which share one limit on their unfolded size."""

    def __init__(self) -> None:
        self._decoded: dict[bytes, Baseline] = {}  # Most files are the same at both commits.
        self._taken = 0

    def read(self, files: git.Files, path: str | None, label: str) -> Baseline:
        if path is None:
            return Baseline()
        try:
            if (content := files.read(path)) not in self._decoded:
                self._decoded[content] = codec.decode(content, self._taken)
                self._taken += self._decoded[content].size
        except (UnreadableBaseline, OSError) as error:
            raise FlopsError(f"{label} cannot be read: {error}") from None
        return self._decoded[content]

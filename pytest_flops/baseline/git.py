"""The files of a git repository, at a commit or on disk, with links and submodules followed."""

from __future__ import annotations

import os
import posixpath
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_flops.common.errors import FlopsError

_LINK, _SUBMODULE = "120000", "160000"
_MOST_LINKS = 40
# Git sets these variables for its hooks. In a submodule they would point at the outer repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class GitError(FlopsError):
    """A git command failed."""


def _git(folder: Path, if_it_fails: str, *arguments: str, is_submodule: bool = False) -> bytes:
    dropped = _REPOSITORY_VARIABLES if is_submodule else ()
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, env=env, capture_output=True, check=False
        )
    except FileNotFoundError:
        raise FlopsError("The diff command needs git. Install it, and put it on PATH.") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise GitError(if_it_fails + (f" (git: {said})" if said else ""))
    return done.stdout


def top_folder(folder: Path) -> Path:
    outside = "This folder is in no git repository. Run the command inside your project's."
    return Path(os.fsdecode(_git(folder, outside, "rev-parse", "--show-toplevel")).rstrip("\r\n"))


def commit_of(ref: str, root: Path) -> str:
    unknown = (
        f"{ref!r} is not a commit of this repository. Check its spelling; in a shallow clone, "
        "fetch it first."
    )
    verify = "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}"
    return _git(root, unknown, *verify).decode().strip()


class _File(NamedTuple):
    """One line of git's listing."""

    # This is the submodule's path with a final slash, or "" for the top repository.
    repository: str
    mode: str
    blob: str | None  # A file that is not in the index has no blob.
    is_sparse: bool = False  # A sparse checkout leaves this file off the disk.


class Files:
    """One version of a repository: a commit's, or without one the working tree's.

    Paths are relative to the top folder. A file that a sparse checkout leaves out is read from
    the index.
    """

    def __init__(self, root: Path, commit: str | None = None) -> None:
        self._root = root
        self._is_on_disk = commit is None
        self._files: dict[str, _File] = {}
        self.submodules: dict[str, str] = {}  # This gives each submodule's commit.
        self.unreadable_submodules: set[str] = set()
        self._add("", commit)

    def __iter__(self) -> Iterator[str]:
        """The paths may include files that have been deleted from the disk."""
        return iter(self._files)

    def __contains__(self, path: str) -> bool:
        file = self._files.get(path)
        return file is not None and (self._is_in_git(path) or os.path.lexists(self._root / path))

    def read(self, path: str) -> bytes:
        if not self._is_in_git(path):
            return (self._root / path).read_bytes()
        file = self._files[path]
        return self._run(file.repository, "cat-file", "blob", str(file.blob))

    def resolve(self, path: str) -> str | None:
        """Return the path without links, or None if they leave the repository or form a circle."""
        done, parts, links = "", path.split("/"), 0
        while parts:
            step = posixpath.normpath(posixpath.join(done, parts.pop(0)))
            target = None if step.startswith("../") else self._link_target(step)
            if target is None:
                done = step
            elif (links := links + 1) > _MOST_LINKS:
                return None
            elif os.path.isabs(target):
                done, parts = "", [*Path(os.path.relpath(target, self._root)).parts, *parts]
            else:
                parts = [*Path(target).parts, *parts]
        return None if done.partition("/")[0] == ".." else done

    def _link_target(self, path: str) -> str | None:
        if self._is_on_disk and (self._root / path).is_symlink():
            return os.readlink(self._root / path)
        is_link = path in self._files and self._files[path].mode == _LINK
        return os.fsdecode(self.read(path)) if is_link and self._is_in_git(path) else None

    def _is_in_git(self, path: str) -> bool:
        is_left_out = self._files[path].is_sparse and not os.path.lexists(self._root / path)
        return is_left_out or not self._is_on_disk

    def _add(self, repository: str, commit: str | None) -> None:
        listing = self._committed(repository, commit) if commit else self._checked_out(repository)
        for name, file in list(listing):
            path = repository + name
            if file.mode != _SUBMODULE:
                self._files[path] = file
                continue
            self.submodules[path] = str(file.blob)
            if not (self._root / path / ".git").exists():
                self.unreadable_submodules.add(path)
                continue
            try:
                self._add(f"{path}/", file.blob if commit else None)
            except GitError:  # A shallow clone may lack that commit.
                self.unreadable_submodules.add(path)

    def _committed(self, repository: str, commit: str) -> Iterator[tuple[str, _File]]:
        for line in self._lines(repository, "ls-tree", "-r", "-z", commit):
            fields, _, name = line.partition("\t")
            mode, _, blob = fields.split()
            yield name, _File(repository, mode, blob)

    def _checked_out(self, repository: str) -> Iterator[tuple[str, _File]]:
        for name in self._lines(repository, "ls-files", "-z", "--others", "--exclude-standard"):
            yield name, _File(repository, "", None)
        for line in self._lines(repository, "ls-files", "-z", "-t", "--stage"):
            fields, _, name = line.partition("\t")
            status, mode, blob, _ = fields.split()
            yield name, _File(repository, mode, blob, is_sparse=status == "S")

    def _lines(self, repository: str, *arguments: str) -> list[str]:
        return os.fsdecode(self._run(repository, *arguments)).split("\0")[:-1]

    def _run(self, repository: str, *arguments: str) -> bytes:
        failed = f"git could not read the files of {self._root / repository}."
        return _git(self._root / repository, failed, *arguments, is_submodule=bool(repository))

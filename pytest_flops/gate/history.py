"""What changed in a git repository's baselines since a commit."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path, PurePosixPath

from pytest_flops.baseline import codec, store
from pytest_flops.baseline.codec import Baseline, UnreadableBaseline
from pytest_flops.baseline.entry import Entries
from pytest_flops.baseline.paths import FOLDER, source_of
from pytest_flops.common.errors import FlopsError
from pytest_flops.gate.change import Change


def changes_since(ref: str, folder: Path) -> list[Change]:
    """Every entry of the repository that holds `folder`, as it was at `ref` and is on disk."""
    outside = "This folder is in no git repository. Run the command inside your project's."
    root = Path(os.fsdecode(_git(folder, outside, "rev-parse", "--show-toplevel")).rstrip("\r\n"))
    unknown = (
        f"{ref!r} is not a commit of this repository. Check its spelling; in a shallow clone, "
        "fetch it first."
    )
    verify = "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}"
    commit = _git(root, unknown, *verify).decode().strip()
    old = _baselines(root, "ls-tree", "-r", "-z", "--name-only", commit)
    new = _baselines(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    changes = []
    for file in sorted(old | new):
        before = _entries(root, file, commit, f"{file} at {ref}") if file in old else {}
        after = _entries(root, file, None, str(file))
        for key in codec.in_order(before | after):
            test = f"{source_of(file)}::{key.test}"
            changes.append(Change(test, key.name, before.get(key), after.get(key)))
    return changes


def _baselines(root: Path, *command: str) -> set[PurePosixPath]:
    names = os.fsdecode(_git(root, "git could not list the files.", *command)).split("\0")
    paths = (PurePosixPath(name) for name in names if FOLDER in name)
    return {path for path in paths if path.parent.name == FOLDER and path.suffix == ".json"}


def _entries(root: Path, file: PurePosixPath, commit: str | None, label: str) -> Entries:
    baseline: Baseline
    try:
        if commit is None:
            baseline = store.read(root / file)
        else:
            failed = f"git could not show {label}."
            baseline = codec.decode(_git(root, failed, "cat-file", "blob", f"{commit}:{file}"))
    except UnreadableBaseline as error:
        raise FlopsError(f"{label} cannot be read: {error}") from None
    if baseline.needs_repair:
        raise FlopsError(f"{label} has a merge conflict. Run pytest --flops-update-baseline.")
    return baseline.entries


def _git(folder: Path, if_it_fails: str, *arguments: str) -> bytes:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    except FileNotFoundError:
        raise FlopsError("The diff command needs git. Install it, and put it on PATH.") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise FlopsError(if_it_fails + (f" (git: {said})" if said else ""))
    return done.stdout

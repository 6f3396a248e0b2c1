"""Baseline files on disk: where they are, and changing one without ever losing it."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from pytest_flops.baseline import codec
from pytest_flops.baseline.codec import Baseline, UnreadableBaseline
from pytest_flops.baseline.entry import Entries
from pytest_flops.baseline.paths import FOLDER
from pytest_flops.common.errors import FlopsError


def read(path: Path) -> Baseline:
    """Read a baseline file. One that does not exist has no entries."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise UnreadableBaseline("it is not a regular file", "Move it out of the way.")
        with path.open("rb") as file:
            return codec.decode(file.read(codec.LARGEST_FILE + 1))
    except FileNotFoundError:
        return Baseline()
    except OSError as error:
        remedy = f"Make sure that {FOLDER} is a folder, and that you may read the file."
        raise UnreadableBaseline(str(error.strerror), remedy) from None


class Cache:
    """Reads each file once, however many tests it serves."""

    def __init__(self) -> None:
        self._files: dict[Path, Baseline | UnreadableBaseline] = {}

    def get(self, path: Path) -> Baseline | UnreadableBaseline:
        if path not in self._files:
            try:
                self._files[path] = read(path)
            except UnreadableBaseline as error:
                self._files[path] = error
        return self._files[path]


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock a file between reading and replacing it, so that other processes' entries survive."""
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            import fcntl

            # The folder itself is the lock, which leaves nothing for users to commit.
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except (ImportError, OSError):
            # Windows and some network file systems cannot lock a folder.
            from filelock import FileLock

            stack.enter_context(FileLock(folder / ".lock"))
        yield


def replace(path: Path, entries: Entries) -> None:
    """Write a file atomically, or remove it if it has no entries. The caller holds `locked`."""
    if not entries:
        path.unlink(missing_ok=True)
        return
    content = codec.encode(entries)
    try:
        is_faithful = codec.decode(content).entries == entries
    except UnreadableBaseline as error:
        raise FlopsError(f"its new content could not be read back: {error}") from None
    if not is_faithful:
        raise FlopsError("a test or module name in it is not valid Unicode. Rename that one.")
    target = path.resolve()
    # The draft always has this name, so the next run clears one that a killed run left behind.
    draft = target.with_name(".draft")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()

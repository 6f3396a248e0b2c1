"""What the process that runs a test tells the one that writes.

Under pytest-xdist these are two processes, perhaps on two machines. So each message is plain data,
and travels as JSON in ASCII, which is also safe for the plugins that log reports.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from pytest_flops.gate.findings import Level
    from pytest_flops.render.document import Document

# The messages travel in these attributes of a test's report, and under this key of a worker's
# output.
TEST, MEASUREMENTS, INVENTORY = "flops_test", "flops_measurements", "flops_inventory"


class SourceFile(TypedDict):
    """A test file, as the sender has it."""

    root: str  # This is the sender's rootdir.
    path: str
    checksum: int | None


class Test(TypedDict):
    """The message that comes with every report of a test that may have a baseline."""

    file: SourceFile
    key: str
    attempt: int  # This grows each time that a plugin runs the test again.


class MeasurementMessage(TypedDict):
    """One count of a test, and what the gate found. It comes with the test's last call report."""

    name: str
    has_baseline: bool
    # Each tuple has the fields of a Finding.
    findings: Sequence[tuple[str, Sequence[str], Level, bool]]
    lacking: list[str]  # An update would add these quantities to the entry.
    # These fields are large, so they are None unless the run writes a baseline or a report.
    entry: Mapping[str, object] | None
    before: Mapping[str, object] | None
    count: Document | None


class CollectedFile(TypedDict):
    """A test file that has a baseline, and of which every test is known."""

    file: SourceFile
    tests: list[str]
    # This gives each nested test's key in format 1, as `naming.short_key_of` spells it.
    short_keys: dict[str, str]


class Inventory(TypedDict):
    """What a collection found out, for telling which baseline entries are stale."""

    root: str
    files: list[CollectedFile]
    folders: list[str]  # These folders were searched for tests, and have baselines.


def source_file(path: Path, root: Path) -> SourceFile:
    return SourceFile(root=str(root), path=str(path), checksum=checksum(path))


def checksum(path: Path) -> int | None:
    try:
        return zlib.crc32(path.read_bytes().replace(b"\r\n", b"\n"))
    except OSError:
        return None

"""A published measurement, and the cache of the traces that stand for it."""

import dataclasses
import hashlib
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from pytest_flops import Device
from pytest_flops.meters import measure
from pytest_flops.model.trace import Block, Free, OpCall


class Step(NamedTuple):
    """What is kept of a count: its trace without the modules."""

    events: list
    given: list
    framework: str
    params: int
    peak_bytes: int

    @property
    def calls(self):
        return [event for event in self.events if type(event) is OpCall]


@dataclasses.dataclass(eq=False)
class Run:
    """One published time."""

    table: str  # Runs are scored together by this name.
    source: str  # A device that is fitted to the run says so in these words.
    family: str  # A family is left out of a fit as a whole.
    name: str
    device: Device
    seconds: float
    parts: list  # The run's time is the sum of (calls, weight), where a weight may be negative.
    scale: float = 1.0  # The run's batch is this many times the one that was counted.
    weight: float = 1.0
    is_xla: bool = False
    # The run used kernels that users no longer get, so these factors are fitted apart.
    outdated: Mapping[str, str] = dataclasses.field(default_factory=dict)


class Cache:
    """Counts each step once. Without `may_count`, a step that is not there yet is left out."""

    def __init__(self, folder: Path, may_count: bool):
        folder.mkdir(exist_ok=True)
        self._folder, self._may_count, self._loaded = folder, may_count, {}

    def step(self, function: Callable, *arguments) -> Step | None:
        name = "-".join(map(str, (function.__name__, *arguments)))
        if name not in self._loaded:
            path = self._folder / f"{name}.pickle"
            if self._may_count and not path.exists():
                try:
                    partial = path.with_suffix(".partial")  # An interrupt leaves no broken trace.
                    partial.write_bytes(pickle.dumps(_counted(function, arguments)))
                    partial.replace(path)
                except Exception as error:
                    print(f"{name} was not counted: {error!r:.300}", file=sys.stderr)
            self._loaded[name] = pickle.loads(path.read_bytes()) if path.exists() else None
        return self._loaded.pop(name) if self._may_count else self._loaded[name]


def _counted(function, arguments):
    traces = []

    def keep(trace, device):
        traces.append(dataclasses.replace(trace, events=list(trace.events)))

    with mock.patch.object(measure, "add_seconds", keep), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = function(*arguments)
    if report is None:
        return None
    if report._tree.notes:  # The count is not that of the program, as when compiling failed.
        raise RuntimeError(report._tree.notes[0])
    trace, blocks = traces[-1], {}

    def bare(block):
        if block not in blocks:
            blocks[block] = dataclasses.replace(block, owner=None)
        return blocks[block]

    def stripped(event):
        if type(event) is OpCall:
            reads, writes = (tuple(map(bare, side)) for side in (event.reads, event.writes))
            graph = None if event.graph is None else True
            return event._replace(owner=None, sharers=(), reads=reads, writes=writes, graph=graph)
        if type(event) is Free:
            return Free(bare(event.block))
        return bare(event) if type(event) is Block else type(event)()

    events, given = list(map(stripped, trace.events)), list(map(bare, trace.given))
    return Step(events, given, trace.tree.framework, report.params, report.peak_bytes)


def lot(name: str) -> int:
    """Give a name a fixed random number, by which samples and folds are drawn."""
    return int(hashlib.sha256(name.encode()).hexdigest()[:8], 16)


def markdown_rows(text: str):
    """Yield the cells of each row of the tables in a text."""
    for line in text.splitlines():
        if line.startswith("|"):
            yield [cell.strip() for cell in line.strip().strip("|").split("|")]

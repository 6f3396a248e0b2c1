"""The geometry of the HTML page's charts: modules as an icicle, time, and live memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_flops.baseline.entry import Entry
from pytest_flops.common.folding import folded
from pytest_flops.common.text import percent_change, printable, rounded_bytes
from pytest_flops.gate.amounts import spelt, spelt_pair
from pytest_flops.gate.attribution import peak_place
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.quantities import BOUNDS
from pytest_flops.model.tree import module_label, parent_path, path_depth, unnumbered
from pytest_flops.render.document import Document, MomentData, PeakData, bound_of, figure_in

_NARROWEST = 0.05  # A cell below this percentage of the chart's width is less than a pixel wide.
_SHADE_STEPS = (0.02, 0.2)  # A cell's colour deepens at each of these shares of change.
# Memory is stacked from the kind that lives longest to the kind that comes and goes.
_STACK = (
    MemoryKind.WEIGHTS,
    MemoryKind.OPTIMIZER_STATE,
    MemoryKind.INPUTS,
    MemoryKind.GRADIENTS,
    MemoryKind.ACTIVATIONS,
    MemoryKind.OUTPUTS,
    MemoryKind.TEMPORARIES,
)


class Cell(NamedTuple):
    """A module, or a run of equal ones, in an icicle chart. Places are in percent."""

    label: str
    tooltip: str
    row: int
    left: float
    width: float
    shade: str


class _Run(NamedTuple):
    """Modules that are drawn as one."""

    segment: str
    label: str
    paths: Sequence[str]


class Icicle:
    """One figure of one count by module, coloured by its change against the baseline."""

    def __init__(self, count: Document, baseline: Entry | None, name: str) -> None:
        self._modules, self._name = count["modules"], name
        self._baseline = baseline if baseline and baseline.figure(name) is not None else None
        self._now = {path: figure_in(data, name) or 0 for path, data in self._modules.items()}
        self._children = defaultdict(list)
        for path in self._modules:
            if path and self._now[path]:
                self._children[parent_path(path)].append(path)

    def cells(self) -> Iterator[Cell]:
        root = _Run(self._modules[""]["class"] or module_label(""), "", [""])
        pending = [(root, 0.0, 100.0)] if self._now[""] else []
        while pending:
            run, left, width = pending.pop()
            yield self._cell(run, left, width)
            children = self._runs_below(run)
            sizes = [self._sum(child.paths) for child in children]
            # A tied weight is in several children, so they can add up to more than their parent.
            whole = max(self._sum(run.paths), sum(sizes))
            for child, size in zip(children, sizes, strict=True):
                if (share := width * size / whole) >= _NARROWEST:
                    pending.append((child, left, share))
                left += share

    def _sum(self, paths: Sequence[str]) -> int:
        return sum(self._now[path] for path in paths)

    def _runs_below(self, run: _Run) -> list[_Run]:
        by_segment = defaultdict(list)
        for path in (child for parent in run.paths for child in self._children[parent]):
            by_segment[path.rpartition(".")[2]].append(path)
        equal = defaultdict(list)
        for segment, paths in by_segment.items():
            kind = self._modules[paths[0]]["class"]
            figures = self._sum(paths), self._recorded(paths)
            # Equal layers can differ by nanoseconds, so times are compared as they are printed.
            is_time = self._name.startswith("seconds")
            key = tuple(spelt(self._name, figure) if is_time else figure for figure in figures)
            equal[kind, key].append(segment)
        position = {segment: index for index, segment in enumerate(by_segment)}
        runs = [found for segments in equal.values() for found in folded(segments)]
        return [
            _Run(
                label,
                f"{run.label}.{label}" if run.label else label,
                [path for segment in segments for path in by_segment[segment]],
            )
            for label, segments in sorted(runs, key=lambda found: position[found[1][0]])
        ]

    def _recorded(self, paths: Sequence[str]) -> int | None:
        """Add up the baseline's figures. A new module has 0, and an unrecorded one gives None."""
        baseline = self._baseline
        if baseline is None or unnumbered(paths[0]) in baseline.summed_patterns:
            return None
        if baseline.depth is not None and path_depth(paths[0]) > baseline.depth:
            return None
        return sum(baseline.modules[path][self._name] for path in paths if path in baseline.modules)

    def _cell(self, run: _Run, left: float, width: float) -> Cell:
        was, now = self._recorded(run.paths), self._sum(run.paths)
        before, after = spelt_pair(self._name, was, now)
        kind = self._modules[run.paths[0]]["class"]
        about = [kind] * bool(kind) + [f"{len(run.paths)} together"] * (len(run.paths) > 1)
        subject = module_label(run.label) + (f" ({', '.join(about)})" if about else "")
        growth = "" if was in (None, now) else f"; baseline {before} ({percent_change(was, now)})"
        tooltip = f"{subject}: {after}, {now / self._now['']:.1%} of the model{growth}"
        if self._name == "seconds":
            tooltip += f"; bound by {bound_of(*(self._modules[path] for path in run.paths))}"
        row = path_depth(run.paths[0])
        return Cell(printable(run.segment), printable(tooltip), row, left, width, _shade(was, now))


def _shade(was: int | None, now: int) -> str:
    if was is None or was == now:
        return "unknown" if was is None else "same"
    step = sum(abs(now - was) > was * share for share in _SHADE_STEPS)
    return f"{'grew' if now > was else 'dropped'}-{step}"


def time_by_bound(count: Document) -> list[tuple[str, str, float]]:
    """Give each bound that takes any time, with that time as text and as a percentage."""
    whole = figure_in(count, "seconds") or 0
    times = {bound: figure_in(count, f"seconds.{bound}") for bound in BOUNDS}
    return [(bound, spelt("seconds", n), 100 * n / whole) for bound, n in times.items() if n]


class Bar(NamedTuple):
    """The memory that is alive during one stretch of the step."""

    height: float  # The height is in percent of the chart's.
    layers: list[tuple[str, float]]  # Each kind of memory has its percentage of the bar.
    phase: str
    tooltip: str
    is_peak: bool


class Timeline(NamedTuple):
    """Live memory over the step. Places are in percent."""

    bars: list[Bar]
    peak_left: float
    baseline_height: float | None  # The baseline's peak is marked only if it differs.
    kinds: list[str]  # These kinds of memory occur at some moment.

    @classmethod
    def of(cls, peak: PeakData, recorded: int | None) -> Timeline:
        moments, top = peak["timeline"], max(peak["bytes"], recorded or 0, 1)
        highest = max(range(len(moments)), key=lambda index: moments[index]["bytes"])
        bars = [_bar(moment, top, index == highest) for index, moment in enumerate(moments)]
        baseline = None if recorded is None or recorded == peak["bytes"] else 100 * recorded / top
        kinds = [str(kind) for kind in _STACK if any(one["by_kind"][kind] for one in moments)]
        return cls(bars, 100 * (highest + 0.5) / len(moments), baseline, kinds)


def _bar(moment: MomentData, top: int, is_peak: bool) -> Bar:
    alive, by_kind = moment["bytes"], moment["by_kind"]
    layers = [(str(kind), 100 * by_kind[kind] / alive) for kind in _STACK if by_kind[kind]]
    tooltip = f"{rounded_bytes(alive)} {peak_place(moment['module'], moment['phase'], by_kind)}"
    return Bar(100 * alive / top, layers, moment["phase"], printable(tooltip), is_peak)

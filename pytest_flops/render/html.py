"""A test run as one HTML page, with an icicle chart of each model. It needs no script."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from pytest_flops.baseline.entry import PASSES, Entry
from pytest_flops.common.text import change, printable, rounded, told_apart
from pytest_flops.gate.change import Result
from pytest_flops.gate.movers import MOST_ROWS
from pytest_flops.model.tree import module_label, parent_path, path_depth
from pytest_flops.render.changes import FIGURES, tally
from pytest_flops.render.document import costly_modules, remarks

_NARROWEST = 0.0005  # of the chart: under a pixel
_SHADE_STEPS = (0.02, 0.2)  # growth at which a cell's colour deepens


class Cell(NamedTuple):
    label: str
    tooltip: str
    row: int
    left: float
    width: float
    shade: str


def page(results: Sequence[Result]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(printable=printable, rounded=rounded, module_label=module_label)
    source = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    failed = sum(result.has_failed for result in results)
    return environment.from_string(source).render(
        results=sorted(results, key=lambda result: (not result.has_failed, result.change.rank())),
        tally=tally([result.change for result in results], failed),
        passes=PASSES,
        figures=FIGURES,
        most_rows=MOST_ROWS,
        cells=lambda result, which: list(_cells(result, which)),
        modules=lambda result: costly_modules(result.document, result.change.after.depth),
        remarks=remarks,
    )


def _cells(result: Result, which: str) -> Iterator[Cell]:
    whole = result.document[which]
    free_from = {"": 0}  # where each module's next child starts
    for path, module in result.document["modules"].items() if whole else ():
        figure = module[which]
        start = free_from[path] = free_from[parent_path(path)]
        if path:
            free_from[parent_path(path)] += figure
        if figure >= whole * _NARROWEST:
            was = _recorded(result.change.before, path, which)
            yield Cell(
                printable(path.rpartition(".")[2] or module["class"] or module_label(path)),
                printable(_tooltip(path, module, was, figure, whole)),
                path_depth(path),
                100 * start / whole,
                100 * figure / whole,
                _shade(was, figure),
            )


def _recorded(baseline: Entry | None, path: str, which: str) -> int | None:
    """None where the baseline says nothing, and 0 for a module that it lacks."""
    if baseline is None or which not in baseline.passes:
        return None
    if path_depth(path) > (math.inf if baseline.depth is None else baseline.depth):
        return None
    return baseline.modules[path].figure(which) if path in baseline.modules else 0


def _tooltip(path: str, module: dict[str, Any], was: int | None, now: int, whole: int) -> str:
    kind = f" ({module['class']})" if module["class"] else ""
    before, after = told_apart(was, now)
    growth = "" if was in (None, now) else f"; baseline {before} ({change(was, now)})"
    return f"{module_label(path)}{kind}: {after}, {now / whole:.1%} of the pass{growth}"


def _shade(was: int | None, now: int) -> str:
    if was is None or was == now:
        return "unknown" if was is None else "same"
    step = sum(abs(now - was) > was * share for share in _SHADE_STEPS)
    return f"{'grew' if now > was else 'dropped'}-{step}"

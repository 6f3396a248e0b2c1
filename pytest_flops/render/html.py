"""A test run as one HTML page, with charts of each model. It needs no script."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

import jinja2

from pytest_flops.baseline.figures import RECORDED, WHOLE_MODEL_ONLY
from pytest_flops.common.text import printable, rounded_bytes
from pytest_flops.gate.amounts import spelt
from pytest_flops.gate.attribution import MOST_ROWS, peak_place
from pytest_flops.model.quantities import PASSES, quantity_of
from pytest_flops.render.changes import Result, tally
from pytest_flops.render.charts import Cell, Icicle, Timeline, time_by_bound
from pytest_flops.render.document import (
    Document,
    ModuleData,
    bound_of,
    caveats,
    costly_modules,
    figure_in,
    figure_names,
)
from pytest_flops.render.rows import folded_rows, module_figures


def page(results: Sequence[Result]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(printable=printable, rounded_bytes=rounded_bytes)
    source = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    failed = sum(result.has_failed for result in results)
    ranked = sorted(results, key=Result.rank)
    charted = _charted([result.document for result in results])
    return environment.from_string(source).render(
        results=ranked,
        tally=tally([result.change for result in results], failed),
        charted=charted,
        first_shown=_first_shown(ranked, charted),
        most_rows=MOST_ROWS,
        whole_model=_whole_model,
        figure_in=figure_in,
        cells=_cells,
        timeline=_timeline,
        time_by_bound=time_by_bound,
        peak_place=peak_place,
        caveats=_untold_caveats,
        module_table=_module_table,
    )


def _charted(counts: Sequence[Document]) -> list[str]:
    """List the figures that the chart can show: the passes, and all that some module has."""
    names = {name for count in counts for name in figure_names(count) if figure_in(count, name)}
    by_module = sorted((names | set(PASSES)) - WHOLE_MODEL_ONLY)
    order = ("seconds", *RECORDED)
    return sorted(by_module, key=lambda name: order.index(quantity_of(name).name))


def _first_shown(results: Sequence[Result], charted: Sequence[str]) -> str:
    """Choose the figure that the page opens on: one that grew, and that a failure is about."""
    for result in results:
        difference = result.change.difference
        grown = [name for name in charted if difference and difference.grew(name)]
        lines = [line for finding in result.findings for line in finding.lines()]
        subjects = [line.partition(" ")[0] for line in lines]
        for name in (*subjects, *grown):
            if name in grown:
                return name
    return charted[0]


def _whole_model(result: Result) -> list[tuple[str, str, bool]]:
    """Give each figure's name, its text, and whether it changed. The count has untracked ones."""
    change, count = result.change, result.document
    moved = [name for name in change.moved if quantity_of(name).name in change.quantities]
    names = dict.fromkeys([*figure_names(count), *moved])
    return [
        (name, change.described(name), True)
        if name in change.moved
        else (name, spelt(name, figure_in(count, name)), False)
        for name in names
        if not name.startswith("seconds.")  # The bar above the figures shows these parts.
    ]


def _cells(result: Result, name: str) -> list[Cell]:
    return list(Icicle(result.document, result.change.before, name).cells())


def _timeline(result: Result) -> Timeline | None:
    peak = result.document["peak"]
    if peak is None or not peak["bytes"] or not peak["timeline"]:
        return None
    return Timeline.of(peak, result.change.figures("peak_bytes")[0])


def _untold_caveats(result: Result) -> list[str]:
    """Return the caveats that no finding on the page has told already."""
    told = {finding.headline.replace(" was not counted", "", 1) for finding in result.findings}
    return [
        text for text in caveats(result.document) if text.removeprefix("Not counted: ") not in told
    ]


def _module_table(result: Result) -> list[Sequence[str]]:
    """Return the headings, and then a row for each run of equal modules."""
    count, entry = result.document, result.change.after
    names, is_timed = module_figures(count), count["seconds"] is not None

    def cells(module: ModuleData) -> tuple[str, ...]:
        figures = (spelt(name, figure_in(module, name)) for name in names)
        return module["class"], str(module["calls"] or ""), *[bound_of(module)] * is_timed, *figures

    rows = folded_rows(dict(costly_modules(count, entry.depth if entry else None)), cells)
    headings = "module", "class", "calls", *["bound"] * is_timed, *names
    return [headings, *((row.label, *cells(row.module)) for row in rows)]

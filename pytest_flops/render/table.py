"""A count as a plain-text table."""

from __future__ import annotations

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from pytest_flops.common.checks import Check, is_count, optional
from pytest_flops.common.text import printable
from pytest_flops.gate.amounts import spelt
from pytest_flops.gate.attribution import peak_place
from pytest_flops.model.quantities import PASSES, Unit, quantity_of
from pytest_flops.model.tree import path_depth
from pytest_flops.render.document import (
    Document,
    ModuleData,
    bound_of,
    caveats,
    costly_modules,
    figure_in,
    figure_names,
)
from pytest_flops.render.rows import Row, folded_rows, module_figures

_DEPTH = optional(Check(is_count, "0 or more, or None for all"))
_GAP = 2  # This many spaces stand between two columns.
_LONGEST_PATH = 48  # A longer path does not take the room of a column, and may get its own line.
_SCREEN_ROWS = 50
_NO_BREAK = "\N{NO-BREAK SPACE}"
_FOLDED = "A row with {...} stands for several equal modules, and has the figures of one."


def table(count: Document, depth: int | None, width: int) -> str:
    _DEPTH.require("depth", depth)
    headings, rows = _layout(count, depth, width)
    lines = _wrapped(count["estimate"], width) if count["estimate"] else []
    grid = [[row.label, *(_cell(count, row.module, name) for name in headings)] for row in rows]
    lines += _aligned([["module", *headings], *grid], width)
    if any(len(row.paths) > 1 for row in rows):
        lines += _wrapped(_FOLDED, width)
    lines += _whole_model(count, headings, width)
    for text in caveats(count):
        lines += _wrapped(printable(text), width)
    return "\n".join(lines)


def screen_table(count: Document, width: int = 100) -> str:
    """Return the table at the greatest depth at which it fits a screen."""
    depths = [path_depth(row.paths[0]) for row in _layout(count, None, width)[1]]
    depth = 1
    while depth < max(depths) and sum(each <= depth + 1 for each in depths) <= _SCREEN_ROWS:
        depth += 1
    return table(count, depth, width)


def _layout(count: Document, depth: int | None, width: int) -> tuple[list[str], list[Row]]:
    """Choose the columns that the width has room for, and fold the rows that read the same."""
    modules = dict(costly_modules(count, depth))
    in_bytes = [name for name in module_figures(count) if quantity_of(name).unit is Unit.BYTES]
    # What the backward pass keeps comes first, since the other columns tell least about it.
    in_bytes.sort(key=lambda name: not quantity_of(name).needs_backward)
    if count["seconds"] is None:
        headings, spare = ["calls", "params", *PASSES, "share"], in_bytes
    else:
        headings, spare = ["seconds", "share", "bound"], [*PASSES, "params", "calls", *in_bytes]

    def fold(names: Sequence[str]) -> list[Row]:
        return folded_rows(modules, lambda module: tuple(_cell(count, module, n) for n in names))

    rows = fold([*headings, *spare])

    def taken(name: str) -> int:
        return _GAP + max(len(name), *(len(_cell(count, row.module, name)) for row in rows))

    room = width - min(max(_width(row.label) for row in rows), _LONGEST_PATH)
    room -= sum(map(taken, headings))
    for name in spare:
        if (room := room - taken(name)) < 0:
            break
        headings.append(name)
    return headings, fold(headings)


def _cell(count: Document, module: ModuleData, heading: str) -> str:
    if heading == "calls":
        return str(module["calls"] or "")
    if heading == "bound":
        return bound_of(module)
    if heading == "share":
        name = "total" if count["seconds"] is None else "seconds"
        whole = figure_in(count, name)
        return f"{(figure_in(module, name) or 0) / whole:.1%}" if whole else ""
    return spelt(heading, figure_in(module, heading))


def _aligned(grid: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    """A name is never broken. One that is too long stands on a line above its figures."""
    longest, *widths = (max(map(_width, column)) for column in zip(*grid, strict=True))
    widths = [_GAP + each for each in widths]
    room = max(min(longest, width - sum(widths)), len(grid[0][0]))
    for index, (label, *cells) in enumerate(grid):
        start = label if _width(label) <= room else ""
        if not start:
            yield label
        yield (
            start + " " * (room - _width(start)) + "".join(map(str.rjust, cells, widths))
        ).rstrip()
        if not index:
            yield "-" * (room + sum(widths))


def _width(text: str) -> int:
    """A terminal gives two cells to each Chinese, Japanese or Korean character."""
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def _whole_model(count: Document, in_columns: Sequence[str], width: int) -> Iterator[str]:
    """Yield the lines for the quantities that have no column, and for the peak."""
    items = [
        printable(f"{name} {spelt(name, figure_in(count, name))}").replace(" ", _NO_BREAK)
        for name in figure_names(count)
        if name not in in_columns
    ]
    yield from _wrapped(f"Whole model: {', '.join(items)}", width)
    if (peak := count["peak"]) and peak["bytes"]:
        place = peak_place(peak["module"], peak["phase"], peak["by_kind"])
        sentence = re.sub(r"(?<=[0-9]) (?=\w*B\b)", _NO_BREAK, printable(f"The peak is {place}"))
        yield from _wrapped(sentence, width)


def _wrapped(text: str, width: int) -> list[str]:
    lines = textwrap.wrap(
        text, max(width, 20), subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
    return [line.replace(_NO_BREAK, " ") for line in lines]

"""A count as a plain-text table."""

from __future__ import annotations

import io
import re
import textwrap
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pytest_flops.common.checks import Check, is_count, optional
from pytest_flops.common.text import printable
from pytest_flops.gate.amounts import spelt
from pytest_flops.gate.attribution import peak_place
from pytest_flops.model.quantities import PASSES, Unit, quantity_of
from pytest_flops.model.tree import module_label
from pytest_flops.render.document import (
    Document,
    ModuleData,
    caveats,
    costly_modules,
    figure_in,
    figure_names,
)

_RULE_UNDER_HEADER = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
_DEPTH = optional(Check(is_count, "0 or more, or None for all"))
_FIRST_COLUMNS = ("params", *PASSES)
_GAP = 2  # between columns
_LONGEST_PATH = 40  # a longer one is wrapped, rather than taking the room of a column
_NO_BREAK = "\N{NO-BREAK SPACE}"

Column = list[str]  # its heading, then its cells


def table(count: Document, depth: int | None, width: int) -> str:
    _DEPTH.require("depth", depth)
    paths, *columns = _columns(count, costly_modules(count, depth), width)
    grid = Table(box=_RULE_UNDER_HEADER, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    grid.add_column(paths[0], overflow="fold")
    for column in columns:
        grid.add_column(column[0], justify="right", no_wrap=True)
    for row in list(zip(paths, *columns, strict=True))[1:]:
        grid.add_row(*map(Text, row))  # Text, so that brackets in a name are not markup
    console = Console(file=io.StringIO(), width=width, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(grid)
    lines = [line.rstrip() for line in capture.get().splitlines()]
    lines += _whole_model(count, [column[0] for column in columns], width)
    for text in caveats(count):
        lines += _wrapped(printable(text), width)
    return "\n".join(lines)


def _columns(
    count: Document, modules: Sequence[tuple[str, ModuleData]], width: int
) -> list[Column]:
    """The FLOPs, and as many columns of bytes as the width has room for."""

    def figures(name: str) -> Column:
        return [name, *(spelt(name, figure_in(module, name)) for _, module in modules)]

    whole = count["total"]
    paths = ["module", *(printable(module_label(path)) for path, _ in modules)]
    columns = [
        ["calls", *(str(module["calls"] or "") for _, module in modules)],
        *map(figures, _FIRST_COLUMNS),
        ["share", *(f"{module['total'] / whole:.1%}" if whole else "" for _, module in modules)],
    ]
    room = width - min(_width(paths), _LONGEST_PATH) - sum(_GAP + _width(c) for c in columns)
    in_bytes = [
        name
        for name in figure_names(count)
        if quantity_of(name).unit is Unit.BYTES and figure_in(count["modules"][""], name)
    ]
    # What the backward pass keeps comes first: the other columns tell least about it.
    for name in sorted(in_bytes, key=lambda name: not quantity_of(name).needs_backward):
        if (room := room - _GAP - _width(column := figures(name))) < 0:
            break
        columns.append(column)
    return [paths, *columns]


def _width(column: Column) -> int:
    return max(map(len, column))


def _whole_model(count: Document, in_columns: Sequence[str], width: int) -> Iterator[str]:
    """The quantities that have no column."""
    items = [
        f"{name} {spelt(name, figure_in(count, name))}".replace(" ", _NO_BREAK)
        for name in figure_names(count)
        if name not in in_columns
    ]
    yield from _wrapped(f"Whole model: {', '.join(items)}", width)
    if (peak := count["peak"]) and peak["bytes"]:
        place = peak_place(peak["module"], peak["phase"], peak["by_kind"])
        sentence = re.sub(r"(?<=[0-9]) (?=\w*B\b)", _NO_BREAK, printable(f"The peak is {place}"))
        yield from _wrapped(sentence, width)


def _wrapped(text: str, width: int) -> list[str]:
    lines = textwrap.wrap(text, max(width, 20), subsequent_indent="  ", break_on_hyphens=False)
    return [line.replace(_NO_BREAK, " ") for line in lines]

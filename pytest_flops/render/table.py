"""A count as a plain-text table."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pytest_flops.common.checks import is_count
from pytest_flops.common.errors import ArgumentError
from pytest_flops.common.text import printable, rounded
from pytest_flops.model.tree import module_label
from pytest_flops.render.document import costly_modules, remarks

_RULE_UNDER_HEADER = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def table(count: dict[str, Any], depth: int | None, width: int) -> str:
    if depth is not None and not is_count(depth):
        raise ArgumentError(f"depth={depth!r} cannot be used: give 0 or more, or None for all.")
    grid = Table(box=_RULE_UNDER_HEADER, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    grid.add_column("module", overflow="fold")
    for heading in ("calls", "params", "forward", "backward", "share"):
        grid.add_column(heading, justify="right", no_wrap=True)
    for row in _rows(count, depth):
        grid.add_row(*map(Text, row))  # Text, so that brackets in a name are not markup
    console = Console(file=io.StringIO(), width=width, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(grid)
    lines = [line.rstrip() for line in capture.get().splitlines()]
    return "\n".join([*lines, *map(printable, remarks(count))])


def _rows(count: dict[str, Any], depth: int | None) -> Iterator[tuple[str, ...]]:
    for path, module in costly_modules(count, depth):
        yield (
            printable(module_label(path)),
            str(module["calls"] or ""),
            rounded(module["params"]),
            rounded(module["forward"]),
            rounded(module["backward"]),
            f"{module['total'] / count['total']:.1%}" if count["total"] else "",
        )

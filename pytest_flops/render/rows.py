"""The rows of a table of modules, in which equal layers share one row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from pytest_flops.common.folding import folded
from pytest_flops.common.text import printable
from pytest_flops.model.quantities import Unit, quantity_of
from pytest_flops.model.tree import join_path, module_label, parent_path
from pytest_flops.render.document import Document, ModuleData, figure_in, figure_names


class Row(NamedTuple):
    """A row stands for one or more modules, each of which has the figures of `module`."""

    label: str
    paths: list[str]
    module: ModuleData


def module_figures(count: Document) -> list[str]:
    """Return the names of the figures that some module has. Time is not split into its parts."""
    return [
        name
        for name in figure_names(count)
        if figure_in(count["modules"][""], name)
        and (name == "seconds" or quantity_of(name).unit is not Unit.NANOSECONDS)
    ]


def folded_rows(
    modules: Mapping[str, ModuleData], cells: Callable[[ModuleData], Hashable]
) -> list[Row]:
    """Give one row to the numbered modules of one class whose `cells` would read the same."""
    equal = defaultdict(list)
    for path, module in modules.items():
        equal[module["class"], cells(module)].append(path)
    row_of: dict[str, Row] = {}
    for members in equal.values():
        for label, paths in folded(members):
            text = printable(module_label(label if len(paths) > 1 else paths[0]))
            row_of |= dict.fromkeys(paths, Row(text, paths, modules[paths[0]]))

    # A first layer often differs from the others while its children do not. The rows of all
    # those layers must then come before the row that their children share.
    placed: dict[str, Row] = {}

    def place(row: Row) -> None:
        if row.paths[0] not in placed:
            for path in row.paths:
                if path and parent_path(path) in row_of:
                    place(row_of[parent_path(path)])
            placed[row.paths[0]] = row

    for path in modules:
        if row_of[path].paths[0] not in placed:
            place(row_of[path])
            # The same child of the parent's equals comes next, even if its figures differ.
            parents, name = row_of.get(parent_path(path), row_of[""]).paths, path.rpartition(".")[2]
            for twin in (join_path(parent, name) for parent in parents):
                place(row_of.get(twin, row_of[path]))
    return list(placed.values())

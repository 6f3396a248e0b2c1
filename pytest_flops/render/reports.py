"""A test run's measurements in each kind of report."""

from __future__ import annotations

import json
from collections.abc import Sequence

from pytest_flops.baseline.entry import Entry
from pytest_flops.baseline.figures import MATMUL_OF
from pytest_flops.baseline.schema import entry_data
from pytest_flops.common.text import printable
from pytest_flops.gate.difference import shown_figures
from pytest_flops.model.quantities import quantity_of
from pytest_flops.model.tree import Tree
from pytest_flops.render.changes import Result, noteworthy
from pytest_flops.render.document import Document, estimate
from pytest_flops.render.markdown import markdown
from pytest_flops.render.table import table

JSON_FORMAT = 1
_FILE_WIDTH = 100


def render(kind: str, results: Sequence[Result]) -> str:
    if kind == "term":
        return tables(results, _FILE_WIDTH)
    if kind == "json":
        data = {"format": JSON_FORMAT, "measurements": list(map(_measurement, results))}
        return json.dumps(data, indent=1) + "\n"
    if kind == "markdown":
        return markdown([result.change for result in results], results)
    from pytest_flops.render.html import page  # Only the HTML report pays for importing Jinja.

    return page(results)


def tables(results: Sequence[Result], width: int) -> str:
    blocks = []
    for change, document, *_ in results:
        depth = change.after.depth if change.after else None
        lines = [printable(change.title), table(document, depth, width)]
        if change.status == "changed":
            lines.extend(
                printable(f"{name} against the baseline: {change.described(name)}")
                for name in noteworthy(change)
                if name in {quantity_of(moved).name for moved in change.moved}
            )
        blocks.append("\n".join(lines) + "\n")
    return "\n".join(blocks)


def _measurement(result: Result) -> dict[str, object]:
    change = result.change
    return {
        "test": change.test,
        "name": change.name,
        "outcome": "failed" if result.has_failed else "passed",
        "status": change.status,
        "findings": [
            {"text": "\n".join(finding.lines()), "is_note": finding.is_note}
            for finding in result.findings
        ],
        "count": _with_aliases(result.document),
        "baseline": change.before and entry_data(change.before, fold=False),
    }


def _with_aliases(count: Document) -> dict[str, object]:
    """JSON has no lookup of its own, so a module is repeated under its path with wrappers."""
    modules = count["modules"]
    repeated = {
        alias: {**modules[path], "alias_of": path} for alias, path in count["aliases"].items()
    }
    return {**count, "modules": {**modules, **repeated}}


def properties(entry: Entry, tree: Tree, compared: str) -> dict[str, object]:
    """Return the whole model's figures, by the names that they have in JUnit XML."""
    estimates: dict[str, object] = {}
    if tree.device is not None:
        estimates = {"estimate": estimate(tree, compared), "device": tree.device.name}
        if tree.fits is not None:
            estimates["fits"] = tree.fits
        if (nanoseconds := tree.figure(tree.root, "seconds")) is not None:
            estimates |= {"seconds": nanoseconds / 1e9, "unmeasured_share": tree.unmeasured_share}
    figures = {name: entry.root[name] for name in shown_figures(entry) if name != "seconds"}
    products = {which: entry.root[MATMUL_OF[which]] for which in entry.passes}
    figures["total"] = sum(entry.root[which] for which in entry.passes)
    products["total"] = sum(products.values())
    return {**estimates, **figures, **{f"matmul.{which}": n for which, n in products.items()}}

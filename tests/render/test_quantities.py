"""Every report shows every quantity, and stays within its limits."""

import dataclasses
import json
import re

import pytest

from pytest_flops.baseline.entry import Entry
from pytest_flops.gate import ceilings
from pytest_flops.gate.budget import Budget
from pytest_flops.gate.change import Change
from pytest_flops.gate.findings import Finding
from pytest_flops.model.operation import Collective
from pytest_flops.render.changes import Result, plain
from pytest_flops.render.document import document
from pytest_flops.render.markdown import markdown
from pytest_flops.render.reports import properties, render
from pytest_flops.render.table import table
from tests.fake_engine import tree_of

PATH = "model.layers.10.self_attn.q_proj"
NAMES = """recompute trainable_params weight_bytes activation_bytes peak_bytes moved_bytes
    host_syncs matmul_by_dtype collective_bytes collectives all_gather per_device""".split()  # noqa: SIM905


def model(saved=2048, **fields):
    operation = {"moved_bytes": 7, "is_host_sync": True}
    operation["collective"] = Collective("all_gather", 1, 8, 8)
    given = {"saves": {PATH: saved}, "redoes": {PATH: 80}, "runs": {PATH: [operation]}}
    return tree_of({PATH: 800}, devices=8, **given, **fields)


def result(tree, before=None):
    change = Change("test_a.py::test_m", "model", before and Entry.of(before), Entry.of(tree))
    return Result(change, document(tree), ceilings.check(tree, Budget(), order=None), False)


@pytest.mark.parametrize("kind", ["term", "json", "markdown", "html"])
def test_each_quantity_has_its_name(kind):
    text = render(kind, [result(model())])
    assert [name for name in NAMES if name not in text] == []


@pytest.mark.parametrize("kind", ["term", "markdown", "html"])
def test_remarks_and_reasons_are_shown_once(kind):
    tree = model(remarks=["It assumed this."], unknown={"per_device": "XLA chooses."})
    text = render(kind, [result(tree)]).replace("`", "")
    assert text.count("It assumed this.") == text.count("per_device is unknown: XLA chooses.") == 1


def test_the_document_has_each_quantity_at_each_level():
    count = json.loads(json.dumps(document(model(unknown={"collectives": "XLA chooses."}))))
    for figures in (count, count["modules"]["model"], count["modules"][PATH]["own"]):
        assert (figures["activation_bytes"], figures["collectives"]) == (2048, None)
        assert figures["matmul_by_dtype"] == {"float32": 800 + 1600 + 80}
        assert figures["per_device"]["matmul"]["backward"] == (1600 + 80) // 8
    assert (count["peak_bytes"], count["peak"]["module"]) == (2048, PATH)
    assert count["peak"]["by_kind"]["activations"] == 2048
    assert count["remarks"] == ["XLA chooses."]


def test_junit_properties():
    figures = properties(Entry.of(model()), model(), "")
    assert (figures["peak_bytes"], figures["collectives.all_gather"]) == (2048, 1)
    assert (figures["per_device.forward"], figures["matmul.total"]) == (100, 2480)


@pytest.mark.parametrize(("width", "last"), [(80, "share"), (100, "activation_bytes")])
def test_the_table_takes_the_columns_that_fit(width, last):
    lines = table(document(model()), None, width).splitlines()
    assert lines[0].split()[-1] == last
    assert max(map(len, lines)) <= width
    assert any(line.startswith(f"{PATH} ") for line in lines)
    assert "2.00 KiB" in lines[2] or "activation_bytes 2.00 KiB" in "\n".join(lines)


def test_a_change_in_bytes_alone_is_explained():
    change = result(model(4096), before=model()).change
    assert "activation_bytes 2.00 KiB -> 4.00 KiB (+100.0%)" in plain([change])
    assert f"| `{PATH}` | `activation_bytes` | 2.00 KiB | 4.00 KiB |" in markdown([change])


def test_the_page_opens_on_what_grew():
    page = render("html", [result(model(4096), before=model())])
    (chosen,) = re.findall(r'id="(q\d+)" checked', page)
    assert f'<label for="{chosen}">activation_bytes</label>' in page


def test_markdown_fits_a_comment_and_keeps_what_matters_most():
    calm, grown = result(model(), before=model()), result(model(4096), before=model())
    results = [
        calm._replace(change=dataclasses.replace(calm.change, test=f"test_{'é' * 200}[{index}]"))
        for index in range(300)
    ]
    results.append(grown._replace(findings=[Finding("it grew " + "x" * 10**5)], has_failed=True))
    text = render("markdown", results)
    assert 30_000 < len(text.encode()) <= 65_536
    assert text.index("**failed**: it grew") < text.index("| `test_a.py::test_m` | changed |")
    assert "more did not fit" in text
    assert text.endswith("</details>\n")

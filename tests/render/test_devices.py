"""With a named device, every report opens with the estimates and says what bounds the time."""

import json
import re

import pytest

from pytest_flops.baseline.entry import Entry
from pytest_flops.devices import Device
from pytest_flops.gate.change import Change
from pytest_flops.gate.opening import opening
from pytest_flops.render.changes import Result, plain
from pytest_flops.render.document import document
from pytest_flops.render.markdown import markdown
from pytest_flops.render.reports import properties, render
from pytest_flops.render.table import table
from tests.fake_engine import tree_of

MS = 10**6
OPENING = "412 ms -> 468 ms on an H100; 71.0 of 80 GiB (estimates). 25% of the time rests on no"


def timed(norm=112):
    sets = {
        "": {"reserved_bytes": 71 * 2**30},
        "mlp": {"seconds.arithmetic": 290 * MS, "seconds.launches": 10 * MS},
        "norm": {"seconds.traffic": norm * MS, "slowdowns.unaligned": MS},
    }
    tree = tree_of(
        {"mlp": 900, "norm": 1},
        device=Device("h100"),
        weights={"mlp": (75, 300)},
        saves={"norm": 100},
        sets=sets,
    )
    tree.fits, tree.unmeasured_share = True, 0.25
    return tree


@pytest.fixture
def slower():
    tree = timed(168)
    before, after = Entry.of(timed()), Entry.of(tree)
    count = json.loads(json.dumps(document(tree, opening(tree, before, after))))
    return Result(Change("test_a.py::test_m", "model", before, after), count, [], False)


@pytest.mark.parametrize("kind", ["term", "json", "markdown", "html"])
def test_each_report_opens_with_the_estimates(slower, kind):
    text = " ".join(render(kind, [slower]).replace("&gt;", ">").split())
    text = text.partition("<main>")[2] or text
    assert text.index(OPENING) < text.index("forward")
    assert "slowdowns" not in text.partition('"baseline"')[0]


def test_a_diff_of_baselines_opens_with_them_too(slower):
    sentence = "estimates for h100: seconds 412 ms -> 468 ms (+13.6%), reserved_bytes 71.0 GiB"
    assert plain([slower.change]).splitlines()[1].strip() == sentence
    assert sentence in markdown([slower.change]).replace("`", "")


def test_the_document_has_seconds_as_the_report_gives_them():
    count = document(timed())
    assert (count["seconds"], count["modules"]["mlp"]["own"]["seconds"]) == (0.412, 0.3)
    assert count["seconds_by_bound"] == {"arithmetic": 0.29, "launches": 0.01, "traffic": 0.112}
    assert (count["device"], count["fits"], count["unmeasured_share"]) == ("h100", True, 0.25)


def test_without_a_device_they_are_none():
    count = document(tree_of({"mlp": 900}))
    names = "device estimate fits unmeasured_share seconds seconds_by_bound launches host_bytes"
    assert {count[name] for name in names.split()} == {None}


def test_a_step_that_does_not_fit_says_so():
    tree = timed()
    tree.fits = False
    assert "The step does not fit." in document(tree)["estimate"]


def test_junit_has_seconds_in_seconds():
    tree = timed()
    figures = properties(Entry.of(tree), tree, "")
    assert next(iter(figures.values())).startswith("412 ms on an H100")
    assert (figures["seconds"], figures["fits"], figures["forward"]) == (0.412, True, 901)


def test_the_table_says_what_bounds_each_module():
    rows = {
        line.split()[0]: line.split()[1:5] for line in table(document(timed()), 1, 80).split("\n")
    }
    assert rows["mlp"] == ["300", "ms", "72.8%", "arithmetic"]
    assert rows["norm"] == ["112", "ms", "27.2%", "traffic"]


def test_the_page_charts_time_and_stacks_memory(slower):
    page = render("html", [slower])
    (chosen,) = re.findall(r'id="(q\d+)" checked', page)
    assert f'<label for="{chosen}">seconds</label>' in page
    widths = re.findall(r'<u class="(\w+)" title="[^"]*" style="width:([\d.]+)%', page)
    assert widths == [("arithmetic", "61.97"), ("traffic", "35.90"), ("launches", "2.14")]
    (peak,) = re.findall(r'<i class="forward peak".*?</i>', page)
    layers = re.findall(r'<u class="(\w+)" style="height:([\d.]+)%', peak)
    assert layers == [("weights", "75.0"), ("activations", "25.0")]

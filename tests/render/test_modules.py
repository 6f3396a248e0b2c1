"""How reports list modules: equal layers once, names whole, and wrappers' paths too."""

import json

import pytest

from pytest_flops.baseline.entry import Entry
from pytest_flops.gate.change import Change
from pytest_flops.render.changes import Result
from pytest_flops.render.document import document
from pytest_flops.render.reports import render
from pytest_flops.render.table import screen_table, table
from tests.fake_engine import tree_of


def labels(text):
    rows = text.partition("Whole model")[0].partition("A row with")[0].splitlines()[2:]
    return [row.split()[0] for row in rows if not row.startswith(" ")]


def test_equal_layers_share_a_row_below_all_their_parents():
    sizes = {f"layers.{index}.{name}": 100 for index in range(80) for name in ("attn", "mlp")}
    count = document(tree_of(sizes | {"layers.0.attn": 50}))
    assert labels(screen_table(count)) == [
        "(model)",
        "layers",
        "layers.0",
        "layers.0.attn",
        "layers.{1..79}",
        "layers.{0..79}.mlp",
        "layers.{1..79}.attn",
    ]


def test_a_screen_holds_the_levels_that_fit():
    sizes = {f"body.layers.{index}": index + 1 for index in range(80)}
    assert labels(screen_table(document(tree_of(sizes)))) == ["(model)", "body", "body.layers"]


@pytest.mark.parametrize("width", [30, 60, 80, 100, 200])
def test_no_name_is_broken(width):
    path = "encoder.{odd}.a_rather_long_name_for_one_block.and_the_projection_inside_it"
    text = table(document(tree_of({path: 800}, saves={path: 8})), None, width)
    assert labels(text)[-1] == path
    assert f"{path}:" in text.partition("The peak")[2]


def test_wide_characters_keep_the_columns_straight():
    lines = table(document(tree_of({"注意力": 8, "plain": 8})), None, 80).splitlines()
    assert len(lines[3]) + 3 == len(lines[4])


def test_a_path_with_wrappers_finds_its_module():
    tree = tree_of({"0": 8}, aliases={"module": "", "module.0": "0"})
    count = document(tree)
    assert count["modules"]["module.0"]["forward"] == 8
    assert sum(module["own"]["forward"] for module in count["modules"].values()) == 8

    sent = json.loads(json.dumps(count))
    result = Result(Change("test_m", "model", None, Entry.of(tree)), sent, [], False)
    (measurement,) = json.loads(render("json", [result]))["measurements"]
    assert measurement["count"]["modules"]["module.0"] == {**sent["modules"]["0"], "alias_of": "0"}
    assert labels(render("term", [result]).partition("\n")[2]) == ["(model)", "0"]


def test_ten_launches_of_an_uncounted_kernel_differ_from_one():
    for calls in 1, 10:
        launches = [{"name": "kernel", "is_uncounted": True}] * calls
        count = document(tree_of({"a": 8}, runs={"a": launches}))
        assert count["modules"]["a"]["uncounted_calls"] == {"kernel": calls}
        assert f"uncounted_calls.kernel {calls}" in table(count, None, 80)

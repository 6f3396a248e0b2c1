"""A ceiling on each quantity, on both sides of its boundary."""

import pytest

from pytest_flops.model.operation import Collective
from tests.fake_engine import tree_of
from tests.gate.verdicts import limited

GATHER = {"collective": Collective("all_gather", 10, 80, 8)}
REDUCE = {"collective": Collective("all_reduce", 10, 10, 8)}


def model(**changes):
    given = {
        "params": 0,
        "devices": 8,
        "dtype": "bfloat16",
        "weights": {"a": (100, 200), "b": (50, 100, False)},
        "saves": {"a": 300},
        "redoes": {"a": 80},
        "runs": {"a": [GATHER, GATHER, REDUCE, {"moved_bytes": 900, "is_host_sync": True}]},
    }
    return tree_of({"a": 160}, **given | changes)


@pytest.mark.parametrize(
    ("name", "part", "figure"),
    [
        ("recompute", None, 80),
        ("trainable_params", None, 100),
        ("activation_bytes", None, 300),
        ("moved_bytes", None, 900),
        ("host_syncs", None, 1),
        ("collective_bytes", None, 80 + 80 + 2 * 10),
        ("collectives", None, 3),
        ("collectives", "all_gather", 2),
        ("matmul_by_dtype", "bfloat16", 160 + 320 + 80),
        ("per_device", None, 160 // 8),
        ("per_device", "total", (160 + 320 + 80) // 8),
    ],
)
@pytest.mark.parametrize("in_modules", [False, True])
def test_a_ceiling_may_be_reached(name, part, figure, in_modules):
    def verdict(amount):
        ceiling = {name: amount if part is None else {part: amount}}
        return limited(model(), **({"modules": {"a": ceiling}} if in_modules else ceiling))

    assert verdict(figure).lines == []
    over = verdict(figure - 1)
    assert over.fails
    assert over.lines[0].startswith(name)
    assert over.lines[2].startswith("a ")


def test_weights_are_listed_by_their_holders():
    assert limited(model(), weight_bytes=300).lines == []
    assert limited(model(), weight_bytes="299 B").lines[:4] == [
        "weight_bytes is 300 B, over its ceiling of 299 B (+0.3%)",
        "module weight_bytes share",
        "a 200 B 66.7%",
        "b 100 B 33.3%",
    ]


def test_a_peak_says_where_it_is_and_what_is_alive():
    assert limited(model(), peak_bytes=600).lines == []
    assert limited(model(), peak_bytes="0.5 KiB").lines[:2] == [
        "peak_bytes is 600 B, over its ceiling of 512 B (+17.2%)",
        "The peak is in the forward pass of a: weights 300 B, activations 300 B.",
    ]


def test_a_dtype_can_be_forbidden():
    assert not limited(model(), matmul_by_dtype={"float32": 0}).fails
    assert limited(model(dtype="float32"), matmul_by_dtype={float: 0}).fails


@pytest.mark.parametrize(
    "marker", [{"per_device": "1T"}, {"modules": {"a": {"collectives": {"all_gather": 9}}}}]
)
def test_a_ceiling_on_an_unknown_quantity_fails_and_says_why(marker):
    tree = model(unknown=dict.fromkeys(["per_device", "collectives"], "XLA chooses the sharding."))
    verdict = limited(tree, **marker)
    assert verdict.fails
    assert "has a ceiling, but it is unknown\nXLA chooses the sharding." in verdict.text


@pytest.mark.parametrize(
    "marker", [{"activation_bytes": "1GB"}, {"recompute": 0}, {"per_device": {"total": "1T"}}]
)
def test_a_ceiling_needs_the_backward_pass(marker):
    verdict = limited(tree_of({"a": 1}, backward=None), **marker)
    assert (verdict.fails, "the backward pass was not counted" in verdict.text) == (True, True)


def test_remarks_are_told_and_never_fail():
    unknown = dict.fromkeys(["per_device", "collectives"], "XLA chooses.")
    verdict = limited(tree_of({"a": 1}, remarks=["It assumed this."], unknown=unknown))
    assert verdict.lines == [
        "It assumed this.",
        "per_device, collectives are unknown: XLA chooses.",
    ]
    assert not verdict.fails_when_strict


WRAPPED = {"module": "", "module.a": "a", "module.a.fc": "a.fc", "module.b": "b"}


@pytest.mark.parametrize(
    ("pattern", "figure"), [("module.*.fc", 5), ("module", 12), ("module.*", 7), ("*", 7)]
)
def test_patterns_match_the_spellings_with_wrappers(pattern, figure):
    tree = tree_of({"a.fc": 5, "b": 7}, aliases=WRAPPED)
    assert not limited(tree, modules={pattern: figure}).fails
    assert "is over its ceiling" in limited(tree, modules={pattern: figure - 1}).text

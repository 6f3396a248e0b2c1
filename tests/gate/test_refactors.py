"""Harmless changes pass, the regressions that resemble them fail, and blame needs evidence."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_flops import Device, FlopsError, spec
from pytest_flops.model.operation import AttentionKernel, Collective, Work
from tests.fake_engine import tree_of
from tests.gate.verdicts import budget_of, compared, recorded, recorded_in_format_1

BODY = {"enc.body": 500, "dec.body": 500}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"enc.body": 500, "proj": 500}, {"enc.body": 500, "enc.proj": 500}),
        (BODY | {"enc.norm": 300}, BODY | {"dec.norm": 300}),
        ({"enc.0": 5, "enc.1": 7, "dec.0": 9}, {"enc.0": 5, "dec.0": 7, "dec.1": 9}),
        ({"net.0": 5, "a": 7, "b": 9}, {"net.0": 5, "net.1": 7, "net.2": 9}),
        (BODY | {"": 300}, BODY | {"dec.head": 300}),
    ],
    ids=["into a sibling", "across", "between stacks", "two into one", "out of a parent's code"],
)
def test_a_moved_layer_is_no_growth(before, after):
    assert not compared(tree_of(before), tree_of(after)).fails


def test_a_product_may_move_between_scopes_but_may_not_widen():
    def scopes(attn, mlp):
        runs = {"attn": attn, "mlp": mlp}
        return tree_of({}, runs={path: [{"work": Work(n)} for n in runs[path]] for path in runs})

    assert not compared(scopes([300, 100], [800]), scopes([300], [100, 800])).fails
    assert compared(scopes([300, 100], [800]), scopes([300], [900])).fails


@pytest.mark.parametrize(
    "after",
    [{"a": 100, "b": 200, "c.x": 50, "c.y": 70}, {"a": 200, "b": 100, "c.x": 130}],
    ids=["two widths swapped", "a layer gone and another wider"],
)
def test_a_saving_elsewhere_does_not_hide_growth(after):
    before = {"a": 200, "b": 100, "c.x": 50, "c.y": 70, "d": 90}
    verdict = compared(tree_of(before), tree_of(after))
    assert (verdict.fails, verdict.lines[0].startswith("forward matmul of")) == (True, True)


@pytest.mark.parametrize("suffix", ["", ".fc"])
def test_a_layer_may_take_the_class_of_its_siblings(suffix):
    def stack(*kinds):
        modules = {f"net.{index}": 0 for index in range(3)}
        modules |= {f"{path}{suffix}": 100 for path in modules}
        return tree_of(modules, kinds={f"net.{index}": kind for index, kind in enumerate(kinds)})

    assert not compared(stack("A", "A", "B"), stack("A", "B", "B")).fails_when_strict


@pytest.mark.parametrize("record", [recorded, recorded_in_format_1])
def test_inputs_may_come_in_any_order(record):
    tokens, mask = spec(4, 8, dtype="int8"), spec(4, 1)
    before = record(tree_of(BODY, tokens, mask))
    assert compared(before, tree_of(BODY, mask, tokens)).lines == []
    assert compared(before, tree_of(BODY, spec(4, 2), tokens)).lines == [
        "the input shapes differ from the baseline's: (4, 1) -> (4, 2)"
    ]


def test_a_new_row_for_the_optimizer_changes_nothing():
    before = tree_of(BODY, runs={"": [{"work": Work(300, 200), "moved_bytes": 50}]})
    after = tree_of(BODY, runs={"optimizer": [{"work": Work(300, 200), "moved_bytes": 50}]})
    assert compared(before, after).lines == []


@pytest.mark.parametrize(("redone", "fails"), [(3, False), (300, False), (304, True)])
def test_recomputation_from_nothing_is_judged_against_the_step(redone, fails):
    after = tree_of({"a": (10_000, 20_000 - redone)}, redoes={"a": redone})
    assert compared(tree_of({"a": 10_000}), after).fails == fails


def test_a_little_recomputation_is_no_growth_of_its_group():
    modules = {"body": 10_000, "gate": 100}
    assert not compared(tree_of(modules), tree_of(modules, redoes={"gate": 100})).fails


def test_a_real_share_of_recomputation_is_judged_by_itself():
    assert compared(*(tree_of({"a": 10_000}, redoes={"a": size}) for size in (1000, 1011))).fails


@pytest.mark.parametrize(("size", "fails"), [(104, False), (105, True)])
def test_a_few_bytes_are_judged_against_the_peak(size, fails):
    def exchanging(size):
        runs = {"a": [{"collective": Collective("broadcast", size, size, 2)}]}
        return tree_of({}, runs=runs, weights={"a": (1, 10**6)})

    assert compared(exchanging(4), exchanging(size)).fails == fails


def grown(share):
    size = round(1000 * (1 + share))
    return tree_of({}, saves={"a": size}, runs={"a": [{"moved_bytes": size}]})


@pytest.mark.parametrize(
    ("tolerance", "share", "failing"),
    [
        (None, 0.05, {"activation_bytes", "peak_bytes"}),
        ("4%", 0.05, {"activation_bytes", "peak_bytes", "moved_bytes"}),
        ({"peak_bytes": "5%"}, 0.05, {"activation_bytes"}),
        ({"moved_bytes": 0}, 0.001, {"moved_bytes"}),
        ("20% peak_bytes=2%", 0.2, {"peak_bytes"}),
        ("{'peak_bytes': '5 %', 'activation_bytes': 0.05}", 0.05, set()),
    ],
)
def test_tolerances_by_quantity(tolerance, share, failing):
    lines = compared(grown(0), grown(share), tolerance=tolerance).lines
    assert {line.split()[0] for line in lines if " grew " in line} == failing


def test_only_a_tolerance_that_names_calls_applies_to_them():
    before, after = (tree_of({}, runs={"a": [{"is_host_sync": True}] * n}) for n in (10, 11))
    assert compared(before, after, tolerance="50%").fails
    assert not compared(before, after, tolerance={"host_syncs": "10%"}).fails


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"peak_byte": "2%"}, "Did you mean 'peak_bytes'"),
        ({"peak_bytes": 5}, r"tolerance\['peak_bytes'\]=5 is ambiguous"),
        ({}, "shares by quantity"),
        ("peak_bytes=lots", "cannot be used"),
    ],
)
def test_an_unusable_tolerance_names_the_fix(given, said):
    with pytest.raises(FlopsError, match=said):
        budget_of(tolerance=given)


def launching(calls, size=8):
    kernel = {"name": "lib::scan", "operands": (spec(size),), "is_uncounted": True}
    return tree_of({"a": 100}, runs={"a": [kernel] * calls})


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (launching(1), launching(10), "is called more often"),
        (launching(0), launching(1), "is called more often"),
        (launching(1), launching(1, size=16), "gets larger operands"),
    ],
)
def test_an_allowed_operation_is_held_by_its_calls_and_bytes(before, after, said):
    marker = {"allow_uncounted": ["scan"], "track": []}
    verdict = compared(recorded(before, **marker), after, **marker)
    assert verdict.fails
    assert verdict.lines[0] == f"lib::scan, whose FLOPs are not counted, {said}"
    assert not compared(after, before, **marker).fails_when_strict
    assert not compared(recorded_in_format_1(before), after, **marker).fails_when_strict


def test_a_trade_is_said_first():
    before = tree_of({}, saves={"a": 1000}, runs={"a": [{"moved_bytes": 100}]})
    after = tree_of({}, saves={"a": 500}, runs={"a": [{"moved_bytes": 150}]})
    assert compared(before, after).lines[0] == (
        "one figure was traded for another: peak_bytes -50.0% and activation_bytes -50.0% for "
        "moved_bytes +50.0%"
    )


def test_growth_without_evidence_blames_nothing():
    verdict = compared(grown(0), grown(1))
    assert verdict.lines[0] == "the same products keep more for the backward pass in a"
    assert "look for" not in verdict.text


@pytest.mark.parametrize(
    "call", [{"is_host_sync": True}, {"collective": Collective("all_gather", 1, 8, 8)}]
)
def test_syncs_and_collectives_come_with_their_lines(call):
    old, new = ({**call, "name": "wait", "source": f"net.py:{line}"} for line in (3, 7))
    verdict = compared(
        tree_of({}, runs={"a": [old]}), tree_of({}, runs={"a": [old], "b": [new] * 2})
    )
    assert [line for line in verdict.lines if "net.py" in line] == ["2 calls at net.py:7 (wait)"]


PATHS = st.sampled_from(["", "head", "net.0", "net.1", "net.0.fc", "net.1.fc"])
SIZES = st.integers(0, 3).map(lambda n: 100 * n)
CALLS = st.sampled_from(
    [
        {"is_host_sync": True, "source": "net.py:1"},
        {"collective": Collective("all_gather", 100, 800, 8)},
        {"collective": Collective("all_reduce", 800, 800, 8)},
        {"work": Work(400), "product_dtype": "bfloat16", "moved_bytes": 70},
        {"attention": AttentionKernel("flash")},
        {"attention": AttentionKernel("math")},
        {"is_graph_entry": True},
        {"is_graph_break": True},
        {"is_uncounted": True, "operands": (spec(4),)},
    ]
)
MODELS = st.fixed_dictionaries(
    {
        "modules": st.dictionaries(PATHS, SIZES),
        "saves": st.dictionaries(PATHS, SIZES),
        "redoes": st.dictionaries(PATHS, SIZES, max_size=1),
        "runs": st.dictionaries(PATHS, st.lists(CALLS, max_size=3)),
        "libraries": st.sampled_from([{"torch": "2.7"}, {"torch": "2.8"}]),
        "reads_values": st.booleans(),
    }
)


@given(MODELS, MODELS, st.sampled_from([None, Device("h100")]), st.sampled_from([None, 0, 1]))
def test_a_model_passes_itself_and_tracking_less_never_adds_a_failure(old, new, device, depth):
    before, after = (tree_of(**model, device=device, sets={}) for model in (old, new))
    entry = recorded(before, depth=depth)
    assert compared(entry, before).lines == []
    if not compared(entry, after).fails:
        assert not compared(entry, after, track=["peak_bytes", "host_syncs"]).fails

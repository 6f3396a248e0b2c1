"""Each row of the table of excuses, on both sides of its bound."""

import dataclasses

import pytest

from pytest_flops import Device, spec
from pytest_flops.model.operation import AttentionKernel, Collective, Work
from tests.fake_engine import tree_of
from tests.gate.verdicts import compared, recorded

SYNC = {"is_host_sync": True}
OLD, NEW = ({"libraries": {"torch": version}} for version in ("2.7", "2.16"))
H100 = {"device": Device("h100")}


def sized(name, size, **more):
    given = {
        "weight_bytes": {"weights": {"a": (1, size)}},
        "activation_bytes": {"saves": {"a": size}},
        "moved_bytes": {"runs": {"a": [{"moved_bytes": size}]}},
        "collective_bytes": {"runs": {"a": [{"collective": Collective("permute", size, size, 2)}]}},
        "host_syncs": {"runs": {"a": [SYNC] * size}},
        "forward": {"other": size - 100},
        "seconds": {"sets": {"a": {"seconds.traffic": size}}, **H100},
    }
    return tree_of({"a": 100}, params=0, **given[name], **more)


@pytest.mark.parametrize(
    ("name", "was", "most"),
    [
        ("weight_bytes", 1000, 1000 + 10 + 250),
        ("activation_bytes", 1000, 1000 + 10 + 250),
        ("collective_bytes", 1000, 1000 + 10 + 250),
        ("moved_bytes", 1000, 1000 + 100 + 250),
        ("seconds", 1000, 1000 + 50 + 250),
        ("host_syncs", 0, 2),
        ("host_syncs", 100, 125),
        ("forward", 200, 200 + 2 + 200),
    ],
)
def test_an_upgrade_excuses_a_bounded_growth(name, was, most):
    before = sized(name, was, **OLD)
    excused = compared(before, sized(name, most, **NEW))
    assert (excused.fails, excused.fails_when_strict) == (False, True)
    assert "with other library versions: torch 2.7 -> 2.16" in excused.lines[0]
    beyond = compared(before, sized(name, most + 1, **NEW))
    assert beyond.fails
    assert "can be excused with other library versions" in beyond.text


def test_other_libraries_are_named_even_if_nothing_moved():
    verdict = compared(sized("forward", 100, **OLD), sized("forward", 100, **NEW))
    assert verdict.lines[0] == "The libraries differ from the baseline's: torch 2.7 -> 2.16."
    assert not verdict.fails_when_strict


@pytest.mark.parametrize(("part", "fails"), [("slowdowns.alignment", True), ("launches", False)])
def test_an_upgrade_may_add_kernels_but_no_unaligned_size(part, fails):
    before = tree_of({"a": 100}, sets={"a": {"seconds.launches": 100}}, **H100, **OLD)
    after = tree_of({"a": 100}, sets={"a": {"seconds.launches": 120, part: 20}}, **H100, **NEW)
    assert compared(before, after).fails == fails


def test_no_excuse_holds_beside_lost_checkpointing():
    before = tree_of({"a": 100}, redoes={"a": 100}, saves={"a": 1000}, **OLD)
    verdict = compared(before, tree_of({"a": 100}, saves={"a": 1100}, **NEW))
    assert (verdict.fails, "lost checkpointing" in verdict.lines[0]) == (True, True)


@pytest.mark.parametrize(
    ("was", "now", "fails"),
    [("cudnn", "efficient", False), ("flash", "efficient", True), ("cudnn", "math", True)],
)
def test_an_upgrade_may_only_take_attention_from_cudnn(was, now, fails):
    def attending(kernel, **more):
        runs = {"a": [{"attention": AttentionKernel(kernel)}] * 8}
        return tree_of({"a": 100}, runs=runs, sets={}, **H100, **more)

    assert compared(attending(was, **OLD), attending(now, **NEW)).fails == fails


@pytest.mark.parametrize(
    ("kernel", "most"), [("flash", 2 * 8 * 4), ("math", 2 * 8 * 4 + 3 * 4 * (8 * 8 + 8 * 4))]
)
def test_older_counting_rules_excuse_only_the_corrected_kernels(kernel, most):
    def attending(saves):
        operands = (spec(1, 8, 4, dtype="bfloat16"),) * 3
        runs = {"a": [{"attention": AttentionKernel(kernel), "operands": operands}]}
        tree = tree_of({"a": 100}, runs=runs, saves={"a": 1000 + saves})
        tree.framework = "torch"
        return tree

    older = dataclasses.replace(recorded(attending(0)), rules=2)
    excused = compared(older, attending(10 + most))
    assert (excused.fails, excused.fails_when_strict) == (False, True)
    assert compared(older, attending(10 + most + 1)).fails
    assert compared(attending(0), attending(11)).fails


def routed(*tokens, syncs=0, traffic=0, other=0, prefix="experts.{}"):
    runs = {"head": [{"moved_bytes": traffic, "work": Work(0, 1 + other)}, *[SYNC] * syncs]}
    for index, size in enumerate(tokens):
        calls = [{"work": Work(size), "moved_bytes": 100}, *[SYNC] * 4] if size else []
        runs.setdefault(prefix.format(index), []).extend(calls)
    return tree_of({}, runs=runs, reads_values=True)


@pytest.mark.parametrize(("name", "most"), [("syncs", 8 // 4), ("traffic", 200 // 10 + 200 // 4)])
def test_another_routing_excuses_its_busy_experts_and_a_quarter(name, most):
    before = routed(60, 30, 0)
    assert not compared(before, routed(30, 40, 20, **{name: most})).fails_when_strict
    assert compared(before, routed(30, 40, 20, **{name: most + 1})).fails


def test_experts_without_modules_may_double_a_figure():
    before = routed(60, 30, prefix="stacked")
    assert not compared(before, routed(30, 20, 20, 20, prefix="stacked")).fails_when_strict
    assert compared(before, routed(30, 20, 20, 20, syncs=1, prefix="stacked")).fails


def test_the_same_routing_or_other_products_excuse_nothing():
    assert compared(routed(90, 0), routed(90, 0, traffic=11)).fails
    assert not compared(routed(90, 0), routed(60, 30, other=40)).fails_when_strict
    assert compared(routed(90, 0), routed(90, 0, other=40)).fails
    assert compared(routed(90, 0), routed(60, 40, other=40)).fails


def cast(dtype, saves=0, traffic=0, other=0):
    """Only the product of `a` changes its dtype. It reads and writes 100 bytes."""
    runs = {
        "a": [{"work": Work(1000), "product_dtype": dtype, "moved_bytes": 100}],
        "b": [{"work": Work(9000), "moved_bytes": 900 + traffic}],
    }
    return tree_of({}, other=other, runs=runs, weights={"a": (1, 4000)}, saves={"b": 1000 + saves})


@pytest.mark.parametrize(
    ("dtype", "name", "most"),
    [
        ("bfloat16", "saves", 10 + 100),
        ("bfloat16", "traffic", 100 + 4 * 100),
        ("bfloat16", "other", 100),
        ("float8_e4m3fn", "traffic", 100 + 40 * 100),
        ("float8_e4m3fn", "other", 100 + 8 * 100),
        ("tf32", "saves", 10),
    ],
)
def test_lower_precision_excuses_the_casts_of_its_own_products(dtype, name, most):
    assert not compared(cast("float32"), cast(dtype, **{name: most})).fails_when_strict
    assert compared(cast("float32"), cast(dtype, **{name: most + 1})).fails


def test_an_untracked_dtype_still_excuses_its_casts():
    assert not compared(cast("float32"), cast("bfloat16", saves=100), track=["peak_bytes"]).fails


@pytest.mark.parametrize(("copied", "fails"), [(100 + 2 * 200, False), (501, True)])
def test_merging_layers_excuses_one_copy_of_their_results(copied, fails):
    def layers(*names, rest):
        runs = [{"work": Work(600 // len(names)), "moved_bytes": 200 // len(names)}]
        return tree_of({}, runs={**dict.fromkeys(names, runs), "": [{"moved_bytes": rest}]})

    before = layers("gate", "up", rest=800)
    assert compared(before, layers("gate_up", rest=800 + copied)).fails == fails
    assert compared(before, layers("w1", "w3", rest=800 + copied)).fails


def timed(flops=1000, runs=(), **figures):
    sets = {"a": {name.replace("_", "."): figure for name, figure in figures.items()}}
    return tree_of({"a": flops}, runs={"a": runs}, sets=sets, **H100)


def test_compiling_excuses_its_breaks_unless_the_step_is_slower():
    compiled = [{"is_graph_entry": True}, {"is_graph_break": True}]
    eager = timed(seconds_traffic=100)
    assert not compared(eager, timed(runs=compiled, seconds_traffic=80)).fails_when_strict
    assert compared(eager, timed(runs=compiled, seconds_traffic=106)).fails


def test_only_new_compilation_excuses_recomputed_products():
    def checkpointed(redone, graphs):
        runs = {"a": [{"is_graph_entry": True}] * graphs}
        return tree_of({"a": 1000}, redoes={"a": redone}, runs=runs, sets={}, **H100)

    assert not compared(checkpointed(700, graphs=0), checkpointed(1000, graphs=1)).fails
    assert compared(checkpointed(700, graphs=1), checkpointed(1000, graphs=1)).fails
    assert compared(checkpointed(700, graphs=0), checkpointed(2000, graphs=1)).fails


@pytest.mark.parametrize(("flops", "time", "fails"), [(1110, 90, 0), (1111, 90, 1), (1050, 101, 1)])
def test_padding_that_saves_time_may_add_a_tenth(flops, time, fails):
    unaligned = timed(seconds_arithmetic=100, slowdowns_alignment=30)
    assert compared(unaligned, timed(flops, seconds_arithmetic=time)).fails_when_strict == fails


@pytest.mark.parametrize(("size", "waited", "fails"), [(25, 5, 0), (25, 20, 1), (30, 5, 1)])
def test_the_same_bytes_may_go_in_more_collectives_if_that_saves_time(size, waited, fails):
    def reducing(calls, size, waited):
        runs = [{"collective": Collective("all_reduce", size, size, 8)}] * calls
        return timed(runs=runs, seconds_arithmetic=100, seconds_communication=waited)

    assert compared(reducing(1, 100, 20), reducing(4, size, waited)).fails_when_strict == fails

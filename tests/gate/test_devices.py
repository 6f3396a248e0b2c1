"""The quantities of a named device against ceilings and baselines, on trees with dictated times."""

import dataclasses

import pytest

from pytest_flops import Device, FlopsError
from pytest_flops.gate.amounts import parse_amount, spelt
from pytest_flops.model.operation import AttentionKernel, Work
from pytest_flops.model.quantities import Unit
from tests.fake_engine import tree_of
from tests.gate.verdicts import compared, limited, recorded

MS = 10**6
H100 = Device("h100")
GRAPH = {"is_graph_entry": True}


def step(*runs, ms=100, device=H100, whole=None, **more):
    """With `ms=None` the device has no estimate of time."""
    sets = {"a": {"seconds.traffic": (ms or 0) * MS}, "": whole or {}}
    tree = tree_of({"a": 100}, runs={"a": runs}, sets=sets, device=device, **more)
    if ms is None:
        tree.unknown |= dict.fromkeys(["seconds", "slowdowns"], "It was never measured.")
    return tree


@pytest.mark.parametrize("given", ["350 ms", "0.35s", 0.35, "350,000 us", "350000 µs", "3.5e8 ns"])
def test_times_as_people_type_them(given):
    assert parse_amount(given, "seconds", Unit.NANOSECONDS).value == 350 * MS


@pytest.mark.parametrize("given", ["350 m", "1 GiB", "-1 s", True])
def test_unusable_times(given):
    with pytest.raises(FlopsError, match="'350 ms'"):
        parse_amount(given, "seconds", Unit.NANOSECONDS)


def test_times_are_spelt_with_three_digits():
    times = [0, 999, 1_234, 999_600, 412_400_000, 1_234_000_000_000]
    assert [spelt("seconds", time) for time in times] == (
        ["0 ns", "999 ns", "1.23 us", "1.00 ms", "412 ms", "1230 s"]
    )


BUSY = (
    {"attention": AttentionKernel("math"), "launches": 7},
    {"is_graph_break": True, "source": "net.py:7", "reason": "a print", "launches": 0},
)


@pytest.mark.parametrize(
    ("name", "reached", "broken"),
    [
        ("seconds", "100 ms", "99 ms"),
        ("seconds", {"traffic": 0.1}, {"traffic": 0.09}),
        ("modules", {"a": {"seconds": "100 ms"}}, {"a": {"seconds": "99 ms"}}),
        ("launches", 3 + 7, 9),
        ("attention_kernels", {"math": 1, "efficient": 0}, {"math": 0}),
        ("graph_breaks", 1, 0),
        ("host_bytes", 30, 29),
        ("retained_bytes", 20, 19),
        ("reserved_bytes", 10, 9),
    ],
)
def test_each_quantity_can_have_a_ceiling(name, reached, broken):
    tree = step(*BUSY, whole={"host_bytes": 30, "retained_bytes": 20, "reserved_bytes": 10})
    assert not limited(tree, **{name: reached}).fails
    assert "over its ceiling" in limited(tree, **{name: broken}).lines[0]
    unnamed = limited(tree_of({"a": 1}), **{name: reached})
    assert (unnamed.fails, "no device is named\nName one with" in unnamed.text) == (True, True)


def test_a_ceiling_on_an_unknown_time_says_what_to_do():
    assert limited(step(ms=None), seconds="1 s").lines[:3] == [
        "seconds has a ceiling, but it is unknown",
        "It was never measured.",
        "Name a device that has an estimate, or limit moved_bytes and the FLOPs instead.",
    ]


def test_a_ceiling_is_not_judged_on_bytes_that_no_device_was_given():
    verdict = limited(tree_of({}, undivided={"peak_bytes": "Name a device."}), peak_bytes="1 TB")
    assert (verdict.fails, verdict.lines[1]) == (True, "Name a device.")


@pytest.mark.parametrize(("gibibytes", "fails"), [(60, False), (81, True)])
def test_a_step_may_be_required_to_fit(gibibytes, fails):
    tree = tree_of({"a": 1}, saves={"a": gibibytes << 30}, device=H100)
    verdict = limited(tree, fits=True)
    assert (verdict.fails, "does not fit an H100: it needs 81.0 of" in verdict.text) == (fails,) * 2
    assert not limited(tree, fits=False).fails
    assert "no device is named" in limited(tree_of({"a": 1}), fits=True).text


def test_time_may_grow_by_5_percent_and_its_proxies_only_explain_it():
    before, busier = step({"moved_bytes": 100}), [{"moved_bytes": 100}] * 3
    assert compared(before, step(*busier, ms=105, whole={"reserved_bytes": 9})).lines == []
    slower = compared(before, step(*busier, ms=106))
    assert slower.fails
    assert {
        "seconds grew 100 ms -> 106 ms (+6.0%, tolerance 5%)",
        "By what bounds it: traffic 100 ms -> 106 ms.",
        "moved_bytes grew 100 B -> 300 B (+200.0%)",
        "launches grew 4 -> 6",
    } < set(slower.lines)
    assert compared(before, step(ms=103), tolerance="2%").fails


def test_without_a_time_its_proxy_is_held():
    before, after = ({"moved_bytes": size} for size in (100, 111))
    assert compared(step(before, ms=None), step(after, ms=None)).fails
    assert compared(step(before), step(after), track=["moved_bytes"]).fails


def test_another_estimate_is_no_failure_and_the_proxy_stands_in():
    before = dataclasses.replace(recorded(step({"moved_bytes": 100})), estimate="older")
    verdict = compared(before, step({"moved_bytes": 100}, ms=300))
    assert not verdict.fails_when_strict
    assert verdict.lines[0].startswith("pytest-flops estimates time in another way")
    assert compared(before, step({"moved_bytes": 111})).fails


def test_a_refit_changes_the_recorded_estimate(monkeypatch):
    before = recorded(step())
    monkeypatch.setattr(Device, "calibration", ("other constants",))
    tree = tree_of({})
    tree.device = H100
    assert recorded(tree).estimate != before.estimate


@pytest.mark.parametrize(
    ("device", "said"),
    [
        (Device("a100"), "a100"),
        (Device("h100", memory="1 GB"), "h100, memory=1000000000"),
        (None, "no named device"),
    ],
)
def test_another_device_is_another_setting(device, said):
    verdict = compared(step(), step(device=device))
    assert verdict.fails
    assert verdict.lines == [
        f"the device differs: the baseline is for h100, and this count is for {said}"
    ]


@pytest.mark.parametrize(
    ("was", "now", "fails"),
    [
        ("flash", "efficient", True),
        ("efficient", "math", True),
        ("flash", "cudnn", False),
        ("math", "flash", False),
    ],
)
def test_only_a_slower_attention_kernel_fails(was, now, fails):
    before = step({"attention": AttentionKernel(was)})
    verdict = compared(before, step({"attention": AttentionKernel(now), "reason": "it has a mask"}))
    cause = f"attention moved from the {was} kernel to the slower {now} kernel in a: it has a mask"
    assert (verdict.fails, verdict.lines[:1]) == (fails, [cause] * fails)


def test_a_new_graph_break_fails_with_its_line():
    verdict = compared(step(GRAPH), step(GRAPH, GRAPH, BUSY[1]))
    assert verdict.fails
    assert verdict.lines[0] == "there is a new graph break at net.py:7 (a print)"
    assert not compared(step(GRAPH, GRAPH, BUSY[1]), step(GRAPH)).fails_when_strict


def test_lost_compilation_fails_and_is_not_called_lost_checkpointing():
    def counted(*runs, saves, redoes):
        tree = step(*runs, saves={"a": saves}, whole={"recompute": redoes})
        tree.framework = "torch"
        return tree

    verdict = compared(counted(GRAPH, saves=10, redoes=50), counted(saves=20, redoes=0))
    assert verdict.lines[0].startswith("the model is no longer compiled")
    assert "checkpointing" not in verdict.text
    assert compared(step(GRAPH), step()).fails


@pytest.mark.parametrize(("retained", "fails"), [(100, False), (101, True)])
def test_a_leak_fails_unless_it_is_tiny_beside_the_peak(retained, fails):
    saves = {"a": 100_000}
    verdict = compared(step(saves=saves), step(saves=saves, whole={"retained_bytes": retained}))
    assert (verdict.fails, verdict.text.startswith("memory leaks")) == (fails, fails)


def test_lost_offloading_is_named():
    verdict = compared(step(whole={"host_bytes": 900}, saves={"a": 100}), step(saves={"a": 1000}))
    assert verdict.lines[0].startswith("offloading was lost: 900 B that the host held")


def test_lost_tf32_is_a_move_to_a_wider_dtype():
    fast, exact = (step({"work": Work(900), "product_dtype": one}) for one in ("tf32", "float32"))
    assert compared(fast, exact).lines[0].startswith("products moved from tf32 to float32: TF32")
    assert not compared(exact, fast).fails_when_strict
    assert limited(fast, matmul_by_dtype={"tf32": 899}).fails

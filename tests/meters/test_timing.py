"""The estimate of time, on small traces that no framework has made."""

import collections

import pytest

from pytest_flops import Device
from pytest_flops.devices import table
from pytest_flops.devices.calibration import Calibration
from pytest_flops.meters.measure import measure
from pytest_flops.model.operation import AttentionKernel, Collective, Kernel, Operation, Phase, Work
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.quantities import BOUNDS
from pytest_flops.model.spec import Spec
from pytest_flops.model.trace import OpCall, Trace
from pytest_flops.model.tree import Tree

MS, GB = 10**6, 10**9
H100 = Device(
    "h100", bandwidth="1000 GB/s", link="100 GB/s", network="10 GB/s", host_link="50 GB/s"
)
# With these factors a kernel runs at the device's peak rates, and nothing else takes any time.
AT_PEAK = dict.fromkeys(("pointwise", "product.half", "link", "network", "host_link"), 1.0)


@pytest.fixture
def factors(monkeypatch):
    measured = dict(AT_PEAK)
    calibration = Calibration("a test", measured, collections.defaultdict(float, other=1.0))
    monkeypatch.setattr(table, "calibration_of", lambda name: calibration)
    return measured


class Step:
    def __init__(self, device=H100, framework="torch"):
        self.trace = Trace(Tree(framework, device=device))

    def block(self):
        return self.trace.existing(4, MemoryKind.INPUTS)

    def call(self, operation, path="layer", repeats=1, **fields):
        owner = self.trace.tree.node(path)
        self.trace.events.append(OpCall(operation, owner, Phase.FORWARD, repeats, **fields))
        return self

    def figures(self, path=""):
        return collections.Counter(measure(self.trace).nodes[path].whole)


def lasting(milliseconds):
    return Operation("add", moved_bytes=round(milliseconds * GB), kernel=Kernel.POINTWISE)


def product(rows, columns, depth, dtype="bfloat16"):
    *factors, result = (Spec(s, dtype) for s in ((rows, depth), (depth, columns), (rows, columns)))
    moved, work = sum(s.nbytes for s in (*factors, result)), Work(2 * rows * columns * depth)
    return Operation(
        "mm", tuple(factors), (result,), work, None, dtype, moved, kernel=Kernel.PRODUCT
    )


def exchange(kind="all_reduce", nbytes=GB, ranks=2, stride=1):
    return Operation(kind, collective=Collective(kind, nbytes, nbytes, ranks, stride))


def test_a_kernel_takes_its_bytes_or_its_flops_at_the_peak_rate(factors):
    assert Step().call(lasting(3), repeats=2).figures()["seconds.traffic"] == 6 * MS
    figures = Step().call(product(4096, 4096, 4096)).figures()
    assert figures["seconds.arithmetic"] == round(2 * 4096**3 / 989e3) == figures["seconds"]


def test_a_partly_empty_tile_costs_a_whole_one(factors):
    whole, partial = (Step().call(product(4096, n, 4096)).figures() for n in (1088, 1032))
    assert partial["seconds"] == pytest.approx(whole["seconds"], abs=1)
    assert partial["slowdowns.alignment"] == pytest.approx(whole["seconds"] * 56 / 1088, abs=1)
    assert whole["slowdowns.alignment"] == 0


def test_launches_hide_behind_a_long_kernel_until_the_host_has_to_wait(factors):
    factors["host.eager"] = 10

    def step(*between):
        made = Step().call(lasting(5))
        for operation in (*between, *[lasting(0.001)] * 100):
            made.call(operation)
        return made.figures()

    assert step()["seconds.launches"] == 10_000  # Only the first launch is waited for.
    sync = Operation("item", is_host_sync=True, kernel=Kernel.NONE, launches=0)
    assert step(sync)["seconds"] == 10_000 + 5 * MS + 100 * 10_000 + 1_000


@pytest.mark.parametrize(
    ("operation", "milliseconds"),
    [
        (exchange("all_reduce", ranks=8), 2 * 7 / 8 * 10),
        (exchange("all_gather", ranks=8), 7 / 8 * 10),
        (exchange("all_gather", ranks=16), 15 / 16 * 100 / 8),  # Eight cards share the traffic.
        (exchange("all_gather", ranks=2, stride=8), 1 / 2 * 100),
        (exchange("all_to_all", ranks=16), 8 / 16 * 100),
        (exchange("permute"), 10),
        (exchange(ranks=1), 0),
        (Operation("copy", transfer_bytes=GB), 20),
    ],
)
def test_an_exchange_takes_the_time_of_its_slowest_link(factors, operation, milliseconds):
    assert Step().call(operation).figures()["seconds.communication"] == round(milliseconds * MS)


@pytest.mark.parametrize(("lane", "beside", "waited"), [(0, 4, 10), (1, 4, 6), (1, 25, 0)])
def test_a_collective_in_a_side_lane_costs_what_no_kernel_hides(factors, lane, beside, waited):
    step = Step()
    gradient = (step.block(),)
    step.call(lasting(1), "first", writes=gradient)
    step.call(exchange(), "first", reads=gradient, writes=gradient, lane=lane)
    step.call(lasting(beside), "second").call(lasting(2), "update", reads=gradient)
    tree = measure(step.trace)
    assert tree.root.whole["seconds"] == (1 + beside + waited + 2) * MS
    assert tree.nodes["first"].own.get("seconds.communication", 0) == waited * MS


def test_the_step_ends_when_its_last_collective_does(factors):
    step = Step().call(exchange(), lane=1).call(exchange(), lane=2).call(lasting(3))
    assert step.figures()["seconds"] == 20 * MS


def test_a_kernel_in_a_side_lane_waits_without_holding_up_the_others(factors):
    step = Step()
    shard = (step.block(),)
    step.call(exchange(), writes=shard, lane=1).call(lasting(1), reads=shard, writes=shard, lane=1)
    assert step.call(lasting(30)).figures()["seconds"] == 31 * MS


def test_work_on_offloaded_blocks_waits_for_them_and_runs_at_the_speed_of_the_host(factors):
    step = Step()
    shard = step.trace.existing(GB, MemoryKind.GRADIENTS)
    shard.is_on_host = True
    update = Operation("mul", work=Work(other=1), kernel=Kernel.NONE, launches=0)
    step.call(Operation("copy", transfer_bytes=GB), writes=(shard,), lane=1)
    figures = step.call(update, writes=(shard,)).figures()
    assert figures["seconds"] == figures["slowdowns.offloading"] == (20 + 20) * MS


def test_stacked_modules_share_their_time(factors):
    step = Step()
    step.call(lasting(4), "a", sharers=(step.trace.tree.node("b"),))
    assert step.figures("b")["seconds"] == 2 * MS


def test_the_share_that_rests_on_no_measurement(factors):
    step = Step().call(lasting(3)).call(Operation("sort", moved_bytes=GB))
    assert measure(step.trace).unmeasured_share == pytest.approx(0.25)


@pytest.mark.parametrize("name", table.TABLE)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_every_device_prices_every_kernel_or_says_why_not(name, is_compiled):
    device = Device(name)
    step, graph = Step(device), object() if is_compiled else None
    details = {"groups": 1, "channels": (64, 64), "taps": 9, "is_channels_last": False}
    for dtype in ("float64", "float32", "tf32", "float16", "float8_e4m3fn", "int8", "complex64"):
        step.call(product(512, 500, 512, dtype), graph=graph)
        for kernel in Kernel:
            for work in (Work(GB), Work(other=GB)):
                attention = AttentionKernel("flash") if kernel is Kernel.ATTENTION else None
                fields = {"kernel": kernel, "details": details, "attention": attention}
                step.call(Operation("op", (), (), work, None, dtype, GB, **fields), graph=graph)
    tree = measure(step.call(exchange(ranks=512)).trace)
    if device.fitted_on is None:
        assert tree.figure(tree.root, "seconds") is None
        assert device.label in tree.unknown["seconds"]
    else:
        parts = tree.parts(tree.root, "seconds")
        assert set(parts) == set(BOUNDS)
        assert sum(parts.values()) == tree.figure(tree.root, "seconds")


@pytest.mark.parametrize("name", [name for name in table.TABLE if name != "tpu-v6e"])
def test_a_large_product_runs_somewhat_below_the_peak_rate(name):
    device = Device(name)
    tree = measure(Step(device).call(product(8192, 8192, 8192)).trace)
    rate = 2 * 8192**3 / tree.root.whole["seconds"] * 1e9
    # Consumer cards run above the clock that their peak rate is stated for.
    assert 0.5 < rate / device.flops["bfloat16"] < (1.15 if "rtx" in name else 1)
    assert tree.unmeasured_share < 0.1

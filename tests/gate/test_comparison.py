"""Each quantity against its baseline: what fails, what passes, and what the message says."""

import pytest

from pytest_flops import spec
from pytest_flops.baseline.entry import Entry
from pytest_flops.gate.change import Change
from pytest_flops.gate.comparison import unrecorded
from pytest_flops.model.operation import Collective, Work
from tests.fake_engine import tree_of
from tests.gate.verdicts import compared, recorded, recorded_in_format_1

SYNC = {"is_host_sync": True}
GATHER = {"collective": Collective("all_gather", 1, 8, 8)}
LAYERS = {"layers.0": 800, "layers.1": 800}


def model(*inputs, **changes):
    return tree_of(LAYERS, *inputs, **{"params": 0} | changes)


def with_bytes(name, size, **changes):
    given = {
        "weight_bytes": {"weights": {"layers.1": (1, size)}},
        "activation_bytes": {"saves": {"layers.1": size}},
        "peak_bytes": {"saves": {"layers.1": size}},
        "moved_bytes": {"runs": {"layers.1": [{"moved_bytes": size}]}},
        "collective_bytes": {
            "runs": {"layers.1": [{"collective": Collective("broadcast", size, size, 2)}]}
        },
    }
    return model(**given[name], **changes)


BYTES = ["weight_bytes", "activation_bytes", "peak_bytes", "moved_bytes", "collective_bytes"]


@pytest.mark.parametrize("name", BYTES)
def test_bytes_may_grow_by_the_tolerance(name):
    before, percent = with_bytes(name, 500), 10 if name == "moved_bytes" else 1
    most = 500 + 5 * percent
    assert compared(before, with_bytes(name, most), track=[name]).lines == []
    verdict = compared(before, with_bytes(name, most + 1), track=[name])
    assert verdict.fails
    assert (
        f"{name} grew 500 B -> {most + 1} B (+{percent}.2%, tolerance {percent}%)" in verdict.lines
    )
    assert "layers.1" in verdict.text


@pytest.mark.parametrize("name", BYTES)
def test_a_drop_in_bytes_is_told_and_never_fails(name):
    verdict = compared(with_bytes(name, 500), with_bytes(name, 250))
    assert not verdict.fails_when_strict
    assert f"{name} dropped 500 B -> 250 B" in verdict.text


def test_an_untracked_quantity_is_neither_recorded_nor_held():
    before, after = with_bytes("moved_bytes", 500), with_bytes("moved_bytes", 900)
    assert recorded(before, track="peak_bytes").figure("moved_bytes") is None
    assert compared(before, after, track=["peak_bytes"]).lines == []
    assert compared(before, after, track="none").lines == []
    assert compared(before, model(other=99), track=[]).fails


def test_any_new_host_sync_fails():
    before = model(runs={"layers.0": [SYNC] * 200})
    verdict = compared(before, model(runs={"layers.0": [SYNC] * 200, "layers.1": [SYNC]}))
    assert verdict.fails
    assert verdict.lines[1:] == [
        "host_syncs grew 200 -> 201",
        "module baseline now change",
        "layers.1 - 1 new",
    ]


def test_an_extra_all_gather_fails_by_name():
    before = model(runs={"layers.0": [GATHER] * 200})
    verdict = compared(before, model(runs={"layers.0": [GATHER] * 201}))
    assert verdict.fails
    assert verdict.lines[:2] == [
        "there are more all_gather calls",
        "collectives.all_gather grew 200 -> 201",
    ]


def test_replicated_work_fails_by_name():
    verdict = compared(model(devices=8), model(devices=1))
    assert verdict.fails
    assert "replicated" in verdict.lines[0]
    assert verdict.lines[1] == "per_device.forward grew 200 -> 1.60 K (+700.0%, tolerance 1%)"


def products(**flops):
    runs = [{"work": Work(size), "product_dtype": dtype} for dtype, size in flops.items()]
    return tree_of({}, runs={"head": runs})


@pytest.mark.parametrize(
    ("after", "fails"),
    [
        ({"bfloat16": 490, "float32": 510}, False),
        ({"bfloat16": 489, "float32": 511}, True),
        ({"bfloat16": 1000}, False),
        ({"float16": 500, "float32": 500}, False),
        ({"float32": 500}, False),
        ({"bfloat16": 500, "float64": 500}, True),
        ({"float8_e4m3fn": 500, "float64": 500}, True),
    ],
)
def test_only_a_shift_to_a_wider_dtype_fails(after, fails):
    verdict = compared(products(bfloat16=500, float32=500), products(**after))
    assert (verdict.fails, verdict.text.startswith("products moved from")) == (fails, fails)


def test_one_change_is_one_finding_that_leads_with_its_cause():
    def checkpointed(redoes, saves):
        return model(redoes=dict.fromkeys(LAYERS, redoes), saves=dict.fromkeys(LAYERS, saves))

    verdict = compared(checkpointed(400, 100), checkpointed(0, 500))
    assert [finding.level for finding in verdict.findings] == ["failure"]
    assert verdict.lines == [
        "recompute fell while activations grew: layers.{0..1} lost checkpointing, or its policy "
        "saves more",
        "activation_bytes grew 200 B -> 1000 B (+400.0%, tolerance 1%)",
        "module baseline now change",
        "layers.{0..1} 200 B 1000 B +400.0%",
        "peak_bytes grew 200 B -> 1000 B (+400.0%, tolerance 1%)",
        "The peak is in the forward pass of layers.1: activations 1000 B.",
        "At the same time these dropped: backward -20.0%, recompute -100.0%.",
    ]


def test_only_unfrozen_weights_are_called_unfrozen():
    before = model(weights={"a": (100, 400, False), "b": (100, 400)})
    unfrozen = compared(before, model(weights={"a": (100, 400), "b": (100, 400)}))
    assert unfrozen.lines[0].startswith("more parameters are trainable")
    assert "a - 100 new" in unfrozen.lines
    wider = compared(before, model(weights={"a": (100, 400, False), "b": (200, 800)}))
    assert (wider.fails, "unfrozen" in wider.text) == (True, False)


@pytest.mark.parametrize(("devices", "fails"), [(8, True), (1, False)])
def test_a_quantity_that_becomes_unknown_is_never_unseen(devices, fails):
    after = model(unknown={"per_device": "XLA chooses the sharding."})
    verdict = compared(model(devices=devices), after)
    assert (verdict.fails, verdict.fails_when_strict) == (fails, True)
    assert verdict.lines[0].startswith("per_device can no longer be checked")
    assert verdict.lines[1] == "XLA chooses the sharding."


def test_replaced_paths_are_a_note():
    scanned = tree_of({"layers.fc": 400, "head": 10})
    unrolled = tree_of({f"layers_{index}.fc": 100 for index in range(4)} | {"head": 10})
    verdict = compared(scanned, unrolled)
    assert verdict.lines[0] == "most module paths were replaced: layers -> layers_*"
    assert (verdict.fails, verdict.fails_when_strict) == (False, True)
    assert not compared(recorded_in_format_1(scanned), unrolled).fails_when_strict


def test_a_format_1_entry_is_held_by_what_it_has():
    before = recorded_in_format_1(model(spec(2), saves={"a": 1}))
    after = model(spec(2, dtype="int8"), saves={"a": 900}, runs={"a": [SYNC]}, dtype="float64")
    assert compared(before, after).lines == []
    assert {"activation_bytes", "host_syncs", "recompute"} < {*unrecorded(before, Entry.of(after))}
    assert Change("test", "model", before, Entry.of(after)).status == "same"
    assert compared(before, model(spec(2), other=99)).lines[0].startswith("forward grew")


def test_format_1_inputs_may_include_an_optimizers_state():
    before = recorded_in_format_1(model(spec(9, 9), spec(2)))
    assert compared(before, model(spec(2), arguments_with_state=(spec(9, 9), spec(2)))).lines == []
    assert compared(before, model(spec(3), arguments_with_state=(spec(9, 9), spec(3)))).fails


@pytest.mark.parametrize("is_still_wrapped", [True, False])
@pytest.mark.parametrize(
    ("old", "wrapper"),
    [
        ("module.{}.fc", {"module": ""}),
        ("{}._checkpoint_wrapped_module.fc", {f"{n}._checkpoint_wrapped_module": n for n in "ab"}),
        ("_fsdp_wrapped_module.{}.fc", {"_fsdp_wrapped_module": ""}),
    ],
)
def test_format_1_paths_with_wrappers_compare_as_before(old, wrapper, is_still_wrapped):
    before = recorded_in_format_1(tree_of({old.format("a"): 500, old.format("b"): 500}))
    aliases = wrapper | {old.format(name): f"{name}.fc" for name in "ab"}
    aliases |= {alias[:-3]: path[:-3] for alias, path in aliases.items() if path.endswith(".fc")}

    def now(a, b):
        return tree_of({"a.fc": a, "b.fc": b}, aliases=aliases if is_still_wrapped else {})

    assert compared(before, now(500, 500)).lines == []
    assert compared(before, now(600, 400)).lines[0].startswith("forward matmul of a.fc grew")


def test_a_users_own_attribute_named_module_is_no_wrapper():
    before = recorded_in_format_1(tree_of({"module.a": 500, "module.b": 500}))
    verdict = compared(before, tree_of({"module.a": 600, "module.b": 400}))
    assert verdict.lines[0].startswith("forward matmul of module.a grew")


def test_an_update_gives_each_change_in_percent():
    before, after = (recorded(model(saves={"a": size})) for size in (1000, 1004))
    assert Change("t", "m", before, after).summary() == "activation_bytes +0.4%, peak_bytes +0.4%"
    assert Change("t", "m", before, before).summary() == ""

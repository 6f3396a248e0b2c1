"""Entries of large models stay small, and still say where a change is."""

import difflib
import random

from pytest_flops.baseline import codec
from pytest_flops.baseline.entry import Entry
from tests.fake_engine import tree_of
from tests.gate.verdicts import KEY, compared

ATTENTION = [f"self_attn.{name}_proj" for name in "qkvo"]
MLP = ["gate_proj", "up_proj", "down_proj", "act_fn"]
UNIT = 10**12 + 1


def model(flops):
    return tree_of(
        flops,
        weights=dict.fromkeys(flops, (UNIT, 2 * UNIT)),
        saves=flops,
        runs={path: [{"moved_bytes": 3 * size}] for path, size in flops.items()},
    )


def text_of(tree):
    return codec.encode({KEY: Entry.of(tree)}).decode()


def test_equal_layers_take_one_line_each_and_a_change_takes_few():
    names = [*ATTENTION, *(f"mlp.{name}" for name in MLP), "input_norm", "post_norm"]
    flops = {f"model.layers.{index}.{name}": UNIT for index in range(126) for name in names}
    before = text_of(model(flops)).splitlines()
    after = text_of(model(flops | {"model.layers.70.mlp.up_proj": 2 * UNIT})).splitlines()
    assert len(before) < 60
    assert any('"model.layers.{0..69,71..125}.mlp.up_proj"' in line for line in after)
    assert sum(line.startswith("+ ") for line in difflib.ndiff(before, after)) < 20


def experts(seed, up=1):
    """Each layer sends the same number of tokens, to other experts."""
    flops, rng = {}, random.Random(seed)
    for layer in range(20):
        tokens = [1 + index for index in range(32)]
        rng.shuffle(tokens)
        for index, count in enumerate(tokens):
            for name in MLP:
                scale = up if name == "up_proj" else 1
                flops[f"layers.{layer}.experts.{index}.{name}"] = count * UNIT * scale
    return model(flops)


def test_routed_experts_are_recorded_as_their_sum():
    before = experts(seed=0)
    text = text_of(before)
    assert '"layers.*.experts.*.up_proj": {"class": "Layer", "sum_of": 640' in text
    assert len(text) < 10_000
    assert compared(before, experts(seed=1)).lines == []
    rows = compared(before, experts(seed=1, up=2)).lines[2:4]
    assert rows[0] == "layers.*.experts.*.up_proj 10.6 P 21.1 P +100.0%"
    assert rows[1].startswith("backward grew")

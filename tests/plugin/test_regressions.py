"""The default gate on real models: regressions fail by their cause, and harmless changes pass."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

WIDER = "products moved from bfloat16 to float32"
KEEPS_MORE = "the same products keep more for the backward pass: look for "
RECOMPUTED = "more of the forward pass is recomputed"
WAITS = "the host waits for the device more often"
LOST = "recompute fell while activations grew: {} lost checkpointing"
# How the message starts, a quantity that it says has grown, and a module in its first table.
REGRESSIONS = {
    "torch[float32]": (WIDER, "weight_bytes", "head"),
    "torch[lost_autocast]": (WIDER, "activation_bytes", "head"),
    "torch[lost_checkpointing]": (
        LOST.format("layers.{0..2}"),
        "activation_bytes",
        "layers.{0..2}.attn",
    ),
    "torch[more_recomputation]": (RECOMPUTED, "recompute", "layers.{0..2}.attn.qkv"),
    "torch[eager_attention]": (
        KEEPS_MORE + "unfused attention",
        "activation_bytes",
        "layers.{0..2}.attn",
    ),
    "torch[math_attention]": (
        KEEPS_MORE + "unfused attention",
        "activation_bytes",
        "layers.{0..2}.attn",
    ),
    "torch[upcast_logits]": (KEEPS_MORE + "an upcast to float32", "activation_bytes", "head"),
    "torch[copied_cache]": (
        "the same products come with more memory traffic: look for a copy in layers.{0..2}.attn",
        "moved_bytes",
        "layers.{0..2}.attn",
    ),
    "torch[new_sync]": (WAITS, "host_syncs", "layers.{0..2}"),
    "torch[unfrozen]": ("more parameters are trainable", "trainable_params", "embed"),
    "torch[larger_activation]": (
        "the same products keep more for the backward pass in layers.{0..2}\n",
        "activation_bytes",
        "layers.{0..2}",
    ),
    "torch[written_out_attention]": (
        "unfused attention has replaced the flash kernel in layers.{0..2}.attn",
        "seconds",
        "layers.{0..2}.attn",
    ),
    "torch[mask]": (
        "attention moved from the flash kernel to the slower efficient kernel",
        "attention_kernels.efficient",
        "layers.{0..2}.attn",
    ),
    "torch[unaligned]": ("products in head have a size that is no longer", "seconds", "head"),
    "torch[leak]": ("memory leaks: each step retains 128 MiB more", "retained_bytes", None),
    "torch[graph_break]": ("there is a new graph break at ", "graph_breaks", None),
    "torch[lost_compilation]": ("the model is no longer compiled", "seconds", None),
    "jax[float32]": (WIDER, "weight_bytes", "head.Dense_0"),
    "jax[lost_checkpointing]": (
        LOST.format("layers_{0..2}"),
        "activation_bytes",
        "layers_{0..2}.attn",
    ),
    "jax[saves_everything]": (
        LOST.format("layers_{0..2}"),
        "activation_bytes",
        "layers_{0..2}.attn",
    ),
    "jax[more_recomputation]": (RECOMPUTED, "recompute", "layers_{0..2}.up"),
    "jax[upcast_logits]": (KEEPS_MORE + "an upcast to float32", "activation_bytes", "head"),
    "jax[new_sync]": (WAITS, "host_syncs", "layers_{0..2}"),
}
HARMLESS = [
    "torch[real_weights]",
    "torch[renumbered]",
    "torch[reshape]",
    "torch[jit]",
    "torch[lower_precision]",
    "torch[autocast]",
    "torch[fused_attention]",
    "torch[other_routing]",
    "torch[compilation]",
    "torch[padding]",
    "jax[renumbered]",
    "jax[jit]",
    "jax[lower_precision]",
]


def measured_after_changes(project, monkeypatch, framework):
    """Records every model, changes it, and gives each one's measurement from the second run."""
    source = Path(__file__).with_name("changes") / f"{framework}_changes.py"
    project.write(source.read_text())
    monkeypatch.setenv("CHANGED", "0")
    assert project.spawn("--noconftest", "--flops-update-baseline").ret == 0
    monkeypatch.setenv("CHANGED", "1")
    project.spawn("--noconftest", "--flops-report=json")
    measurements = json.loads((project.path / "flops-report.json").read_text())["measurements"]
    return {found["test"].partition("::test_")[2]: found for found in measurements}


@pytest.mark.parametrize(("framework", "package"), [("torch", "torch"), ("jax", "flax")])
def test_the_default_gate(project, monkeypatch, framework, package):
    if find_spec(package) is None:
        pytest.skip(f"needs {package}")
    measured = measured_after_changes(project, monkeypatch, framework)
    assert measured.keys() == {name for name in [*REGRESSIONS, *HARMLESS] if framework in name}
    for change, found in measured.items():
        failures = [finding["text"] for finding in found["findings"] if not finding["is_note"]]
        if change in HARMLESS:
            assert (found["outcome"], failures) == ("passed", []), change
            continue
        cause, quantity, module = REGRESSIONS[change]
        assert (found["outcome"], len(failures)) == ("failed", 1), change
        assert failures[0].startswith(cause), change
        assert f"\n{quantity} grew " in failures[0], change
        if quantity in ("graph_breaks", "host_syncs"):
            assert "test_a.py:" in failures[0], change
        if module is not None:
            assert f"\n  {module} " in failures[0], change
            assert failures[0].count("\n  module ") == 1, change

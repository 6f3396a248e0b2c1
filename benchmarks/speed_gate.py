"""What the plugin adds to a test run, from pytest's start to its exit."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import growth, seconds

MEASURING = """
import pytest, torch
from pytest_flops import spec
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))

@pytest.mark.parametrize("rows", range(1, {tests} + 1))
def test_model(flops, rows):
    flops(model, spec(rows, 8))
"""
PLAIN = """
import pytest

@pytest.mark.parametrize("number", range(2000))
def test_plain(number):
    assert number >= 0
"""
PLUGIN = "-p", "pytest_flops.plugin"


def run(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""}
    return seconds(
        lambda: subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
    )


def record_and_check(tests):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_many.py").write_text(MEASURING.format(tests=tests))
        return run(folder, *PLUGIN, "--flops-update-baseline") + run(folder, *PLUGIN)


def many_measurements():
    record_and_check(1)
    # Less a run of one test, so that importing PyTorch does not flatter the ratio.
    start, few, many = map(record_and_check, (1, 200, 2000))
    case = "measurements in one file, recorded and checked: 200 and 2,000"
    return [growth(case, few - start, many - start)]


def unused_plugin():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_plain.py").write_text(PLAIN)
        pairs = [(run(folder, *PLUGIN), run(folder)) for _ in range(15)]
    loaded, without = map(min, zip(*pairs, strict=True))
    case, ratio = "2,000 trivial tests that do not use it", f"{loaded / without - 1:+.1%}"
    return [[case, f"{loaded:.2f} s", f"no plugin: {without:.2f} s", ratio, "under 5%"]]

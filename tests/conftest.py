"""Tests that need a framework are left out where it is not installed."""

import importlib.util
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.project", "tests.engines.torch.reference")
from tests.project import Project  # noqa: E402

# For meshes. JAX reads it when it first computes something.
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

_NEEDS = {
    "engines/torch": ["torch"],
    "engines/torch/test_zoo_hugging_face.py": ["transformers", "peft"],
    "engines/torch/test_zoo_vision.py": ["timm", "torchvision"],
    "engines/jax": ["flax"],
    "engines/jax/test_equinox.py": ["equinox"],
    "engines/jax/test_keras.py": ["keras"],
    "engines/test_keras.py": ["keras", "torch", "flax"],
    "engines/test_parity.py": ["torch", "flax"],
    "test_manual.py": ["torch", "flax"],
}
collect_ignore = [
    path for path, packages in _NEEDS.items() if not all(map(importlib.util.find_spec, packages))
]


@pytest.fixture(autouse=True)
def same_output_everywhere(monkeypatch):
    """On CI, pytest repeats each failure in its summary, and may be told to use colour."""
    for name in ("CI", "BUILD_NUMBER", "FORCE_COLOR", "PY_COLORS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("COLUMNS", "80")
    # A test file that is rewritten within a second, at the same size, would run from its cache.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return Project(pytester)

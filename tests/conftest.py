"""Tests that need a framework are left out where it is not installed."""

import importlib.util

from hypothesis import HealthCheck, settings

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
    "engines/test_parity.py": ["torch", "flax"],
}
collect_ignore = [
    path for path, packages in _NEEDS.items() if not all(map(importlib.util.find_spec, packages))
]

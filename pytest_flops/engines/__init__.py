"""One engine for each framework, and the choice between them.

An engine has `count(model, args, kwargs, options) -> Tree`, and `ambient_state()` for counting
again later under the same framework settings.
"""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from pytest_flops.core.errors import ArgumentError, FlopsError
from pytest_flops.engines.recognition import FRAMEWORK_OF_PACKAGE, framework_of, infer

_EXTRAS = {"torch": "torch", "jax": "flax"}
# The lower bounds of pyproject.toml's extras, which a user's own install may not meet.
OLDEST = {"torch": (2, 13), "jax": (0, 10), "flax": (0, 12, 8)}


@contextlib.contextmanager
def keeping_imports() -> Iterator[None]:
    """`pytester` unloads what a run imported, and parts of PyTorch cannot be imported twice."""
    # Kept on torch itself, since this module may be unloaded too.
    kept = getattr(sys.modules.get("torch"), "__dict__", {}).setdefault("_pytest_flops_imports", {})
    for name, module in kept.items():
        sys.modules.setdefault(name, module)
    before = set(sys.modules)
    try:
        yield
    finally:
        new = (name for name in sys.modules.keys() - before if name.startswith("torch."))
        kept.update((name, sys.modules[name]) for name in new)


def choose(model: Any, arguments: Any, framework: str | None) -> Any:
    if isinstance(model, type):
        raise ArgumentError(
            f"{model.__name__} is a class. Count an instance of it: {model.__name__}(...)."
        )
    if not callable(model) and framework_of(model) is None:
        raise ArgumentError(
            f"An object of type {type(model).__name__} is no model. The first argument is a "
            "PyTorch, Flax or Equinox module, a method of one, or a function; its inputs follow."
        )
    return _load(framework or infer(model, arguments))


def choose_for_watch(model: Any) -> Any:
    if framework_of(model) == "jax":
        raise ArgumentError(
            "watch is for PyTorch. In JAX, count the step itself: count(step, state, batch)."
        )
    if model is not None and not callable(model):
        raise ArgumentError(
            f"An object of type {type(model).__name__} is no model. Give watch the "
            "torch.nn.Module whose modules the report should list."
        )
    return _load("torch")


def _load(framework: str) -> Any:
    install = f"Install pytest-flops with its `{_EXTRAS[framework]}` extra"
    try:
        importlib.import_module(framework)
    except ImportError as error:
        raise FlopsError(
            f"This count needs {framework}, which cannot be imported ({error}). {install}, or "
            f"run: pip install {framework}"
        ) from error
    for package, oldest in OLDEST.items():
        version = getattr(sys.modules.get(package), "__version__", None)
        if FRAMEWORK_OF_PACKAGE[package] == framework and version and _numbers(version) < oldest:
            wanted = f"{package}>={'.'.join(map(str, oldest))}"
            raise FlopsError(
                f"pytest-flops needs {wanted}, and {version} is installed. "
                f"Run: pip install --upgrade '{wanted}'"
            )
    return importlib.import_module(f"pytest_flops.engines.{framework}")


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", str(version))[:3]))

"""Choosing the engine for a model, and importing it."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterable

from packaging.version import Version

from pytest_flops.common.errors import ArgumentError, FlopsError
from pytest_flops.devices import Device
from pytest_flops.engines.protocol import Engine, WatchingEngine
from pytest_flops.engines.recognition import FRAMEWORK_OF_PACKAGE, framework_of, infer
from pytest_flops.model.options import Options

_EXTRAS = {"torch": "torch", "jax": "flax"}
# These are the lower bounds of pyproject.toml's extras, which a user's own install may not meet.
OLDEST = {"torch": "2.7", "jax": "0.7.2", "flax": "0.11.2"}
_JAX_OPTIONS = ("mutable", "trainable", "axes", "partition")


def choose(model: object, arguments: object, options: Options) -> Engine:
    if isinstance(model, type):
        raise ArgumentError(
            f"{model.__name__} is a class. Count an instance of it: {model.__name__}(...)."
        )
    if not callable(model) and framework_of(model) is None:
        raise ArgumentError(
            f"An object of type {type(model).__name__} is no model. The first argument is a "
            "PyTorch, Flax, Equinox, Haiku or Keras model, a method of one, or a function; its "
            "inputs follow."
        )
    for option in options.given(("loss", "input_grads", "trainable")) if options.step else ():
        raise ArgumentError(
            f"With step=True the function takes its own gradient, so {option}= has no meaning. "
            "Leave one of them out."
        )
    if (options.framework or infer(model, arguments)) == "torch":
        return _torch(options)
    require("jax")
    from pytest_flops.engines import jax

    return jax


def choose_for_watch(model: object, options: Options) -> WatchingEngine:
    if framework_of(model) == "jax":
        raise ArgumentError(
            "watch is for PyTorch. In JAX, count the step itself: "
            "count.using(step=True)(step, state, batch)."
        )
    if model is not None and not callable(model) and not hasattr(model, "__dict__"):
        raise ArgumentError(
            f"An object of type {type(model).__name__} is no model. Give watch the "
            "torch.nn.Module whose modules the report should list, or an object that holds it."
        )
    return _torch(options)


def _torch(options: Options) -> WatchingEngine:
    for option in options.given(_JAX_OPTIONS):
        raise ArgumentError(
            f"{option}= is for JAX, and this is a PyTorch model. Leave it out. In PyTorch, "
            "requires_grad_(False) freezes weights."
        )
    if (device := options.named_device) is not None and device.platform != "cuda":
        raise ArgumentError(
            f"This is a PyTorch model, and the {device.label} can be counted only for JAX. Name a "
            "GPU, as in .using(device='h100'), or count for no device with .using(device='cpu')."
        )
    require("torch")
    from pytest_flops.engines import torch

    return torch


def fake_device(
    framework: str, device: Device, count: int | None
) -> contextlib.AbstractContextManager[None]:
    """Return the block in which a framework that has been imported sees the device."""
    try:
        require(framework)
    except FlopsError:  # The project may count only the other one. A count of this one says why.
        return contextlib.nullcontext()
    if framework == "jax":
        from pytest_flops.engines import jax

        return jax.fake_device(device, count)
    from pytest_flops.engines.torch.cuda.fake_device import fake_gpu

    return fake_gpu(device, count or 1) if device.platform == "cuda" else contextlib.nullcontext()


def stand_ins(names: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    require("torch")
    from pytest_flops.engines.torch.kernels import stand_ins as packages

    return packages.stand_ins(names)


def require(framework: str) -> None:
    try:
        importlib.import_module(framework)
    except ImportError as error:
        raise FlopsError(
            f"This count needs {framework}, which cannot be imported ({error}). Install "
            f"pytest-flops with its `{_EXTRAS[framework]}` extra, or run: pip install {framework}"
        ) from error
    for package, oldest in OLDEST.items():
        version = getattr(sys.modules.get(package), "__version__", None)
        if FRAMEWORK_OF_PACKAGE[package] != framework or not version:
            continue
        if Version(str(version)).release < Version(oldest).release:
            raise FlopsError(
                f"pytest-flops needs {package}>={oldest}, and {version} is installed. "
                f"Run: pip install --upgrade '{package}>={oldest}'"
            )

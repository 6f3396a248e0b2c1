"""What Dynamo sees while it traces: PyTorch without our patches, and a model on a GPU."""

from __future__ import annotations

import contextlib
import os
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

import pytest_flops.common
from pytest_flops.engines.shared.patching import Function, Patches, wrapped
from pytest_flops.engines.torch import activity
from pytest_flops.engines.torch.abstract.weightless import Weightless
from pytest_flops.engines.torch.compiled import compat
from pytest_flops.engines.torch.cuda import runtime
from pytest_flops.engines.torch.forms import CPU
from pytest_flops.engines.torch.intercept import optimizers
from pytest_flops.engines.torch.intercept.wiring import Wiring

OUR_FOLDER = os.path.dirname(os.path.dirname(pytest_flops.common.__file__)) + os.sep
_TRITON_FOLDER = os.path.join(os.sep, "triton", "runtime", "")
# The stand-ins for flash-attn only call a custom operator, as the real package does.
_TRACEABLE = tuple(os.path.join("kernels", name) for name in ("stand_ins.py", "flash_interface.py"))
_AUTOCAST_QUESTIONS = ("is_autocast_enabled", "get_autocast_dtype", "get_autocast_gpu_dtype")
# PyTorch's own code knows the GPU as the CPU, except where it casts for CUDA's autocast, and where
# it would refuse a scan that only a GPU can run.
_TOLD = ("torch.amp.", "torch._higher_order_ops.associative_scan")
# The compiled model needs these patches too, since they make up for the missing GPU.
_KEPT = (
    *_AUTOCAST_QUESTIONS,
    "set_autocast_enabled",
    "set_autocast_dtype",
    "clear_autocast_cache",
    "_validate_device",
)


class Tracing:
    """Sets the process up for Dynamo, and puts the count back afterwards."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._context = wiring.context
        self.is_active = False
        self.has_refused = False  # The frame calls something that only the count can follow.
        # A module with a declared cost must be called, so its `forward` is one of our functions.
        self._declared = {
            cls: wrapped(cls.forward, _call)
            for cls in {type(module) for module in wiring.modules.modules}
            if self._context.rules.for_module(cls, cls is type(wiring.model)) is not None
        }
        self._functions = [
            rule.target for rule in self._context.rules.classes(torch.autograd.Function)
        ]

    @contextlib.contextmanager
    def unpatched(self) -> Iterator[None]:
        """Lift the count's patches and modes, which Dynamo would take for the model's code."""
        with compat.modes_hidden(_is_ours), Patches() as lifted:
            lifted.enter_context(self._wiring.patches.lifted(self._is_kept))
            for cls, forward in self._declared.items():
                lifted.set(cls, "forward", forward)
            # Leaving the emulated CUDA's autocast changes this, and the compiler checks it.
            lifted.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
            torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
            yield

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The block converts one frame."""
        self.has_refused = False
        with self.unpatched(), Patches() as patches:
            patches.set(self, "is_active", True)
            patches.enter_context(warnings.catch_warnings())
            # Inductor imports parts of PyTorch that are deprecated, and that no model asked for.
            warnings.simplefilter("ignore", DeprecationWarning)
            patches.enter_context(self._context.meters.ownership.changed(muted=True))
            compat.accept_as_plain_tensor(patches, Weightless)
            compat.guard_as_plain_tensor(patches, Weightless)
            compat.on_module(patches, self._adopt)
            compat.refuse_inlining(patches, self._is_refused)
            if self._context.settings.device.type != "cuda":
                compat.report_device(patches, torch.device("cuda", 0), _is_told_of_gpu)
                compat.on_node(patches, _run_on_cpu)
                compat.infer_as_on_gpu(patches)
                compat.fold_gpu_answers(patches, runtime.Properties)
            for question in (getattr(torch, name) for name in _AUTOCAST_QUESTIONS):
                if isinstance(question, types.FunctionType):
                    compat.treat_as_constant(question)
            yield

    def _is_kept(self, owner: object, name: str) -> bool:
        return name in _KEPT or owner is torch.autocast or owner in self._functions

    def _adopt(self, module: torch.nn.Module) -> None:
        """A module that only a function knows gets its substitutes when it is first met."""
        if id(module) not in self._wiring.modules.nodes:
            with activity.paused():
                if not isinstance(self._wiring.model, torch.nn.Module):
                    self._wiring.modules.add_unlisted(module)
                self._context.substitutes.adopt(module, module.modules())

    def _is_refused(self, code: types.CodeType) -> bool:
        is_ours = code.co_filename.startswith(OUR_FOLDER) and code.co_name != "<lambda>"
        is_ours = is_ours and not code.co_filename.endswith(_TRACEABLE)
        if not (is_ours or _TRITON_FOLDER in code.co_filename):
            return False
        self.has_refused = True
        if code.co_filename != optimizers.__file__:  # Our hooks only come around a whole step.
            self._context.meters.tree.remark(
                "Compiled code calls a Triton kernel, or something with a declared cost. That call "
                "was counted between two graphs, so the compiler may save or fuse a little more."
            )
        return True


def _call(original: Function, /, *args: object, **kwargs: object) -> object:
    return original(*args, **kwargs)


def _is_ours(item: object) -> bool:
    return str(getattr(item, "__module__", "")).startswith("pytest_flops.")


def _is_told_of_gpu(variables: Mapping[str, object]) -> bool:
    module = str(variables.get("__name__"))
    return module.partition(".")[0] != "torch" or module.startswith(_TOLD)


def _run_on_cpu(
    original: Function, tracer: object, node: Node, args: Any, kwargs: Any, module: object
) -> object:
    """Rewrite a node that names the GPU, since autograd refuses a device that is not there."""
    if node.op == "call_method" and node.target in ("cuda", "pin_memory"):
        node.target, node.args, node.kwargs, args, kwargs = "cpu", node.args[:1], {}, args[:1], {}
    elif node.target == "to" or "device" in kwargs:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _as_cpu)
        args, kwargs = map_aggregate((args, kwargs), _as_cpu)
    return original(tracer, node, args, kwargs, module)


def _as_cpu(value: Any) -> Any:
    is_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return CPU if is_gpu else value

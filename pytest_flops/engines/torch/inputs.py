"""Putting stand-ins in place of a model's tensors and arguments, and the originals back."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from pytest_flops.common.errors import ArgumentError, did_you_mean
from pytest_flops.engines.shared.snapshot import Snapshot
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.rules.registry import is_inexact, is_plain
from pytest_flops.engines.torch.weightless import Form, Weightless
from pytest_flops.model.options import Options
from pytest_flops.model.spec import Spec

_REPLACEABLE = (torch.Tensor, torch.nn.Parameter, Weightless)


def dtype_of(spec: Spec) -> torch.dtype:
    dtype = getattr(torch, spec.dtype, None)
    if not isinstance(dtype, torch.dtype):
        names = [name for name, item in vars(torch).items() if isinstance(item, torch.dtype)]
        raise ArgumentError(
            f"PyTorch has no dtype {spec.dtype!r}.{did_you_mean(spec.dtype, names)} "
            "Use a name such as 'float32', 'bfloat16', 'int64' or 'bool'."
        )
    return dtype


class Inputs:
    """The model works on aliases and stand-ins, so it cannot attach anything to the originals."""

    def __init__(self, options: Options, limit: float, device: torch.device) -> None:
        """Weights stay real only if there is no `limit` on the bytes of a real tensor."""
        self._options = options
        self._limit = limit
        self._device = device
        self._snapshot = Snapshot((torch.Tensor, Spec), self._swap)
        self._swapped: dict[int, tuple[Any, Any]] = {}
        self._scripted: list[tuple[Any, str, torch.Tensor]] = []
        self._arguments: list[torch.Tensor] | None = None
        self.change_checks: dict[str, Callable[[], bool]] = {}
        self.has_specs = False
        self.has_abstract = False

    def adopt(self, model: Any) -> None:
        if model in self._snapshot:
            return
        with compat.modes_paused(), torch.inference_mode(False):
            self._snapshot.add(model)
            for module in model.modules() if isinstance(model, torch.nn.Module) else ():
                if isinstance(module, torch.jit.ScriptModule):
                    for table, name, tensor in compat.scripted_state(module):
                        self._scripted.append((table, name, tensor))
                        table[name] = self._swap(tensor)

    def argument(self, label: str, value: Any) -> Any:
        if isinstance(value, torch.nn.Module):
            self.adopt(value)
            return value
        tensors: list[torch.Tensor] = []
        self._arguments = tensors
        try:
            with torch.inference_mode(False):
                value, has_changed = self._snapshot.watcher(value)
        finally:
            self._arguments = None
        writes = list(map(compat.write_count, tensors))
        self.change_checks[label] = lambda: (
            has_changed() or writes != list(map(compat.write_count, tensors))
        )
        return value

    def restore(self) -> None:
        for table, name, tensor in reversed(self._scripted):
            table[name] = tensor
        self._snapshot.restore()

    def _swap(self, original: Any) -> Any:
        if id(original) not in self._swapped:
            self._swapped[id(original)] = original, self._replacement(original)
        replacement = self._swapped[id(original)][1]
        if self._arguments is not None and isinstance(replacement, torch.Tensor):
            self._arguments.append(replacement)
        return replacement

    def _replacement(self, original: Any) -> Any:
        is_argument = self._arguments is not None
        if isinstance(original, Spec):
            if not is_argument:
                return original
            tensor, needs_gradient = self._filled(original), False
        elif is_lazy(original):
            lazy: Any = type(original)
            return lazy(original.requires_grad, original.device, original.dtype)
        elif type(original) in _REPLACEABLE and not original.is_nested:
            tensor, needs_gradient = self._twin(original), original.requires_grad
        else:
            return original  # a subclass's own behaviour matters more than our isolation
        if is_argument and not isinstance(original, torch.nn.Parameter):
            wanted = self._options.input_grads and is_inexact(tensor)
            return as_input(tensor) if needs_gradient or wanted else tensor
        return tensor.requires_grad_(needs_gradient)

    def _twin(self, original: torch.Tensor) -> torch.Tensor:
        is_weight = isinstance(original, torch.nn.Parameter)
        is_abstract = original.is_meta or isinstance(original, Weightless)
        self.has_abstract |= is_abstract
        twin: torch.Tensor
        if is_plain(original) and (is_abstract or (is_weight and self._limit < math.inf)):
            twin = Form.of(original).tensor()
            if is_weight:
                compat.mark_as_parameter(twin)
        elif is_weight:
            twin = torch.nn.Parameter(original.data, requires_grad=False)
        else:
            twin = original.clone() if original.is_inference() else original.data
        twin.__dict__.update(original.__dict__ | twin.__dict__)
        return twin

    def _filled(self, spec: Spec) -> torch.Tensor:
        self.has_specs = True
        spec, dtype = spec.sized(self._options.dims), dtype_of(spec)
        if spec.size * dtype.itemsize > self._limit:
            return Form.dense(spec.shape, dtype, self._device, deferred=True).tensor()
        return torch.full(spec.shape, spec.fill, dtype=dtype, device=self._device)


def as_input(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that asks for a gradient and, unlike a leaf, may be changed in place."""
    with torch.enable_grad():
        return _PassThrough.apply(torch.empty(0, requires_grad=True), [tensor])  # type: ignore[no-any-return, no-untyped-call]


class _PassThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        return hidden[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[None, None]:
        return None, None

"""Putting substitutes in place of a model's tensors and arguments, and the originals back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import cast

import torch
from torch.nn.parameter import is_lazy

from pytest_flops.common.errors import ArgumentError, did_you_mean
from pytest_flops.engines.shared.snapshot import Snapshot
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.abstract.values import Values, is_abstract
from pytest_flops.engines.torch.abstract.weightless import Weightless, weightless
from pytest_flops.engines.torch.forms import Form, stored_tensors
from pytest_flops.engines.torch.memory.allocations import Storage
from pytest_flops.engines.torch.memory.storages import Storages
from pytest_flops.engines.torch.rules.registry import is_inexact, is_plain
from pytest_flops.engines.torch.settings import Settings
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.spec import Spec

_REPLACEABLE = (torch.Tensor, torch.nn.Parameter, Weightless, compat.FakeTensor)


def dtype_of(spec: Spec) -> torch.dtype:
    dtype = getattr(torch, spec.dtype, None)
    if not isinstance(dtype, torch.dtype):
        names = [name for name, item in vars(torch).items() if isinstance(item, torch.dtype)]
        raise ArgumentError(
            f"PyTorch has no dtype {spec.dtype!r}.{did_you_mean(spec.dtype, names)} "
            "Use a name such as 'float32', 'bfloat16', 'int64' or 'bool'."
        )
    return dtype


class Substitutes:
    """The model works on aliases and stand-ins, so it cannot attach anything to the originals."""

    def __init__(self, settings: Settings, storages: Storages, values: Values) -> None:
        self._settings = settings
        self._storages = storages
        self._values = values
        self._snapshot = Snapshot(
            (torch.Tensor, Spec), self._swap, torch.nn.Parameter, compat.fsdp_state_classes()
        )
        self._swapped: dict[int, tuple[object, object]] = {}
        self._on_weight: Callable[[torch.Tensor, torch.Tensor], None] = lambda original, twin: None
        self._adopted: set[int] = set()
        self._parameter_memory: set[int] = set()
        self._undo: list[Callable[[], None]] = []
        self._arguments: list[torch.Tensor] | None = None
        self.change_checks: dict[str, Callable[[], bool]] = {}
        self.has_specs = False
        self.abstract_arguments: list[str] = []

    def __contains__(self, holder: object) -> bool:
        """An object is contained once its tensors have been replaced."""
        return holder in self._snapshot

    def twin_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor's substitute, or the tensor itself if it has none."""
        _, twin = self._swapped.get(id(tensor), (tensor, tensor))
        return cast(torch.Tensor, twin)

    def for_each_weight(self, callback: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
        """Calls `callback(original, substitute)` for each trained weight, now and from now on."""
        self._on_weight = callback
        for original, twin in list(self._swapped.values()):
            self._announce(original, twin)

    def _announce(self, original: object, twin: object) -> None:
        is_trained = isinstance(original, torch.nn.Parameter) and original.requires_grad
        if is_trained and twin is not original:
            self._on_weight(cast(torch.Tensor, original), cast(torch.Tensor, twin))

    def adopt(self, model: object, modules: Iterable[torch.nn.Module]) -> None:
        """Replaces the tensors that `model` holds. `modules` lists all the modules inside it."""
        if model in self._snapshot:
            return
        with compat.modes_paused(), torch.inference_mode(False):
            scripted = []
            for module in modules:
                if id(module) in self._adopted:
                    continue
                self._adopted.add(id(module))
                weights = [
                    weight for weight in compat.own_parameters(module) if not is_lazy(weight)
                ]
                self._parameter_memory.update(map(id, self._storages.under(weights)))
                if isinstance(module, torch.jit.ScriptModule):
                    scripted += compat.state_tables(module)
            self._snapshot.add(model)
            for table in scripted:
                for name, tensor in table.items():
                    if tensor is not None:
                        self._undo.append(functools.partial(table.__setitem__, name, tensor))
                        table[name] = self._swap(tensor)

    def argument(self, label: str, value: object) -> object:
        tensors: list[torch.Tensor] = []
        self._arguments = tensors
        try:
            with compat.modes_paused(), torch.inference_mode(False):
                value, has_changed = self._snapshot.watcher(value)
        finally:
            self._arguments = None
        self._storages.take_inputs(tensors)
        if any(isinstance(tensor, Weightless) and not tensor.form.deferred for tensor in tensors):
            self.abstract_arguments.append(label)
        writes = list(map(compat.write_count, tensors))
        self.change_checks[label] = lambda: (
            has_changed() or writes != list(map(compat.write_count, tensors))
        )
        return value

    def memory(self) -> set[Storage]:
        """Returns the known storages of the real tensors in the model and in its arguments."""
        tensors = (twin for _, twin in self._swapped.values() if not isinstance(twin, Weightless))
        plain = (one for one in tensors if isinstance(one, torch.Tensor) and not is_lazy(one))
        parts = (part for tensor in plain for part in stored_tensors(tensor))
        return set(filter(None, map(self._storages.real.storage_of, parts)))

    def restore(self) -> list[str]:
        """Puts the originals back, and returns a note on each change that could not be undone."""
        while self._undo:
            self._undo.pop()()
        self._snapshot.restore()
        return self._snapshot.notes

    def _swap(self, original: torch.Tensor | Spec) -> object:
        if id(original) not in self._swapped:
            twin = self._replacement(original)
            # Something that is adopted later may hold the substitute, which must then stay.
            self._swapped[id(twin)] = twin, twin
            self._swapped[id(original)] = original, twin
            self._announce(original, twin)
        replacement = self._swapped[id(original)][1]
        if self._arguments is not None and isinstance(replacement, torch.Tensor):
            self._arguments.append(replacement)
        return replacement

    def _replacement(self, original: torch.Tensor | Spec) -> object:
        is_argument = self._arguments is not None
        if isinstance(original, Spec):
            if not is_argument:
                return original
            tensor, needs_gradient = self._filled(original), False
        elif is_lazy(original):
            lazy: Callable[..., object] = type(original)
            return lazy(original.requires_grad, original.device, original.dtype)
        else:
            tensor, needs_gradient = self._twin(original), original.requires_grad
            if tensor is original:
                return original
        if is_argument and not isinstance(original, torch.nn.Parameter):
            wanted = self._settings.options.input_grads and is_inexact(tensor)
            return as_input(tensor) if needs_gradient or wanted else tensor
        return tensor.requires_grad_(needs_gradient)

    def _twin(self, original: torch.Tensor) -> torch.Tensor:
        """Makes a substitute. A subclass that does not show its inner tensors keeps itself."""
        is_weight = isinstance(original, torch.nn.Parameter)
        twin: torch.Tensor | None
        if original.is_nested:
            return original
        if type(original) in _REPLACEABLE:
            twin = self._plain_twin(original, is_weight)
        else:
            with torch.no_grad():
                twin = compat.with_inner_tensors(original, self._twin)
        if twin is None:
            return original
        if is_weight and type(twin) is torch.Tensor:
            twin = torch.nn.Parameter(twin, requires_grad=False)
        elif is_weight:
            setattr(twin, compat.PARAMETER_FLAG, True)
        if not isinstance(original, compat.FakeTensor):
            twin.__dict__.update(original.__dict__ | twin.__dict__)
        return twin

    def _plain_twin(self, original: torch.Tensor, is_weight: bool) -> torch.Tensor:
        if is_plain(original):
            if isinstance(original, Weightless) and not original.backing.is_new:
                return weightless(original.form, original.backing)
            # FSDP keeps flat views of its shards, and those must be weightless like the shards.
            known = self._storages.real.storage_of(original)
            is_weight |= known is not None and id(known) in self._parameter_memory
            self._values.has_abstract |= is_abstract(original)
            if is_abstract(original) or (is_weight and not self._settings.executes):
                return weightless(Form.of(original), self._storages.of(original))
        if not original.is_inference():
            return original.data
        copy = original.clone()
        if (storage := self._storages.real.storage_of(original)) is not None:
            self._storages.real.bind(copy, storage)
        return copy

    def _filled(self, spec: Spec) -> torch.Tensor:
        self.has_specs = True
        spec, dtype = spec.sized(self._settings.options.dims), dtype_of(spec)
        limits, device = self._settings.limits, self._settings.device
        nbytes = spec.size * dtype.itemsize
        if limits is None or nbytes <= limits.each:
            return torch.full(spec.shape, spec.fill, dtype=dtype, device=device)
        storage = self._storages.allocations.existing(nbytes, MemoryKind.INPUTS)
        return weightless(Form.dense(spec.shape, dtype, device, deferred=True), storage)


def as_input(tensor: torch.Tensor) -> torch.Tensor:
    """Makes the tensor ask for a gradient. Unlike a leaf, it may still be changed in place."""
    with torch.enable_grad():
        anchor = torch.empty(0, requires_grad=True)
        result: torch.Tensor = _PassThrough.apply(anchor, [tensor])  # type: ignore[no-untyped-call]
    return result


class _PassThrough(torch.autograd.Function):
    """Gives a tensor a place in the graph, where its gradient ends."""

    @staticmethod
    def forward(ctx: object, anchor: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        return hidden[0]

    @staticmethod
    def backward(ctx: object, gradient: object) -> tuple[None, None]:
        return None, None

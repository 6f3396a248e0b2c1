"""Random numbers in place of the computed values that a model without weights reads.

A floating-point tensor is drawn at the moment that it is read, or turned into integers or booleans.
Those are then real, so a router's choices are known from its `topk` on. Everything else stays
weightless.
"""

from __future__ import annotations

import collections
import weakref
import zlib
from collections.abc import Sequence
from typing import TypeVar

import torch

from pytest_flops.common import nest
from pytest_flops.common.errors import FlopsError
from pytest_flops.engines.torch import activity
from pytest_flops.engines.torch.abstract.values import Values
from pytest_flops.engines.torch.abstract.weightless import Weightless
from pytest_flops.engines.torch.forms import Form, tensors_in
from pytest_flops.engines.torch.memory.allocations import Storage
from pytest_flops.engines.torch.recording.meters import Meters
from pytest_flops.engines.torch.rules.operators import Operator
from pytest_flops.engines.torch.rules.registry import is_inexact
from pytest_flops.model.operation import Phase
from pytest_flops.model.tree import Node, module_label

_Value = TypeVar("_Value")

MOST_BYTES = 1 << 28  # No larger tensor is drawn.
# A module that reads more samples than this is taken to be in an endless loop.
_MOST_READS = 100_000
_DECISIONS = frozenset(
    """
    topk sort argmax argmin max min kthvalue median mode multinomial bucketize searchsorted
    _to_copy any all count_nonzero
    """.split()  # noqa: SIM905
)
_PROBE_ELEMENTS = 1 << 12


class Sampler:
    """Draws the same numbers for the same module and shape, so a checkpoint can redo its work."""

    def __init__(self, meters: Meters, values: Values) -> None:
        self._meters = meters
        self._values = values
        self._reads: collections.Counter[str] = collections.Counter()
        self._numbers: dict[Node, int] = {}
        # These boolean tensors are too large to make, and each has one value throughout.
        self._constants: dict[int, tuple[weakref.ref[Storage], bool]] = {}

    def read(self, value: _Value, what: str) -> _Value:
        """Return `value` with random numbers in place of each unknown tensor in it."""
        for tensor in tensors_in(value):
            form = self._values.form_of(tensor)
            if form is not None and not self._can_draw(form):
                self._values.require(what, form.deferred)
        path = self._meters.ownership.here().node.path
        self._reads[path] += 1
        if self._reads[path] > _MOST_READS:
            raise FlopsError(
                f"{module_label(path)} has read {_MOST_READS:,} sampled values, so it may be "
                "looping until one of them is small enough, which never happens. Limit its trips, "
                "or count it with real weights and execute='auto'."
            )
        return self._drawn(value)

    def decide(
        self, operator: Operator, args: Sequence[object], kwargs: dict[str, object], result: object
    ) -> object:
        """Return a skipped operator's result, with real values for its integers and booleans."""
        outputs = [tensor for tensor in tensors_in(result) if not is_inexact(tensor)]
        is_decision = operator.is_pointwise or operator.name in _DECISIONS
        is_gradient = self._meters.ownership.here().phase is Phase.BACKWARD
        if not outputs or not is_decision or operator.written or is_gradient:
            return result
        operands = tensors_in((args, kwargs))
        forms = list(filter(None, map(self._values.form_of, operands)))
        if all(form.deferred for form in forms):
            return result
        if not all(map(self._can_draw, forms)):
            return self._decide_by_probe(operator, args, kwargs, result)
        with activity.paused():
            args, kwargs = self._drawn((args, kwargs))
            real = iter(tensors_in(operator.func(*args, **kwargs)))

        def chosen(skipped: torch.Tensor) -> torch.Tensor:
            computed = next(real)
            return skipped if is_inexact(skipped) else self._in_place_of(skipped, computed)

        return nest.mapped(chosen, result, torch.Tensor)

    def _decide_by_probe(
        self, operator: Operator, args: Sequence[object], kwargs: dict[str, object], result: object
    ) -> object:
        """Answer a test such as `isnan(x).any()` on a huge tensor by trying it on a small piece."""
        is_test = operator.is_pointwise or (operator.name in ("any", "all") and len(args) == 1)
        if not is_test or not isinstance(result, Weightless) or result.dtype != torch.bool:
            return result
        pieces = [self._piece(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        if any(piece is None and arg is not None for piece, arg in zip(pieces, args, strict=True)):
            return result
        with activity.paused():
            answers = operator.func(*pieces, **kwargs).unique()
            if len(answers) > 1:
                return result
            if result.numel() == 1:
                return self._in_place_of(result, answers.reshape(result.shape))
            self._constants[id(result.backing)] = weakref.ref(result.backing), bool(answers)
        return result

    def _piece(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if not isinstance(tensor, Weightless):
            return tensor if tensor.ndim == 0 else None
        with activity.paused():
            if is_inexact(tensor):
                return self._draw(Form.dense((_PROBE_ELEMENTS,), tensor.dtype, tensor.device))
            known = self._constants.get(id(tensor.backing))
            return torch.tensor([known[1]]) if known and known[0]() is tensor.backing else None

    def _in_place_of(self, skipped: torch.Tensor, computed: torch.Tensor) -> torch.Tensor:
        storages = self._meters.storages
        storages.real.bind(computed, storages.of(skipped))
        return computed

    def _can_draw(self, form: Form) -> bool:
        return form.dtype.is_floating_point and not form.deferred and form.nbytes <= MOST_BYTES

    def _drawn(self, value: _Value) -> _Value:
        draws: dict[int, torch.Tensor] = {}

        def drawn(tensor: torch.Tensor) -> torch.Tensor:
            form = self._values.form_of(tensor)
            if form is not None and id(tensor) not in draws:
                draws[id(tensor)] = self._draw(form, len(draws))
            return draws.get(id(tensor), tensor)

        result: _Value = nest.mapped(drawn, value, torch.Tensor)
        return result

    def _draw(self, form: Form, position: int = 0) -> torch.Tensor:
        # Modules are numbered in the order of their first draws, so a rename changes no seed.
        number = self._numbers.setdefault(self._meters.ownership.here().node, len(self._numbers))
        self._meters.tree.remark(
            "The model reads computed values, and seeded random numbers were sampled in their "
            "place. Figures that depend on those values, such as each expert's share, are examples."
        )
        seed = zlib.crc32(repr((number, tuple(form.shape), position)).encode())
        with activity.paused():
            numbers = torch.rand(form.shape, generator=torch.Generator().manual_seed(seed))
            return numbers.to(form.device, form.dtype)

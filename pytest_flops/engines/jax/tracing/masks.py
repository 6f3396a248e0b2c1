"""Noting the mask of each attention call, for `attention="masked"` and for a kernel's time.

A jaxpr spells attention as dense products, so the share of pairs that a mask leaves is put on its
equations as a label. A mask made of arrays has no values yet. Its arrays pass through a marker, and
`Masks.resolved` works them out from the finished jaxpr.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.rules import labels
from pytest_flops.engines.jax.rules.registry import array_of
from pytest_flops.engines.jax.rules.values import (
    Evaluation,
    Frame,
    Source,
    Value,
    concrete,
    identity,
)
from pytest_flops.engines.jax.tracing.attention import FUNCTIONS, Mask, Reader, as_skipped
from pytest_flops.engines.shared.patch_table import PatchTable
from pytest_flops.model.spec import Spec
from pytest_flops.model.tree import Tree, Uncounted

_MARKER = "mask_arrays"  # This labels the equation that a mask's arrays pass through.
_PENDING = "mask_number"  # This labels the equations whose share is still to be worked out.
# These scopes repeat work, for a gradient that the model takes itself.
_REDONE = "transpose", "rematted_computation"
_UNKNOWN = (
    "An attention mask or bias depends on weights, or on inputs without values, so it was taken "
    "to hide nothing. To count a mask that is an input, pass it as a real array."
)


class _Pending(NamedTuple):
    """A mask whose arrays are being traced, with their shapes outside any `vmap`."""

    mask: Mask
    shapes: dict[str, tuple[int, ...]]


class Masks:
    """The masks of one trace."""

    def __init__(self, are_charged: bool) -> None:
        """Masks that are not charged still tell the time of a kernel that skips blocks."""
        self._are_charged = are_charged
        self._pending: list[_Pending] = []
        # Each mask has one share for each time that it runs.
        self._shares: dict[int, list[Fraction]] = defaultdict(list)
        self._counted: dict[Hashable, tuple[Fraction, object]] = {}
        self._met_unknown = False

    def install(self, patches: PatchTable) -> None:
        def intercept(module: str, name: str, reader: Reader) -> None:
            function = getattr(sys.modules[module], name)
            around = functools.partial(self._on_attention, inspect.signature(function), reader)
            if name.startswith("_"):  # Only its own module calls it, so no others need searching.
                patches.wrap(sys.modules[module], name, patches.guarded(around))
            else:
                patches.intercept(function, patches.guarded(around))

        for module, name, reader in FUNCTIONS:
            patches.when_imported(module, functools.partial(intercept, module, name, reader))

    def _on_attention(
        self,
        signature: inspect.Signature,
        reader: Reader,
        original: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        __tracebackhide__ = True
        if labels.label_among(compat.current_stack(), labels.QUERIES) is not None:
            return original(*args, **kwargs)  # One attention function has called another.
        call = signature.bind(*args, **kwargs)
        mask, arrays = reader(call.arguments)
        found = {labels.QUERIES: mask.queries, labels.KEYS: mask.keys}
        if not self._are_charged:
            mask, arrays = as_skipped(mask, arrays)
            found[labels.CHARGED_DENSE] = 1
        if arrays:
            found[_PENDING] = self._mark(mask, arrays, call)
        else:
            found |= _share_labels(mask.share({}))
        with contextlib.ExitStack() as scopes:
            for key, value in found.items():
                scopes.enter_context(labels.labelled(key, value))
            return original(*call.args, **call.kwargs)

    def _mark(
        self, mask: Mask, arrays: Mapping[str, jax.Array], call: inspect.BoundArguments
    ) -> int:
        number = len(self._pending)
        self._pending.append(_Pending(mask, {name: np.shape(a) for name, a in arrays.items()}))
        with labels.labelled(_MARKER, number):
            marked = lax.optimization_barrier(
                [lax.stop_gradient(jnp.asarray(array)) for array in arrays.values()]
            )
        # A gradient taken inside the model would drop a marker that nothing uses. A bias keeps its
        # own array, which may need that gradient.
        pairs = zip(arrays.items(), marked, strict=True)
        swaps = {id(array): new for (name, array), new in pairs if name != "bias"}
        for name, given in call.arguments.items():
            if id(given) in swaps or isinstance(given, tuple):
                call.arguments[name] = jax.tree.map(lambda leaf: swaps.get(id(leaf), leaf), given)
        return number

    def resolved(
        self, jaxpr: Jaxpr, consts: Sequence[object], inputs: Sequence[object], tree: Tree
    ) -> Jaxpr:
        """Return the jaxpr without markers, and with each mask's share on its equations.

        Each of the `inputs` is a real array, a spec, or None where there are no values.
        """
        if not self._pending:
            return jaxpr
        sources: list[Source] = [functools.partial(_value_of, given) for given in inputs]
        frame = Frame(jaxpr, sources, Evaluation())
        frame.bind_constants(consts)
        self._visit(frame)
        if frame.evaluation.met_limit and self._are_charged:
            reason = "the mask is too large to hold, so its attention was counted as dense"
            tree.cannot_count(Uncounted("attention_mask", "", reason, hidden=False))
        elif self._met_unknown:
            tree.remark(_UNKNOWN)
        self._counted.clear()
        return self._rewritten(jaxpr)

    def _visit(self, frame: Frame) -> None:
        for eqn in frame.jaxpr.eqns:
            if any(entry.name in _REDONE for entry in compat.stack_of(eqn)):
                continue
            if (number := _marker_number(eqn)) is not None:
                self._shares[number].append(self._share(self._pending[number], frame, eqn))
            elif _holds_marker(eqn):
                for inner in frame.runs(eqn):
                    self._visit(inner)

    def _share(self, pending: _Pending, frame: Frame, marker: JaxprEqn) -> Fraction:
        known: dict[str, Value] = {}
        for (name, shape), atom in zip(pending.shapes.items(), marker.invars, strict=True):
            value = frame.value(atom)
            value = None if value is None else _by_sample(value, array_of(atom).shape, shape)
            if value is None:
                self._met_unknown = True
            else:
                known[name] = value
        key = pending.mask, *((name, _origin(value)) for name, value in known.items())
        if key not in self._counted:
            samples = max(map(len, known.values()), default=1)
            shares = [
                pending.mask.share({name: rows[at % len(rows)] for name, rows in known.items()})
                for at in range(samples)
            ]
            # The arrays are kept, so that the addresses in the key stay valid.
            self._counted[key] = _mean(shares), known
        return self._counted[key][0]

    def _rewritten(self, closed: Jaxpr | ClosedJaxpr) -> Jaxpr:
        jaxpr = compat.opened(closed)
        skipped: dict[int, Var | Literal] = {}
        eqns = []
        for eqn in jaxpr.eqns:
            invars = [skipped.get(id(atom), atom) for atom in eqn.invars]
            if _marker_number(eqn) is not None:
                skipped.update(zip(map(id, eqn.outvars), invars, strict=True))
                continue
            eqn = eqn.replace(invars=invars)
            if _holds_label(eqn):
                eqn = eqn.replace(params={k: self._in_parameter(v) for k, v in eqn.params.items()})
            if (number := labels.label_of(eqn, _PENDING)) is not None:
                share = _mean(self._shares.get(number) or [self._pending[number].mask.share({})])
                eqn = labels.relabelled(eqn, {_PENDING: None, **_share_labels(share)})
            eqns.append(eqn)
        outvars = [skipped.get(id(atom), atom) for atom in jaxpr.outvars]
        return compat.with_equations(closed, eqns, outvars=outvars)

    def _in_parameter(self, value: object) -> object:
        if type(value) is tuple:
            return tuple(map(self._in_parameter, value))
        return self._rewritten(value) if isinstance(value, Jaxpr | ClosedJaxpr) else value


def _share_labels(share: Fraction) -> dict[str, int]:
    return {labels.LIVE: share.numerator, labels.OUT_OF: share.denominator}


def _mean(shares: Sequence[Fraction]) -> Fraction:
    return sum(shares, Fraction(0)) / len(shares)


def _marker_number(eqn: JaxprEqn) -> int | None:
    is_barrier = eqn.primitive.name == "optimization_barrier"
    return labels.label_of(eqn, _MARKER) if is_barrier else None


def _nested(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    for body in compat.jaxprs_of(eqn):
        for inner in body.eqns:
            yield inner
            yield from _nested(inner)


def _holds_marker(eqn: JaxprEqn) -> bool:
    return any(_marker_number(inner) is not None for inner in _nested(eqn))


def _holds_label(eqn: JaxprEqn) -> bool:
    return _holds_marker(eqn) or any(
        labels.label_of(inner, _PENDING) is not None for inner in _nested(eqn)
    )


def _value_of(given: object) -> Value | None:
    if isinstance(given, Spec):
        return np.full([1] * given.ndim, given.fill)
    return concrete(given)


def _origin(value: Value) -> Hashable:
    """Return a key for an array's values. Views with one start, shape and strides are equal."""
    return identity(value) if value.size == 1 else (value.ctypes.data, value.shape, value.strides)


def _by_sample(value: Value, whole: Sequence[int], shape: Sequence[int]) -> Value | None:
    """Split a value into one array of `shape` for each sample of the `vmap`s around it.

    `whole` is its shape with their axes. The result is None if the two shapes do not match.
    """
    mapped: list[int] = []
    remaining = list(shape)
    for axis in reversed(range(len(whole))):
        if remaining and whole[axis] == remaining[-1]:
            remaining.pop()
        else:
            mapped.insert(0, axis)
    if remaining:
        return None
    moved = np.moveaxis(value, mapped, range(len(mapped)))
    return moved.reshape(-1, *moved.shape[len(mapped) :])

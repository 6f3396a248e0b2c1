"""The values of inputs: for Python code that reads one, and for loops whose length they decide."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.arrays import Array, dtype_of, is_inexact, is_key
from pytest_flops.engines.jax.rules import labels
from pytest_flops.engines.jax.rules.values import Evaluation, Frame, Source, Value, concrete
from pytest_flops.engines.shared.activity import Activity
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.model.spec import Spec

NEEDS_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.TracerArrayConversionError,
)
ADVICE = (
    "pytest-flops traces the model as jax.jit does. Outside any transform, the model may read "
    "values that follow from integer or boolean inputs, or from spec(fill=...). Pass other "
    "settings as plain Python values, and use lax.cond to branch on what the model computes."
)
_READERS: dict[str, Callable[[Any], object]] = {
    "__bool__": bool,
    "__int__": int,
    "__float__": float,
    "__index__": operator.index,
    "__array__": np.array,
    "item": np.ndarray.item,
    "tolist": np.ndarray.tolist,
}
_MOST_TRIPS = 20_000


def _is_filled(given: object) -> bool:
    return isinstance(given, Spec) and bool(given.fill)


def _value_of(given: Array | None) -> Value | None:
    """Return the value of an input that a count may read.

    Real floats are not read. They may be weights, and a count must be the same for real and
    abstract ones.
    """
    if given is None or isinstance(given, jax.ShapeDtypeStruct):
        return None
    if is_inexact(given) and not _is_filled(given):
        return None
    if not isinstance(given, Spec):
        return concrete(given)
    dtype = dtype_of(given)
    return None if is_key(dtype) else np.full([1] * given.ndim, given.fill, dtype)


def allow_reads(patches: Patches, given: Mapping[Var, Array], activity: Activity) -> None:
    """Let the model convert a traced array to Python, if it follows from the `given` inputs."""

    def read(
        convert: Callable[[Value], object],
        original: Callable[..., object],
        tracer: Tracer,  # type: ignore[type-arg]
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        __tracebackhide__ = True
        try:
            return original(tracer, *args, **kwargs)
        except NEEDS_VALUE:
            if not activity.is_on or (history := compat.history_of(tracer)) is None:
                raise
            jaxpr, consts = history
            sources = [functools.partial(_value_of, given.get(var)) for var in jaxpr.invars]
            frame = Frame(jaxpr, sources, Evaluation())
            frame.bind_constants(consts)
            if (value := frame.value(jaxpr.outvars[0])) is None:
                raise
            return convert(np.broadcast_to(value, tracer.shape).astype(tracer.dtype))

    for name, convert in _READERS.items():
        if hasattr(Tracer, name):
            patches.wrap(Tracer, name, functools.partial(read, convert))


def with_known_trips(
    jaxpr: Jaxpr, consts: Sequence[object], given: Sequence[Array | None]
) -> Jaxpr:
    """Label each `while` whose length follows from the inputs that `spec(fill=)` gave a value."""
    if not any(map(_is_filled, given)):
        return jaxpr
    sources: list[Source] = [_value_of(one) if _is_filled(one) else None for one in given]
    frame = Frame(jaxpr, sources, Evaluation())
    frame.bind_constants(consts)
    return compat.with_equations(jaxpr, _labelled(frame))


def _labelled(frame: Frame) -> list[JaxprEqn]:
    eqns = []
    for eqn in frame.jaxpr.eqns:
        if eqn.primitive.name == "while" and (trips := _trips(frame, eqn)) is not None:
            eqn = labels.relabelled(eqn, {labels.TRIPS: trips})
        elif isinstance(body := eqn.params.get("jaxpr"), Jaxpr | ClosedJaxpr):
            called = frame.called(eqn)
            inner = _labelled(called) if called else []
            if any(map(operator.is_not, inner, compat.opened(body).eqns)):
                eqn = eqn.replace(
                    params={**eqn.params, "jaxpr": compat.with_equations(body, inner)}
                )
        eqns.append(eqn)
    return eqns


def _trips(frame: Frame, loop: JaxprEqn) -> int | None:
    operands, params = frame.sources(loop.invars), loop.params
    tested, rest = operands[: params["cond_nconsts"]], operands[params["cond_nconsts"] :]
    consts, carry = rest[: params["body_nconsts"]], rest[params["body_nconsts"] :]
    for trips in range(_MOST_TRIPS):
        test = frame.inner(params["cond_jaxpr"], [*tested, *carry])
        if (goes_on := test.value(test.jaxpr.outvars[0])) is None:
            return None
        if not goes_on.any():
            return trips
        body = frame.inner(params["body_jaxpr"], [*consts, *carry])
        # Counters and flags are worked out at each trip. Large arrays cannot decide the length.
        outputs = body.jaxpr.outvars
        carry = [body.value(var) if _is_small(var.aval) else None for var in outputs]
    return None


def _is_small(aval: object) -> bool:
    return len(getattr(aval, "shape", ())) <= 1

"""Declared costs in JAX: of modules, primitives, kernels and plain functions.

A declared call becomes a cumulative sum of one number, which depends on all its operands and on
which all its outputs depend. Transforms treat it as they would the call: `vmap` widens it, `remat`
repeats it, dead code drops it, and its gradient is the same sum reversed.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from pytest_flops.common import nest
from pytest_flops.common.errors import FlopsError
from pytest_flops.costs.registry import Rule
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.arguments import (
    ARRAYS,
    arrays_in,
    dtype_of,
    is_inexact,
    is_key,
    is_nnx,
)
from pytest_flops.engines.jax.marks import Declaration, label_of, labelled
from pytest_flops.engines.jax.rules import kernel_name
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.model.spec import Spec, describe

if TYPE_CHECKING:
    from pytest_flops.engines.jax.session import Session


def is_carrier(eqn: Any) -> bool:
    return bool(eqn.primitive.name == "cumsum" and label_of(eqn, "carrier"))


class Declared:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._by_name = session.rules.by_name()

    def install(self, patches: Patches) -> None:
        functions = self._session.rules.functions()
        for rule in functions:
            patches.intercept(rule.target, functools.partial(self._on_function, rule))
        if len(functions) < len(self._by_name):
            patches.wrap(Primitive, "bind", self._on_bind)

    def _is_wanted(self) -> bool:
        return self._session.is_active and not self._session.marks.is_in_declaration()

    def _on_function(self, rule: Rule, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self._is_wanted():
            return original(*args, **kwargs)
        return self._call(rule, original, args, kwargs, (args, kwargs), lambda is_run: [])

    def _on_bind(self, original: Any, primitive: Any, /, *args: Any, **params: Any) -> Any:
        __tracebackhide__ = True
        kernel_rule = self._by_name.get(kernel_name(primitive.name, params) or "")
        rule = kernel_rule or self._by_name.get(primitive.name)
        if rule is None or not self._is_wanted():
            return original(primitive, *args, **params)
        operands = [arg if isinstance(arg, ARRAYS) else np.asarray(arg) for arg in args]
        asked = operands, {} if kernel_rule else _accepted(rule.function, params)
        run = functools.partial(original, primitive, **params)
        result = self._call(rule, run, args, {}, asked, lambda is_run: [])
        return jax.tree.leaves(result) if primitive.multiple_results else result

    def call_module(
        self, rule: Rule, module: Any, weights: Any, run: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        __tracebackhide__ = True
        if not self._is_wanted():
            return run(*args, **kwargs)
        return self._call(rule, run, args, kwargs, (args, kwargs), weights, module)

    def _call(
        self,
        rule: Rule,
        run: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        asked: Any,
        weights: Callable[[bool], list[Any]],
        *instance: Any,
    ) -> Any:
        __tracebackhide__ = True
        session = self._session
        specs, keyword_specs = _with_arrays(describe, asked)
        with session.paused():
            cost = rule.cost((*instance, *specs), keyword_specs, session.tree, session.path)
        with session.marks.scope(Declaration(rule, cost)):
            outputs = cost.outputs
            if outputs is None:  # it runs for its shapes; it may have no gradient of its own
                still_args, still_kwargs = _with_arrays(_without_gradient, (args, kwargs))
                outputs = run(*still_args, **still_kwargs)
            carrier = _carrier([*arrays_in((args, kwargs)), *weights(cost.outputs is None)])
            return _with_arrays(functools.partial(_stand_in, rule, carrier), outputs)


def _accepted(function: Any, params: dict[str, Any]) -> dict[str, Any]:
    """A primitive's parameters go to a rule that asks for them."""
    parameters = inspect.signature(function).parameters
    takes_all = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    return {name: value for name, value in params.items() if takes_all or name in parameters}


def _with_arrays(convert: Callable[[Any], Any], value: Any) -> Any:
    """Modules among the values pass through as they are."""

    def is_leaf(item: Any) -> bool:
        return callable(item) or is_nnx(item, "Pytree")

    def converted(leaf: Any) -> Any:
        return leaf if is_leaf(leaf) else nest.mapped(convert, leaf, ARRAYS)

    return jax.tree.map(converted, value, is_leaf=is_leaf)


def _without_gradient(array: Any) -> Any:
    return lax.stop_gradient(array) if isinstance(array, compat.Tracer) else array


def _carrier(operands: list[Any]) -> Any:
    total = lax.full((), 0, np.float32)
    for operand in operands:
        if isinstance(operand, compat.Tracer) and not is_key(operand.dtype):
            real = (
                lax.real(operand) if np.issubdtype(operand.dtype, np.complexfloating) else operand
            )
            summed = lax.reduce_sum(lax.convert_element_type(real, np.float32), range(real.ndim))
            total = lax.add(total, summed)
    # The sine makes the gradient need the operands, as a real kernel's would.
    with labelled("carrier", 1):
        return lax.reshape(lax.cumsum(lax.reshape(lax.sin(total), (1,))), ())


def _stand_in(rule: Rule, carrier: Any, output: Any) -> Any:
    if not isinstance(output, Spec | compat.Tracer):
        return output
    try:
        dtype = dtype_of(output) if isinstance(output, Spec) else output.dtype
    except FlopsError as error:
        raise FlopsError(f"{rule} returned outputs that cannot be used. {error}") from None
    if is_key(dtype):
        return jax.random.split(jax.random.key(0), output.shape)
    number = carrier if is_inexact(output) else lax.stop_gradient(carrier)
    return lax.broadcast(lax.convert_element_type(number, dtype), output.shape)

"""Catching the calls that have a declared cost: of modules, primitives, kernels and functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Primitive

from pytest_flops.costs.registry import Rule, Rules
from pytest_flops.engines.jax.analysis.scopes import Declaration, Scopes
from pytest_flops.engines.jax.arrays import ARRAYS, Array
from pytest_flops.engines.jax.rules import kernel_name
from pytest_flops.engines.jax.tracing.arguments import Arguments, Containers
from pytest_flops.engines.jax.tracing.stand_ins import StandIn
from pytest_flops.engines.shared.activity import Activity
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.model.spec import Spec, describe
from pytest_flops.model.tree import Tree

# This returns the parameters that a declared module's gradient flows to, given whether its code was
# run.
Weights = Callable[[bool], Sequence[Array]]
_Function = Callable[..., object]


class Interceptor:
    """Asks a call's rule for its cost, and puts a stand-in for the call in the jaxpr."""

    def __init__(
        self, tree: Tree, scopes: Scopes, rules: Rules, activity: Activity, containers: Containers
    ) -> None:
        self._tree = tree
        self._scopes = scopes
        self._rules = rules
        self._activity = activity
        self._containers = containers
        self._primitives = rules.primitives()

    def install(self, patches: Patches) -> None:
        for rule in self._rules.functions():
            patches.intercept(rule.target, functools.partial(self._on_function, rule))
        if self._primitives:
            patches.wrap(Primitive, "bind", self._on_bind)

    def _is_wanted(self) -> bool:
        return self._activity.is_on and not self._scopes.is_in_declaration()

    def _on_function(
        self, rule: Rule, run: _Function, /, *args: object, **kwargs: object
    ) -> object:
        __tracebackhide__ = True
        if not self._is_wanted():
            return run(*args, **kwargs)
        return self._replace(rule, run, (args, kwargs), (args, kwargs))

    def _on_bind(
        self, bind: _Function, primitive: Primitive, /, *args: object, **params: object
    ) -> object:
        __tracebackhide__ = True
        kernel_rule = self._primitives.get(kernel_name(primitive.name, params) or "")
        rule = kernel_rule or self._primitives.get(primitive.name)
        if rule is None or not self._is_wanted():
            return bind(primitive, *args, **params)
        operands = [arg if isinstance(arg, ARRAYS) else np.asarray(arg) for arg in args]
        asked = operands, {} if kernel_rule else _accepted(rule.function, params)
        result = self._replace(
            rule, functools.partial(bind, primitive, **params), (args, {}), asked
        )
        return jax.tree.leaves(result) if primitive.multiple_results else result

    def on_module(
        self,
        rule: Rule,
        module: object,
        weights: Weights,
        run: _Function,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        __tracebackhide__ = True
        if not self._is_wanted():
            return run(*args, **kwargs)
        return self._replace(rule, run, (args, kwargs), (args, kwargs), weights, (module,))

    def _replace(
        self,
        rule: Rule,
        run: _Function,
        arguments: Arguments,
        asked: Arguments,
        weights: Weights = lambda is_run: (),
        instance: tuple[object, ...] = (),
    ) -> object:
        """Replace a call by its stand-in. `run` takes `arguments`, and the rule gets specs of
        `asked`.
        """
        __tracebackhide__ = True
        containers = self._containers
        described: list[tuple[Spec, Array]] = []

        def spec_of(array: Array) -> Spec:
            described.append((describe(array), array))
            return described[-1][0]

        specs, keyword_specs = containers.with_arrays(spec_of, asked)
        with self._activity.turned(on=False):
            cost = rule.cost((*instance, *specs), keyword_specs, self._tree, self._scopes.path)
        declaration = Declaration(rule, cost)
        with self._scopes.open(declaration):
            outputs = cost.outputs
            # The call runs only for its shapes, since it may have no gradient of its own.
            if outputs is None:
                args, kwargs = containers.with_arrays(_without_gradient, arguments)
                outputs = run(*args, **kwargs)
            operands = [*containers.arrays_in(arguments), *weights(cost.outputs is None)]
            results = list(containers.arrays_in(outputs))
            declaration.describe(operands, results)
            stand_in = StandIn(rule, operands, results, described, cost.saved())
            return containers.with_arrays(stand_in.result_for, outputs)


def _accepted(function: _Function, params: Mapping[str, object]) -> dict[str, object]:
    """Return those of a primitive's parameters that the rule's signature asks for."""
    parameters = inspect.signature(function).parameters
    takes_all = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    return {name: value for name, value in params.items() if takes_all or name in parameters}


def _without_gradient(array: Array) -> Array:
    return jax.lax.stop_gradient(array) if isinstance(array, Tracer) else array

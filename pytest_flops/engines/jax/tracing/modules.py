"""Putting each call of a module in a named scope, so that its equations show their owner."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax

from pytest_flops.costs.registry import Rules
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.analysis.scopes import MARKER, ModuleCall, Scopes
from pytest_flops.engines.jax.tracing.arguments import Arguments, Containers
from pytest_flops.engines.jax.tracing.interception import Interceptor, Weights
from pytest_flops.model.tree import Tree


class Running(NamedTuple):
    """A method of a module that has not returned yet."""

    module: object
    method: str
    call: ModuleCall


class ModuleCalls:
    """Runs the methods of modules, as adapters hand them over."""

    def __init__(
        self,
        tree: Tree,
        scopes: Scopes,
        rules: Rules,
        interceptor: Interceptor,
        containers: Containers,
    ) -> None:
        self._tree = tree
        self._scopes = scopes
        self._rules = rules
        self._interceptor = interceptor
        self._containers = containers
        self.running: list[Running] = []

    def run(
        self,
        module: object,
        method: str,
        paths: tuple[str, ...] | None,
        function: Callable[..., object],
        arguments: Arguments,
        weights: Weights,
        is_relative: bool = False,
        is_rehearsal: bool = False,
    ) -> object:
        """Run a module's method. One without `paths` belongs to its caller.

        `is_relative` puts the paths below the named scopes around the call. A rehearsal is a run
        that a library makes for its own purposes, and is left out of `calls`.
        """
        __tracebackhide__ = True
        args, kwargs = arguments
        outer = self.running[-1] if self.running else None
        if method == "__call__" and (rule := self._rules.for_module(type(module), not outer)):
            declared = self._interceptor.on_module
            function = functools.partial(declared, rule, module, weights, function)
        is_same = outer is not None and outer.call.paths == paths
        if paths is None or (outer and is_same and _is_part_of(outer, module, method)):
            return function(*args, **kwargs)
        inputs = self._containers.specs_in(arguments)
        call = ModuleCall(paths, type(module).__name__, inputs, is_relative=is_relative)
        call.is_counted = not is_rehearsal and self._is_call(module, method, arguments)
        if outer is not None and is_same:  # A lifted transform has cloned the module.
            outer.call.is_counted, outer.call.kind = False, call.kind
        self._tree.uses(type(module))
        self.running.append(Running(module, method, call))
        try:
            with self._scopes.open(call):
                # This equation shows the call even if it does no work.
                with jax.named_scope(MARKER):
                    compat.bind_placeholder()
                result = function(*args, **kwargs)
        finally:
            self.running.pop()
        call.outputs = self._containers.specs_in(result)
        return result

    def _is_call(self, module: object, method: str, arguments: Arguments) -> bool:
        """Return whether a method's run is one of the module's `calls`.

        A getter is not, and neither is a function that a lifted transform runs as if it were a
        method.
        """
        if method == "__call__":
            return True
        return hasattr(type(module), method) and self._containers.holds_data(arguments)


def _is_part_of(outer: Running, module: object, method: str) -> bool:
    """Return whether a method with its caller's paths is `super()` or a helper of that caller."""
    return outer.module is module if method == outer.method else method != "__call__"

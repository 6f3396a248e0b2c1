"""Flax linen: variables come from an abstract `init`, and paths from the modules' own scopes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
from flax import errors
from flax.core import DenyList

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.adapters.interface import Adapter, Arguments
from pytest_flops.engines.jax.arguments import Packed, arrays_in, specs_as_zeros
from pytest_flops.model.options import bound_method, setup_result

if TYPE_CHECKING:
    from pytest_flops.engines.jax.session import Session

# Stands for the parameters of a declared module whose code is not run.
_UNSEEN = "flops_unseen"


def is_module(model: Any) -> bool:
    return isinstance(model, nn.Module)


def follow_modules(session: Session) -> None:
    _Follower(session)


class _Follower:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._foreign = 0  # depth of `apply`s inside a module, whose paths start anew
        patches = session.patches
        patches.enter_context(nn.intercept_methods(self._on_method))
        patches.enter_context(nn.override_named_call(False))
        patches.wrap(nn.Module, "apply", self._on_apply)
        patches.wrap(nn.Module, "init_with_output", self._on_apply)
        compat.tell_jitted_siblings_apart(patches)

    def _on_apply(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        is_foreign = self._session.is_active and bool(self._session.running)
        self._foreign += is_foreign
        try:
            return original(*args, **kwargs)
        finally:
            self._foreign -= is_foreign

    def _on_method(self, run: Any, args: Any, kwargs: Any, context: Any) -> Any:
        __tracebackhide__ = True
        module, method = context.module, context.method_name
        if not self._session.is_active or module.scope is None:
            return run(*args, **kwargs)
        paths = None if self._foreign else (".".join(module.path),)
        weights = functools.partial(_weights, module)
        return self._session.call_module(
            module, method, paths, run, (args, kwargs), weights, is_relative=True
        )


def _weights(module: Any, is_run: bool) -> list[Any]:
    may_have_more = (
        hasattr(type(module).__call__, "compact") or type(module).setup is not nn.Module.setup
    )
    if not is_run and may_have_more and module.is_initializing():
        module.put_variable("params", _UNSEEN, jax.numpy.zeros((0,)))
    return list(arrays_in(module.variables.get("params", {})))


class LinenAdapter(Adapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._bound_variables = None
        if model.scope is not None:
            self.model, variables = model.unbind()
            # A child that a cost rule counts has never run, so it has none yet.
            self._bound_variables = variables if jax.tree.leaves(variables) else None
        self._streams = ["params", "dropout"]

    def _keys(self) -> dict[str, Any]:
        return dict.fromkeys(self._streams, jax.random.key(0))

    def begin(self, session: Session, arguments: Arguments) -> Any:
        __tracebackhide__ = True
        self.parameters, self.sizes = [], []
        follow_modules(session)
        for variables in (session.options.variables, self._bound_variables):
            if variables is not None:
                return variables
        variables = self._initialised(session, arguments)
        compat.skip_parameter_checks(session.patches)  # these shapes came from the initialisers
        return variables

    def _initialised(self, session: Session, arguments: Arguments) -> dict[str, Any]:
        __tracebackhide__ = True
        options = session.options
        packed = Packed(arguments, options.dims)

        def initialise(*tracers: Any) -> Any:
            def call(model: Any) -> None:
                __tracebackhide__ = True
                args, kwargs = packed.rebuilt(tracers)
                if options.setup is not None:
                    returned = setup_result(options.setup(model, *args, **kwargs))
                    args, kwargs = specs_as_zeros(returned, options.dims)
                bound_method(model, options.method)(*args, **kwargs)

            return nn.init(call, self.model)(self._keys())

        variables = dict(jax.eval_shape(initialise, *packed.arrays))
        if options.setup is not None:
            variables.pop("cache", None)  # setup makes it, as it did just now
        return variables

    def run(self, held: Any, arguments: Arguments, call: Callable[[Any], None]) -> None:
        __tracebackhide__ = True
        self.take_parameters(held.get("params", {}))
        applied = nn.apply(call, self.model, mutable=DenyList("params"))
        _, updated = applied(held, rngs=self._keys())
        self.state = list(arrays_in(updated))

    def recovers_from(self, error: Exception) -> bool:
        """Most random streams fall back on `params`, but not inside a lifted transform."""
        asked = re.search(r'needs PRNG for "(.*?)"', str(error))
        if not isinstance(error, errors.InvalidRngError) or not asked or asked[1] in self._streams:
            return False
        self._streams.append(asked[1])
        return True

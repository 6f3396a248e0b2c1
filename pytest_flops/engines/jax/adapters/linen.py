"""Flax linen: variables come from an abstract `init`, and paths from the modules' own scopes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax import errors
from flax.core import DenyList

from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.jax.adapters import compat
from pytest_flops.engines.jax.adapters.weights import weights_in
from pytest_flops.engines.jax.arrays import Array
from pytest_flops.engines.jax.tracing.arguments import Arguments, Containers, Packed, after_setup
from pytest_flops.engines.jax.tracing.protocol import Follower, Holdings, Role, TraceContext, Weight
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.model.options import bound_method
from pytest_flops.model.tree import join_path

# This variable stands for the parameters of a declared module whose code is not run.
_UNSEEN = "flops_unseen"
# By default a model may update its statistics and its cache.
_DEFAULT_MUTABLE = DenyList(("params", "intermediates"))


def is_module(model: Any) -> bool:
    return isinstance(model, nn.Module)


def follow_modules(context: TraceContext) -> None:
    _Follower(context)


class _Follower:
    """Sends the calls of linen modules to one trace."""

    def __init__(self, context: TraceContext) -> None:
        self._context = context
        # Paths start anew in an `apply` inside a module. Each entry has the paths that they go
        # below.
        self._prefixes: list[tuple[str, ...] | None] = []
        patches = context.patches
        patches.enter_context(nn.intercept_methods(self._on_method))
        patches.enter_context(nn.override_named_call(False))
        patches.wrap(nn.Module, "apply", self._on_apply)
        patches.wrap(nn.Module, "init_with_output", self._on_apply)
        compat.tell_jitted_siblings_apart(patches)

    def _on_apply(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self._context.activity.is_on or not self._context.modules.running:
            return original(*args, **kwargs)
        caller = self._context.modules.running[-1]
        is_bridge = isinstance(caller.module, loaded_types("flax.nnx.bridge:ToNNX"))
        self._prefixes.append(caller.call.paths if is_bridge else None)
        try:
            return original(*args, **kwargs)
        finally:
            self._prefixes.pop()

    def _on_method(self, run: Any, args: Any, kwargs: Any, call: Any) -> Any:
        __tracebackhide__ = True
        module, method = call.module, call.method_name
        if not self._context.activity.is_on or module.scope is None:
            return run(*args, **kwargs)
        prefixes = self._prefixes[-1] if self._prefixes else ("",)
        paths = prefixes and tuple(functools.reduce(join_path, module.path, p) for p in prefixes)
        weights = functools.partial(_weights, module, self._context.containers)
        return self._context.modules.run(
            module,
            method,
            paths,
            run,
            (args, kwargs),
            weights,
            is_relative=not self._prefixes,
            is_rehearsal=compat.is_rehearsing(),
        )


def _weights(module: Any, containers: Containers, is_run: bool) -> list[Array]:
    may_have_more = (
        hasattr(type(module).__call__, "compact") or type(module).setup is not nn.Module.setup
    )
    if not is_run and may_have_more and module.is_initializing():
        module.put_variable("params", _UNSEEN, jax.numpy.zeros((0,)))
    return list(containers.arrays_in(module.variables.get("params", {})))


def _without_sowing(patches: Patches, is_dropped: Callable[[nn.Module], bool]) -> set[str]:
    """Drop what is sown, as a plain `apply` does. The returned set collects the collections."""
    dropped = set()

    def sow(
        original: Callable[..., bool],
        module: nn.Module,
        /,
        col: str,
        *args: object,
        **kwargs: object,
    ) -> bool:
        if module.scope is not None and is_dropped(module):
            dropped.add(col)
            return False
        return original(module, col, *args, **kwargs)

    patches.wrap(nn.Module, "sow", sow)
    return dropped


def _has_default_mutability(module: nn.Module) -> bool:
    """Return whether the count's default decides what is mutable.

    It does not inside the model's own `apply`, which may read what is sown.
    """
    return module.is_mutable_collection(_UNSEEN) and not module.is_mutable_collection(
        "intermediates"
    )


class LinenAdapter:
    """Runs a linen module, on variables that it infers unless they are given."""

    is_function = False

    def __init__(self, model: Any, followers: Sequence[Follower]) -> None:
        self.model = model
        self._followers = followers
        self._bound_variables = None
        if model.scope is not None:
            self.model, variables = model.unbind()
            # A child that a cost rule counts has never run, so it has none yet.
            self._bound_variables = variables if jax.tree.leaves(variables) else None
        self._streams = ["params", "dropout"]

    def _keys(self) -> dict[str, Any]:
        return dict.fromkeys(self._streams, jax.random.key(0))

    def begin(self, context: TraceContext, arguments: Arguments) -> Any:
        __tracebackhide__ = True
        self._containers, self._tree = context.containers, context.tree
        self._mutable: Any = context.options.mutable
        for follow in self._followers:
            follow(context)
        for variables in (context.options.variables, self._bound_variables):
            if variables is not None:
                return variables
        variables = self._initialised(context, arguments)
        compat.skip_parameter_checks(context.patches)  # These shapes came from the initialisers.
        return variables

    def _initialised(self, context: TraceContext, arguments: Arguments) -> dict[str, Any]:
        __tracebackhide__ = True
        options = context.options
        packed = Packed(arguments, context.containers, options.dims)

        def initialise(*tracers: Any) -> Any:
            def call(model: Any) -> None:
                __tracebackhide__ = True
                args, kwargs = after_setup(model, packed.rebuilt(tracers), options)
                bound_method(model, options.method)(*args, **kwargs)

            return nn.init(call, self.model)(self._keys())

        with Patches() as patches:
            _without_sowing(patches, lambda module: module.is_initializing())
            compat.share_initial_values(patches)
            variables = dict(jax.eval_shape(initialise, *packed.arrays))
        if options.setup is not None:
            variables.pop("cache", None)  # `setup` will make the cache again.
        return variables

    def run(self, held: Any, arguments: Arguments, call: Callable[[object], None]) -> Holdings:
        __tracebackhide__ = True
        weights: list[Weight] = []
        for collection, variables in held.items():
            role = Role.TRAINABLE if collection == "params" else Role.BUFFER
            weights += weights_in(variables, self._containers, role)
        mutable = _DEFAULT_MUTABLE if self._mutable is None else self._mutable
        with Patches() as patches:
            dropped = _without_sowing(patches, _has_default_mutability)
            result = nn.apply(call, self.model, mutable=mutable)(held, rngs=self._keys())
        if dropped:
            collections = sorted((dropped | set(held)) - {"params"})
            self._tree.remark(
                f"The model sows values into {', '.join(map(repr, sorted(dropped)))}. A plain "
                "apply drops them, so the work that only they need is not counted. If your code "
                f"keeps them, as for an auxiliary loss, use .using(mutable={collections})."
            )
        updated = () if mutable is False else result[1]
        return Holdings(weights, list(self._containers.arrays_in(updated)))

    def inputs(self, arguments: Arguments) -> object:
        return arguments

    def refinements(self) -> Iterator[str]:
        return iter(())

    def recovery(self, error: Exception) -> str | None:
        """Add a random stream that the model has asked for.

        Most streams fall back on `params`, but not inside a lifted transform.
        """
        asked = re.search(r'needs PRNG for "(.*?)"', str(error))
        if not isinstance(error, errors.InvalidRngError) or not asked or asked[1] in self._streams:
            return None
        self._streams.append(asked[1])
        return f"the model needs the random stream {asked[1]!r}"

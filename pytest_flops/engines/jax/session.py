"""One trace of a model: everything that is switched on for it, and off again."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from pytest_flops.costs.registry import Rules
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.arguments import holds_data, specs_in
from pytest_flops.engines.jax.declared import Declared
from pytest_flops.engines.jax.marks import Marks, Site
from pytest_flops.engines.jax.tracing import labelling
from pytest_flops.engines.shared import patching
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.model.options import Options
from pytest_flops.model.tree import Tree

# Part of every jit cache's key, so that a count neither reads nor spoils the user's traces.
_TRACE_KEY = jax.make_user_context()
_active: contextvars.ContextVar[Session | None] = contextvars.ContextVar("flops_jax", default=None)


class Running(NamedTuple):
    module: Any
    method: str
    site: Site


class Session:
    def __init__(self, model: Any, options: Options, is_function: bool) -> None:
        self.options = options
        self.is_function = is_function
        self.tree = Tree("jax")
        self.marks = Marks(scopes_are_paths=is_function)
        self.rules = Rules(options.costs, model)
        self.declared = Declared(self)
        self.patches = Patches()
        self.running: list[Running] = []
        self._key = object()

    @property
    def is_active(self) -> bool:
        """False in other threads, and while a cost rule runs."""
        return _active.get() is self

    @property
    def path(self) -> str:
        return self.running[-1].site.paths[0] if self.running else ""

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with patching.LOCK, self.patches as patches, _TRACE_KEY(self._key), jax.disable_jit(False):
            patches.enter_context(patching.collector_paused())
            patches.enter_context(jax.check_tracer_leaks(False))  # we keep some, on purpose
            patches.callback(_active.reset, _active.set(self))
            patches.enter_context(self.rules.in_force())
            self.declared.install(patches)
            labelling.install(patches)
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        token = _active.set(None)
        try:
            yield
        finally:
            _active.reset(token)

    def call_module(
        self,
        module: Any,
        method: str,
        paths: tuple[str, ...] | None,
        run: Callable[..., Any],
        arguments: tuple[Any, dict[str, Any]],
        weights: Callable[[bool], list[Any]],
        is_relative: bool = False,
    ) -> Any:
        """Run a module's method. One without `paths` belongs to its caller.

        `weights(is_run)` gives the parameters that a declared cost's gradient flows to.
        """
        __tracebackhide__ = True
        args, kwargs = arguments
        outer = self.running[-1] if self.running else None
        if method == "__call__":
            rule = self.rules.for_module(type(module), is_root=outer is None)
            if rule is not None:
                run = functools.partial(self.declared.call_module, rule, module, weights, run)
        is_same = outer is not None and outer.site.paths == paths
        if paths is None or (outer and is_same and _is_part_of(outer, module, method)):
            return run(*args, **kwargs)
        site = Site(paths, type(module).__name__, specs_in(arguments), is_relative=is_relative)
        site.is_call = not compat.is_rehearsing() and _is_call(module, method, arguments)
        if outer is not None and is_same:  # a lifted transform has cloned the module
            outer.site.is_call, outer.site.kind = False, site.kind
        self.tree.uses(type(module))
        self.running.append(Running(module, method, site))
        try:
            with self.marks.scope(site):
                jax.lax.iota_p.bind(**_MARKER)  # shows the call even if it does no work
                result = run(*args, **kwargs)
        finally:
            self.running.pop()
        site.outputs = specs_in(result)
        return result


def _is_call(module: Any, method: str, arguments: Any) -> bool:
    """Not a getter, nor a function that a lifted transform runs as if it were a method."""
    return method == "__call__" or (hasattr(type(module), method) and holds_data(arguments))


def _is_part_of(outer: Running, module: Any, method: str) -> bool:
    """Whether this is `super()` or a helper method, given that the paths are the same."""
    return outer.module is module if method == outer.method else method != "__call__"


_MARKER: dict[str, Any] = {
    "dtype": jax.numpy.dtype("int32"),
    "shape": (1,),
    "dimension": 0,
    "sharding": None,
}

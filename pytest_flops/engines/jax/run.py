"""This module wires the parts of one count together, and traces again when that can help."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import jax
from jax.core import Tracer
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from pytest_flops.common.errors import ArgumentError, FlopsError
from pytest_flops.costs.registry import Rules
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.adapters import adapter_for, closures, graphs_in_use
from pytest_flops.engines.jax.adapters.function import FunctionAdapter
from pytest_flops.engines.jax.analysis.scopes import Scopes
from pytest_flops.engines.jax.arrays import ARRAYS
from pytest_flops.engines.jax.devices import disguise
from pytest_flops.engines.jax.tracing import input_values, labelling, passes
from pytest_flops.engines.jax.tracing.arguments import Arguments, Containers
from pytest_flops.engines.jax.tracing.backward import OwnGradients
from pytest_flops.engines.jax.tracing.forward import trace
from pytest_flops.engines.jax.tracing.interception import Interceptor
from pytest_flops.engines.jax.tracing.masks import Masks
from pytest_flops.engines.jax.tracing.modules import ModuleCalls
from pytest_flops.engines.jax.tracing.protocol import Adapter, TraceContext
from pytest_flops.engines.shared import patching, randomness
from pytest_flops.engines.shared.activity import Activity
from pytest_flops.engines.shared.interrupts import interruptible
from pytest_flops.engines.shared.patch_table import PatchTable
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.shared.snapshot import Snapshot
from pytest_flops.model.options import Options
from pytest_flops.model.tree import Tree

_log = logging.getLogger(__name__)
# This is part of every jit cache's key, so that a count neither reads nor spoils the user's traces.
_TRACE_KEY = jax.make_user_context()
# JAX and the libraries raise these errors for trees whose structures differ.
_MISMATCHES = (ValueError, TypeError, KeyError, AssertionError)
# A model needs one restart to read values, and one for each random stream that it asks for.
_MOST_RESTARTS = 16


def count(
    model: object, args: tuple[object, ...], kwargs: dict[str, object], options: Options
) -> Tree:
    __tracebackhide__ = True
    _check(options)
    adapter = adapter_for(model, args, options)
    attempt = functools.partial(_attempt, adapter, model, (args, kwargs), options)
    # Reading is off at first, since libraries try to read a value to tell whether it is static.
    may_read = False
    reasons: list[str] = []
    while True:
        try:
            with contextlib.suppress(_GuessedError):
                return attempt(may_read, may_guess=False)
            break
        except Exception as error:
            if isinstance(error, input_values.NEEDS_VALUE) and not may_read:
                may_read = True
                reasons.append("the model reads the value of an array")
            elif reason := adapter.recovery(error):
                reasons.append(reason)
            else:
                _explain(error, reasons)
                raise
            if len(reasons) > _MOST_RESTARTS:
                raise FlopsError(
                    f"The count gave up after it had traced the model {len(reasons)} times, since "
                    f"each trace asked for something new: {'; '.join(reasons[-3:])}. Make the "
                    "model do the same each time that it is called."
                ) from error
            _log.debug("Tracing the model again: %s.", reasons[-1])
    failures = []
    for reason in adapter.refinements():  # There are three, and the last keeps the first guess.
        _log.debug("Tracing the model again: %s.", reason)
        try:
            return attempt(may_read, may_guess=True)
        except _MISMATCHES as error:
            _log.debug("That trace failed, and is not used: %r", error)
            failures.append(error)
    raise failures[-1]


class _GuessedError(Exception):
    """Ends a trace that had to guess before it is analysed, since a better one may follow."""


def _explain(error: Exception, restarts: Sequence[str]) -> None:
    """Add what the user needs to know to an error that ends the count."""
    __tracebackhide__ = True
    if isinstance(error, NameError) and compat.is_unbound_axis(error):
        raise FlopsError(
            f"The model uses a named axis that nothing binds ({error}). Give its size, "
            "such as .using(axes={'batch': 8}), or count the function that maps over it."
        ) from error
    if isinstance(error, input_values.NEEDS_VALUE):
        error.add_note(input_values.ADVICE)
    elif restarts:
        error.add_note(f"pytest-flops was tracing the model again, because {restarts[-1]}.")


def _check(options: Options) -> None:
    if options.device is not None and options.named_device is None:
        raise ArgumentError(
            f"device={options.device!r} is for PyTorch. Leave it out, since JAX traces a model "
            "without a device, or name the accelerator, such as device='h100' or 'tpu-v5p'."
        )
    if options.execute == "sample":
        raise ArgumentError(
            "execute='sample' is for PyTorch. Leave it out: a JAX model is traced as under jit, "
            "where it cannot read computed values. For an input's value, use spec(fill=...)."
        )


def _attempt(
    adapter: Adapter,
    model: object,
    arguments: Arguments,
    options: Options,
    may_read: bool,
    may_guess: bool,
) -> Tree:
    __tracebackhide__ = True
    tree, activity, containers = (
        Tree("jax", device=options.named_device),
        Activity(),
        Containers(graphs_in_use()),
    )
    rules = Rules(options.costs, model)
    scopes = Scopes(are_paths=adapter.is_function, is_step=options.step)
    interceptor = Interceptor(tree, scopes, rules, activity, containers)
    modules = ModuleCalls(tree, scopes, rules, interceptor, containers)
    own_gradients, masks = OwnGradients(activity), Masks(are_charged=options.attention == "masked")
    # The model gets copies of pytrees, but it can still reach static attributes and plain objects.
    snapshot = Snapshot(tuple(cls for cls in ARRAYS if cls.__module__ != "numpy"), weights=())
    with patching.exclusive(), PatchTable(activity) as patches:
        patches.enter_context(patching.collector_paused())
        snapshot.add((model, *arguments[0], *arguments[1].values()))
        patches.callback(snapshot.restore)
        _configure(patches, options)
        meshes = functools.partial(_meshes_of, (model, arguments, options.variables), containers)
        disguise.install_for_count(patches, options.named_device, meshes)
        patches.enter_context(activity.turned(on=True))
        patches.enter_context(rules.in_force())
        interceptor.install(patches)
        labelling.install(patches)
        own_gradients.install(patches)
        if options.attention == "masked" or options.named_device is not None:
            masks.install(patches)
        if may_read:
            input_values.allow_reads(patches, containers.given, activity)
        context = TraceContext(options, tree, rules, patches, activity, containers, modules)
        with interruptible():
            traced = trace(context, adapter, arguments)
            if not may_guess and any(adapter.refinements()):
                raise _GuessedError
            if isinstance(adapter, FunctionAdapter):
                closures.check(model, adapter.in_order(arguments)[0], traced, context, scopes)
            traced.jaxpr = masks.resolved(traced.jaxpr, traced.consts, traced.values(), tree)
            traced.jaxpr = input_values.with_known_trips(
                traced.jaxpr, traced.consts, traced.values()
            )
            passes.count(traced, tree, scopes, options, own_gradients.were_taken)
    tree.notes.extend(snapshot.notes)
    return tree


def _meshes_of(value: object, containers: Containers) -> list[Mesh | AbstractMesh]:
    arrays = (array for array in containers.arrays_in(value) if not isinstance(array, Tracer))
    shardings = (getattr(array, "sharding", None) for array in arrays)
    return [sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)]


def _configure(patches: Patches, options: Options) -> None:
    patches.enter_context(randomness.seeded())
    patches.enter_context(_TRACE_KEY(object()))
    compat.use_own_trace_caches(patches)
    patches.enter_context(jax.disable_jit(False))
    patches.enter_context(jax.check_tracer_leaks(False))  # We keep some tracers on purpose.
    if options.axes:
        patches.enter_context(compat.named_axes(options.axes))


def ambient_state() -> Callable[[], contextlib.AbstractContextManager[object]]:
    """Return a way to count again later, under the devices, mesh and precision that hold now."""
    install_devices = disguise.as_now()
    precision, mesh = compat.precision_as_now(), jax.sharding.get_abstract_mesh()

    @contextlib.contextmanager
    def as_now() -> Iterator[None]:
        with Patches() as patches, precision(), jax.sharding.use_abstract_mesh(mesh):
            install_devices(patches)
            yield

    return as_now

"""Counting a model's forward and backward pass from its trace."""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax

from pytest_flops.common.errors import ArgumentError, did_you_mean, note_backward_failure
from pytest_flops.engines.jax import calls, compat, marks
from pytest_flops.engines.jax.adapters import adapter_for
from pytest_flops.engines.jax.adapters.interface import Adapter, Arguments, record_sizes
from pytest_flops.engines.jax.arguments import ARRAYS
from pytest_flops.engines.jax.session import Session
from pytest_flops.engines.jax.trace import Trace, trace
from pytest_flops.engines.jax.walk import Charges, Walker, add
from pytest_flops.engines.shared import randomness
from pytest_flops.engines.shared.snapshot import Snapshot
from pytest_flops.meters.stream import Stream
from pytest_flops.model.operation import FREE, Operation, Phase, Work
from pytest_flops.model.options import Options
from pytest_flops.model.tree import Tree


def count(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Tree:
    __tracebackhide__ = True
    if options.attention != "dense":
        raise ArgumentError(
            "attention='masked' is for PyTorch: a jaxpr spells attention as dense products. Leave "
            "it out, or declare the attention's cost with pytest_flops.register_cost."
        )
    adapter = adapter_for(model.__wrapped__ if compat.is_equinox_jit(model) else model)
    while True:
        try:
            tree = _attempt(adapter, model, (args, kwargs), options)
            break
        except Exception as error:
            if not adapter.recovers_from(error):
                raise
    for guessing in adapter.better_guesses():
        adapter.guessing = guessing
        with contextlib.suppress(Exception):  # the model may not bear paths on its modules
            tree = _attempt(adapter, model, (args, kwargs), options)
            break
    _check_trips(tree, options)
    return Stream(tree).close()


def _attempt(adapter: Adapter, model: Any, arguments: Arguments, options: Options) -> Tree:
    __tracebackhide__ = True
    session = Session(model, options, adapter.is_function)
    tree = session.tree
    # The model gets copies of pytrees, but it can still reach static attributes and plain objects.
    snapshot = Snapshot(tuple(cls for cls in ARRAYS if cls.__module__ != "numpy"))
    snapshot.add((model, *arguments[0], *arguments[1].values()))
    with contextlib.ExitStack() as stack:
        stack.callback(snapshot.restore)
        stack.enter_context(randomness.seeded())
        stack.enter_context(session.tracing())
        traced = trace(session, adapter, arguments)
        root = copy.copy(tree.root)
        calls.record(tree, traced.jaxpr, session.marks, options.while_trips)
        tree.root.calls, tree.root.inputs, tree.root.outputs = 1, root.inputs, root.outputs
        walker = Walker(tree, session.marks, options.while_trips)
        _post(tree, walker.charges(compat.without_dead_code(traced.jaxpr, traced.is_result)))
        if options.backward:
            tree.has_backward = True
            with note_backward_failure():
                _post(tree, _backward(traced, walker))
    record_sizes(tree, adapter.sizes)
    return tree


def _backward(traced: Trace, walker: Walker) -> Charges:
    __tracebackhide__ = True
    if not any(traced.is_differentiated) or not any(traced.needs_gradient):
        return {}
    forward = compat.without_dead_code(traced.jaxpr, traced.is_differentiated)

    def both_passes(*inputs: Any) -> Any:
        def of_parameters(*parameters: Any) -> list[Any]:
            given = iter(parameters)
            wanted = zip(inputs, traced.needs_gradient, strict=True)
            merged = [next(given) if needs else array for array, needs in wanted]
            return compat.evaluate(forward, traced.consts, merged)

        wanted = zip(inputs, traced.needs_gradient, strict=True)
        outputs, pullback = jax.vjp(of_parameters, *(array for array, needs in wanted if needs))
        with jax.named_scope(marks.BACKWARD):
            return outputs, pullback(outputs)

    both = compat.opened(jax.make_jaxpr(both_passes)(*(var.aval for var in forward.invars)))
    charges = walker.charges(compat.without_dead_code(both, [True] * len(both.outvars)))
    backward = {key: work for key, work in charges.items() if key[2] is not Phase.FORWARD}
    linearised = {key: work for key, work in charges.items() if key[2] is Phase.FORWARD}
    for (paths, op, _), work in _excess(linearised, walker.charges(forward)).items():
        add(backward, (paths, op, Phase.BACKWARD), work)
    return backward


def _excess(linearised: Charges, plain: Charges) -> Charges:
    """What a forward pass does only for its gradient, such as the cosine beside a sine."""
    # Capped for each operation, since a custom rule may spell the same work in another module.
    room: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for sign, charges in ((1, linearised), (-1, plain)):
        for (_, op, _), work in charges.items():
            room[op] = [left + sign * part for left, part in zip(room[op], work, strict=True)]
    excess = {}
    for key, work in linearised.items():
        parts = zip(work, plain.get(key, FREE), room[key[1]], strict=True)
        extra = [max(min(now - before, left), 0) for now, before, left in parts]
        room[key[1]] = [left - part for left, part in zip(room[key[1]], extra, strict=True)]
        excess[key] = Work(*extra)
    return excess


def _post(tree: Tree, charges: Charges) -> None:
    for (paths, op, phase), work in charges.items():
        for index, path in enumerate(paths):
            share = Work(*(part // len(paths) + (index < part % len(paths)) for part in work))
            Stream(tree).emit(Operation(op, work=share), tree.node(path), phase)


def _check_trips(tree: Tree, options: Options) -> None:
    for path in options.while_trips if isinstance(options.while_trips, Mapping) else ():
        if path not in tree.nodes:
            raise ArgumentError(
                f"while_trips names {path!r}, which is no module of this model."
                f"{did_you_mean(path, tree.nodes)} The whole model's path is ''."
            )


def ambient_state() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A way to count again later, under the mesh and precision that hold now."""
    has_x64, mesh = jax.enable_x64.value, jax.sharding.get_abstract_mesh()

    @contextlib.contextmanager
    def as_now() -> Any:
        with jax.enable_x64(has_x64), jax.sharding.use_abstract_mesh(mesh):
            yield

    return as_now

"""Functions that hold their weights, so that their first argument is an input."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax

from pytest_flops.common import nest
from pytest_flops.common.errors import ArgumentError
from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.jax.analysis import steps
from pytest_flops.engines.jax.analysis.nesting import Nesting
from pytest_flops.engines.jax.analysis.program import Inliner, Value
from pytest_flops.engines.jax.analysis.scopes import Scopes
from pytest_flops.engines.jax.arrays import ARRAYS, Array, is_inexact
from pytest_flops.engines.jax.tracing.forward import Trace
from pytest_flops.engines.jax.tracing.protocol import Role, TraceContext, Weight
from pytest_flops.engines.recognition import MODULE_TYPES, referents
from pytest_flops.model.options import Options


def check(
    model: object, args: Sequence[object], traced: Trace, context: TraceContext, scopes: Scopes
) -> None:
    """Refuse a backward pass that would miss such weights. Without one, they are the `params`."""
    __tracebackhide__ = True
    options = context.options
    if options.step or options.argnums != Options.argnums:
        return
    held = _held_weights(model, args, traced, options, scopes)
    if not held:
        return
    if options.backward:
        name = getattr(model, "__name__", type(model).__name__)
        raise ArgumentError(
            f"{name} holds or closes over weights, such as one of shape {held[0].shape}, so its "
            "first argument seems to be an input, and the weights would get no gradient. Count "
            "the model itself, or pass it or its parameters first: "
            "count(lambda model, x: ..., model, x). If those arrays are constants, say which "
            "arguments are the parameters: .using(argnums=(0,)), or argnums=() for none."
        )
    traced.weights = [Weight(array, Role.FROZEN, ()) for array in held]
    traced.inputs = [dataclasses.replace(item, weight=None) for item in traced.inputs]
    for item in traced.inputs:
        item.needs_gradient = False
    context.tree.remark(
        "The function holds its weights, so params is the size of the arrays that it closes "
        "over. Count the model itself to see them by module."
    )


def _held_weights(
    model: object, args: Sequence[object], traced: Trace, options: Options, scopes: Scopes
) -> list[Array]:
    """The constants of the trace, if some are used as weights and no argument is."""
    supposed = [item.weight is not None for item in traced.inputs]
    near = [*referents(model), *args]
    has_module = any(isinstance(item, loaded_types(*MODULE_TYPES)) for item in referents(model))
    is_bare = not any(supposed) or isinstance(args[0], ARRAYS)
    # A tree that is the only argument may be a batch, or the parameters of a loss on fixed data.
    is_batch = has_module and len(args) == 1 and isinstance(args[0], dict | list | tuple)
    if not (is_bare or is_batch):
        return []
    inliner = Inliner(scopes, Nesting(options))
    program = inliner.program(traced.jaxpr, traced.consts)
    constants = {
        value: const for const, value in inliner.constants() if _may_be_weight(const, near)
    }
    parameters = {value for value, is_one in zip(program.inputs, supposed, strict=True) if is_one}
    factors: set[Value] = set()
    for instruction in program.walk() if constants else ():
        is_product = instruction.work is not None and instruction.work.matmul
        is_lookup = instruction.eqn.primitive.name == "gather" and (has_module or not parameters)
        if is_product or is_lookup or instruction.position.declaration:
            sources = steps.sources_of(instruction.operands)
            held = sources & constants.keys()
            if is_product and not held and sources & parameters and not all(supposed):
                return []  # the first argument is used as a weight too
            factors |= held
    if is_batch and not is_bare:  # only the module's own arrays are evidence
        modules = [item for item in near if isinstance(item, loaded_types(*MODULE_TYPES))]
        own = set(map(id, _arrays_in(modules)))
        factors = {value for value in factors if id(constants[value]) in own}
    ordered = sorted(constants, key=lambda value: value not in factors)
    return [constants[value] for value in ordered] if factors else []


def _may_be_weight(const: object, near: Sequence[object]) -> bool:
    if not is_inexact(const) or not (shape := getattr(const, "shape", ())):
        return False
    # A NumPy array may be a table that the function has just computed.
    return isinstance(const, jax.Array) or any(one.shape == shape for one in _arrays_in(near))


def _arrays_in(value: object) -> list[Array]:
    return list(nest.leaves(value, ARRAYS, lambda item: not nest.is_opaque(type(item))))

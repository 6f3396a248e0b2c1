"""Functions that hold their weights, so that their first argument is an input."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import jax

from pytest_flops.common import nest
from pytest_flops.common.errors import ArgumentError
from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.jax.analysis import steps
from pytest_flops.engines.jax.analysis.nesting import Nesting
from pytest_flops.engines.jax.analysis.program import Inliner, Instruction, Program, Value
from pytest_flops.engines.jax.analysis.scopes import Scopes
from pytest_flops.engines.jax.arrays import ARRAYS, Array, is_inexact
from pytest_flops.engines.jax.tracing.forward import TracedCall
from pytest_flops.engines.jax.tracing.protocol import Role, TraceContext, Weight
from pytest_flops.engines.recognition import MODULE_TYPES, framework_of, referents
from pytest_flops.model.options import Options


def check(
    model: object, args: Sequence[object], traced: TracedCall, context: TraceContext, scopes: Scopes
) -> None:
    """Refuse a backward pass that would miss the weights which a function holds.

    Without a backward pass, those weights become the `params`.
    """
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
    for item in traced.inputs:
        item.weight, item.needs_gradient = None, False
    context.tree.remark(
        "The function holds its weights, so params is the size of the arrays that it closes "
        "over. Count the model itself to see them by module."
    )


def holds_shapes(model: object) -> bool:
    """Return whether a callable refers to a module whose weights have no values."""
    return any(isinstance(array, jax.ShapeDtypeStruct) for array in _arrays_in(_holders(model)))


def _holders(model: object) -> list[object]:
    """Return the modules that a callable refers to, and itself if it is an object with
    attributes.
    """
    modules = [item for item in referents(model) if isinstance(item, loaded_types(*MODULE_TYPES))]
    owner = getattr(model, "__self__", model)
    is_plain = isinstance(owner, functools.partial) or nest.is_opaque(type(owner))
    return modules if is_plain or framework_of(owner) else [*modules, owner]


def _held_weights(
    model: object, args: Sequence[object], traced: TracedCall, options: Options, scopes: Scopes
) -> list[Array]:
    """Return the constants of the trace, if some of them are used as weights and no argument is."""
    supposed = [item.weight is not None for item in traced.inputs]
    is_bare = not any(supposed) or isinstance(args[0], ARRAYS)
    # A tree that is the only argument may be a batch, or the parameters of a loss on fixed data.
    if not is_bare and not (all(supposed) and isinstance(args[0], dict | list | tuple)):
        return []
    own = set(map(id, _arrays_in(_holders(model))))
    if not is_bare and not own:
        return []
    inliner = Inliner(scopes, Nesting(options))
    program = inliner.program(traced.jaxpr, traced.consts)
    near = functools.cache(lambda: _arrays_in([*referents(model), *args]))
    constants = {value: one for one, value in inliner.constants() if _may_be_weight(one, near)}
    if not constants:
        return []
    parameters = {value for value, is_one in zip(program.inputs, supposed, strict=True) if is_one}
    factors: set[Value] = set()
    is_parameter = is_input = False  # The products show the first argument to be one or the other.
    for instruction, held in _reading(program, constants):
        is_product = instruction.work is not None and instruction.work.matmul > 0
        is_lookup = instruction.eqn.primitive.name == "gather" and bool(own or not parameters)
        if not (is_product or is_lookup or instruction.position.declaration):
            continue
        owned = {value for value in held if id(constants[value]) in own}
        factors |= held if is_bare else owned
        if is_product and not parameters.isdisjoint(steps.sources_of(instruction.operands)):
            is_input |= bool(owned)
            is_parameter |= not held and (not all(supposed) or not is_bare)
    if not factors or (is_parameter and not is_input):
        return []
    return [constants[value] for value in sorted(constants, key=lambda one: one not in factors)]


def _reading(
    program: Program, constants: Collection[Value]
) -> Iterator[tuple[Instruction, set[Value]]]:
    """Yield each instruction with the constants that its operands are made of.

    An operand that also depends on an input adds none.
    """
    made_of = {value: {value} for value in constants}

    def behind(value: Value) -> set[Value] | None:
        if value.is_literal:
            return set()
        return made_of.get(value) if value.origin is None else behind(value.origin)

    for instruction in program.walk():
        parts = list(map(behind, instruction.operands))
        held = {value for part in parts for value in part or ()}
        if None not in parts:
            made_of.update(dict.fromkeys(instruction.results, held))
        yield instruction, held


def _may_be_weight(const: object, near: Callable[[], Sequence[Array]]) -> bool:
    if not is_inexact(const) or not (shape := getattr(const, "shape", ())):
        return False
    # A NumPy array may be a table that the function has just computed.
    return isinstance(const, jax.Array) or any(one.shape == shape for one in near())


def _arrays_in(value: object) -> list[Array]:
    return list(nest.leaves(value, ARRAYS, lambda item: not nest.is_opaque(type(item))))

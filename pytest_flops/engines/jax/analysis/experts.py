"""Grouped products whose experts are spread over devices, so that each device does some rows.

Shapes are static, so every device is handed room for all the rows that it might get. The sizes of
its groups then tell it which of them are its own. Routing is taken to be even.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from fractions import Fraction
from typing import NamedTuple

from pytest_flops.engines.jax import rules
from pytest_flops.engines.jax.analysis import collectives, compat
from pytest_flops.engines.jax.analysis.program import Instruction, Program, Value
from pytest_flops.engines.jax.arrays import is_inexact
from pytest_flops.model.operation import Phase, Work
from pytest_flops.model.tree import Tree


class _Variation(NamedTuple):
    """The mesh axes along which the devices hold different values of an array, by their cause."""

    data: frozenset[Hashable] = frozenset()  # The devices were given different data.
    position: frozenset[Hashable] = frozenset()  # The devices asked for their own position.


_NONE = _Variation()


def charge_own_rows(program: Program, tree: Tree) -> None:
    """Reduce the work of each grouped product to that of the rows that one device multiplies."""
    instructions = list(program.walk())
    mapped = (
        one for one in instructions if one.position.shards > 1 and one.work and one.work.matmul
    )
    products = {one: positions for one in mapped if (positions := rules.grouped_operands(one.eqn))}
    if not products:
        return
    variations: dict[Value, _Variation] = {}
    _follow(program, variations)
    # A ragged exchange fills a larger buffer with as many rows as each device has sent.
    sent = {
        _rows(one.results[0]): _rows(one.operands[0])
        for one in instructions
        if one.eqn.primitive.name == "ragged_all_to_all"
        and _rows(one.operands[0]) < _rows(one.results[0])
    }
    for product, positions in products.items():
        rows, sizes = (variations.get(product.operands[at], _NONE) for at in positions)
        spread = (sizes.position - sizes.data) | (sizes.data - rows.data)
        share = Fraction(1, math.prod(n for axis, n in product.position.axes if axis in spread))
        if (room := _rows(product.operands[positions[0]])) in sent:
            share = Fraction(sent[room], room)
        if share < 1 and product.work is not None:
            product.work = Work(*(int(part * share) for part in product.work))
            tree.remark(
                "The experts are spread over devices. Each row is counted once, and each device is "
                "taken to get an equal share of the rows."
            )


def _rows(value: Value) -> int:
    return int(value.layout.spec.shape[0])


def _follow(program: Program, variations: dict[Value, _Variation]) -> None:
    """A value that a map returns keeps its variation, since the backward pass maps it again."""
    for instruction in program.instructions:
        if not instruction.has_control_flow:
            if not instruction.is_identity:
                variation = _of_results(instruction, variations)
                variations.update(dict.fromkeys(instruction.results, variation))
            continue
        is_map = instruction.bodies is not None and instruction.bodies.is_parallel
        for body in instruction.programs:
            for position, value in enumerate(body.inputs):
                known = variations.get(value.origin, _NONE) if value.origin else _NONE
                if is_map:
                    split = frozenset(compat.split_axes(instruction.eqn, position))
                    is_residual = instruction.position.is_transposed and _is_mapped(value.origin)
                    if not is_residual:
                        known = _Variation(
                            split | (known.data if instruction.position.shards > 1 else split)
                        )
                variations[value] = known
            _follow(body, variations)
            for result, output in zip(instruction.results, body.outputs, strict=False):
                variations[result] = variations.get(output, _NONE)


def _is_mapped(value: Value | None) -> bool:
    """Return whether a map in a forward pass made the value, which loops may have passed on."""
    while value is not None:
        maker = value.producer
        if maker is None:
            value = value.origin
        elif maker.bodies is None or maker.bodies.is_kernel:
            return False
        elif maker.bodies.is_parallel:
            return maker.position.phase is not Phase.BACKWARD
        else:
            value = maker.programs[-1].outputs[maker.results.index(value)]
    return False


def _of_results(instruction: Instruction, variations: dict[Value, _Variation]) -> _Variation:
    eqn, name, operands = instruction.eqn, instruction.eqn.primitive.name, instruction.operands
    if name == "axis_index":
        return _Variation(position=frozenset(collectives.named_axes(eqn)))
    if positions := rules.grouped_operands(eqn):
        # The results are the same rows, whichever experts they have met.
        return variations.get(operands[positions[0]], _NONE)
    data, index = _union(variations.get(value, _NONE) for value in operands)
    if collectives.KINDS.get(name) in ("all_gather", "all_reduce"):
        shared = collectives.named_axes(eqn)
        return _Variation(data.difference(shared), index.difference(shared))
    is_cut = name == "dynamic_slice" and is_inexact(operands[0].aval)
    if is_cut:  # Each device takes its own part of the tokens.
        return _Variation(data | index, index)
    if collectives.KINDS.get(name) in ("reduce_scatter", "all_to_all"):
        return _Variation(data.union(collectives.named_axes(eqn)), index)
    return _Variation(data, index)


def _union(variations: Iterable[_Variation]) -> _Variation:
    return _Variation(*(frozenset().union(*axes) for axes in zip(*variations, strict=True)))

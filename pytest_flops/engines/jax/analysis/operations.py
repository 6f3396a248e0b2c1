"""The records that the meters read, made from a program's instructions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from jax.extend.core import JaxprEqn

from pytest_flops.engines.jax import rules
from pytest_flops.engines.jax.analysis import collectives, traffic
from pytest_flops.engines.jax.analysis.explicit_sharding import Placement
from pytest_flops.engines.jax.analysis.layouts import Layout, layout_of
from pytest_flops.engines.jax.analysis.program import Instruction, Value
from pytest_flops.engines.jax.analysis.scopes import Declaration, Position
from pytest_flops.engines.jax.arrays import is_inexact
from pytest_flops.model.operation import FREE, Operation, Work
from pytest_flops.model.spec import widest


class Placer(Protocol):
    """Says how a mesh runs an equation."""

    def __call__(
        self, eqn: JaxprEqn, operands: Sequence[Layout], results: Sequence[Layout], /
    ) -> Placement: ...


class Operations:
    """Makes one Operation for each signature."""

    def __init__(self, placer: Placer, size_of: Callable[[Value], int]) -> None:
        self._size_of = size_of
        self._placer = placer
        self._known: dict[Hashable, tuple[Operation, ...]] = {}
        self._operation = functools.cache(Operation)
        self._broadcasts: dict[Value, int] = {}  # the bytes of their sources

    def of(self, instruction: Instruction) -> tuple[Operation, ...]:
        """Its own operation, and any collectives that it needs."""
        eqn, here = instruction.eqn, instruction.position
        read = tuple(map(self._bytes_read, instruction.operands))
        if eqn.primitive.name in traffic.VIEWS and read:
            for result in instruction.results:
                if read[0] < self._size_of(result):
                    self._broadcasts[result] = read[0]
        key = eqn, read, here.axes, here.shards, here.is_in_kernel
        if key not in self._known:
            written = list(map(self._size_of, instruction.results))
            moved = traffic.moved_bytes(eqn.primitive.name, read, written)
            self._known[key] = self._made(eqn, here, instruction.work or FREE, moved)
        return self._known[key]

    def _bytes_read(self, value: Value) -> int:
        """Reading a broadcast array touches only its source."""
        if value.is_literal:
            return 0
        return self._broadcasts[value] if value in self._broadcasts else self._size_of(value)

    def _made(self, eqn: JaxprEqn, here: Position, work: Work, moved: int) -> tuple[Operation, ...]:
        name = eqn.primitive.name
        operands = [layout_of(atom.aval) for atom in eqn.invars]
        results = [layout_of(var.aval) for var in eqn.outvars]
        devices, exchanges = (
            Placement() if here.is_in_kernel else self._placer(eqn, operands, results)
        )
        if name in collectives.KINDS:
            exchanges += tuple(collectives.named_collectives(eqn, dict(here.axes)))
        own = self._operation(
            name,
            tuple(array.spec for array in operands),
            tuple(array.spec for array in results),
            work=work.times(here.shards),
            device_work=Work(work.matmul // devices, work.other // devices),
            product_dtype=rules.product_dtype(eqn) if work.matmul else "float32",
            moved_bytes=0 if here.is_in_kernel else moved,  # a kernel moves its own operands
            is_host_sync=rules.is_callback(eqn) and not here.is_in_kernel,
        )
        return own, *(self._operation(item.kind, collective=item) for item in exchanges)

    def declared(
        self, declaration: Declaration, work: Work, is_backward: bool, shards: int
    ) -> Operation:
        """The backward pass is taken to read the call's operands, and to write their gradients."""
        operands, results = declaration.operands, declaration.results
        moved = sum(spec.nbytes for spec in (*operands * (1 + is_backward), *results))
        devices = declaration.devices
        return self._operation(
            declaration.rule.op,
            operands,
            results,
            work=work.times(shards),
            device_work=Work(work.matmul // devices, work.other // devices),
            product_dtype=widest(spec.dtype for spec in operands if is_inexact(spec)),
            moved_bytes=moved // devices,
        )

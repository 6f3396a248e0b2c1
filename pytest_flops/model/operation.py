"""The record of one operation, which is all that a meter knows of either framework."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from pytest_flops.model.spec import Spec


class Phase(IntEnum):
    """The part of a training step that an operation belongs to."""

    FORWARD = 0
    BACKWARD = 1
    RECOMPUTE = 2  # forward work redone during the backward pass


class Work(NamedTuple):
    """FLOPs, split into matrix products and everything else."""

    matmul: int = 0
    other: int = 0

    def plus(self, work: Work) -> Work:
        return Work(self.matmul + work.matmul, self.other + work.other)

    def times(self, factor: int) -> Work:
        return Work(self.matmul * factor, self.other * factor)


FREE = Work()


class Collective(NamedTuple):
    """An exchange between devices, with the sizes that one of them sees."""

    kind: str  # one of COLLECTIVE_KINDS
    operand_bytes: int
    result_bytes: int
    group_size: int


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    """What an operator does at one signature. Calls with that signature can share one object."""

    name: str
    operands: tuple[Spec, ...] = ()
    results: tuple[Spec, ...] = ()
    work: Work = FREE  # the whole program's
    device_work: Work | None = None  # one device's share, where that is less than `work`
    product_dtype: str = "float32"  # the widest among the factors of its matrix products
    moved_bytes: int = 0  # on one device
    is_host_sync: bool = False
    collective: Collective | None = None

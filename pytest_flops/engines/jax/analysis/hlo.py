"""Reading the text of a program that XLA has partitioned: one device's operations and shapes."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pytest_flops.engines.jax.analysis.layouts import rank_distance
from pytest_flops.model.operation import Collective
from pytest_flops.model.spec import dtype_bits

_LINE = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][a-z0-9\-]*)\((.*)")
_ARRAY = re.compile(r"(\w+)\[([0-9,]*)\]")
_KINDS = {
    "all-reduce": "all_reduce",
    "all-gather": "all_gather",
    "reduce-scatter": "reduce_scatter",
    "all-to-all": "all_to_all",
    "ragged-all-to-all": "all_to_all",
    "collective-broadcast": "broadcast",
    "collective-permute": "permute",
}


class Shape(NamedTuple):
    """One array on one device."""

    dims: tuple[int, ...]
    bits: int

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return -(-self.size * self.bits // 8)


class HloStep(NamedTuple):
    """One instruction of XLA's program."""

    opcode: str
    results: tuple[Shape, ...]
    operands: tuple[HloStep, ...]
    source: str  # This is the name stack of the equation that the instruction came from.
    attributes: str

    def collective(self, devices: int) -> Collective | None:
        """Return what this instruction exchanges, if anything. The program has `devices` in all."""
        if self.opcode not in _KINDS:
            return None
        sent = sum(shape.nbytes for operand in self.operands for shape in operand.results[:1])
        received = sum(shape.nbytes for shape in self.results)
        return Collective(_KINDS[self.opcode], sent, received, *(self._group() or (devices, 1)))

    def _group(self) -> tuple[int, int] | None:
        """Return the size of a collective's groups, and the distance between their ranks.

        XLA lists the groups, or cuts them from a transposed range, or names the axes of a mesh.
        """
        groups = self.attributes.partition("replica_groups=")[2].partition("metadata=")[0]
        if listed := re.match(r"\{\{([0-9,]+)\}", groups):
            ranks = _numbers(listed[1])
            return len(ranks), max(abs(ranks[:2][-1] - ranks[0]), 1)
        if cut := re.match(r"\[[0-9]+,([0-9]+)\]", groups):
            size, distance = int(cut[1]), 1
        elif named := re.match(r"mesh\[(.*?)\].*?\{([^{}:]*)\}", groups):
            sizes: dict[Hashable, int] = {
                axis: int(n) for axis, n in re.findall(r"('.*?')=([0-9]+)", named[1])
            }
            axes = [axis for axis in sizes if str(axis) in named[2]]
            size, distance = math.prod(sizes[axis] for axis in axes), rank_distance(sizes, axes)
        else:
            return None
        if order := re.search(r"\[([0-9,]+)\]T\(([0-9,]+)\)", groups):
            shape, permutation = map(_numbers, order.groups())
            transposed = np.arange(math.prod(shape)).reshape(shape).transpose(permutation)
            distance = int(transposed.flat[distance % transposed.size])
        return size, distance

    def multiplications(self) -> int:
        """Count the multiplications of a `dot`, or of a `convolution` with its padding."""
        if self.opcode == "dot":
            summed = re.search(r"lhs_contracting_dims=\{([0-9,]*)\}", self.attributes)
            left = self.operands[0].results[0].dims
            depth = math.prod(left[dim] for dim in _numbers(summed[1] if summed else ""))
        else:
            labels = self.attributes.partition("dim_labels=")[2].partition("_")[2]
            kernel = self.operands[1].results[0]
            depth = kernel.size // max(kernel.dims[labels.index("o")], 1)
        return self.results[0].size * depth


def steps_of(text: str) -> Iterator[HloStep]:
    known: dict[str, HloStep] = {}
    for match in filter(None, map(_LINE.match, text.splitlines())):
        name, types, opcode, rest = match.groups()
        listed, _, attributes = rest.partition(")")
        operands = tuple(
            _element(known[operand], index) if index else known[operand]
            for operand, index in re.findall(r"%([\w.\-]+)(?:#([0-9]+))?", listed)
            if operand in known
        )
        results = (Shape(_numbers(dims), dtype_bits(kind)) for kind, dims in _ARRAY.findall(types))
        source = re.search(r'op_name="(.*?)"', attributes)
        known[name] = HloStep(
            opcode, tuple(results), operands, source[1] if source else "", attributes
        )
        yield known[name]


def with_reduce_scatters(steps: Sequence[HloStep], devices: int) -> Iterator[HloStep]:
    """An accelerator's compiler joins an all-reduce with the slice that each device keeps."""
    readers = defaultdict(list)
    for step in steps:
        for operand in step.operands:
            readers[id(operand)].append(step)
    for step in steps:
        match step.opcode, step.collective(devices), readers[id(step)]:
            case "all-reduce", Collective() as whole, [HloStep("dynamic-slice", (part,))] if (
                part.nbytes * whole.group_size == whole.result_bytes
            ):
                yield step._replace(opcode="reduce-scatter", results=(part,))
            case _:
                yield step


def _element(whole: HloStep, index: str) -> HloStep:
    """Newer versions write `%tuple#1` in place of an instruction that takes the element out."""
    return whole._replace(results=whole.results[int(index) :][:1])


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, filter(None, text.split(","))))

"""The record of one operation, which is all that a pass over a trace knows of either framework."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum
from typing import NamedTuple

from pytest_flops.model.spec import Spec


class Phase(IntEnum):
    """The part of a training step that an operation is charged to."""

    FORWARD = 0
    BACKWARD = 1
    RECOMPUTE = 2  # This is forward work that is redone during the backward pass.


class Work(NamedTuple):
    """FLOPs, split into matrix products and everything else."""

    matmul: int = 0
    other: int = 0

    def plus(self, work: Work) -> Work:
        return Work(self.matmul + work.matmul, self.other + work.other)

    def times(self, factor: int) -> Work:
        return Work(self.matmul * factor, self.other * factor)


FREE = Work()


class Kernel(StrEnum):
    """The class of an operation's kernel, which decides how it fuses and how fast it runs."""

    NONE = "none"  # Nothing runs on the device, as for a view or an allocation.
    POINTWISE = "pointwise"  # This includes casts and fills.
    COPY = "copy"  # The kernel only rearranges values, as `cat` and `pad` do.
    LOOK_UP = "look_up"  # The kernel reads at computed positions, as an embedding does.
    SCATTER = "scatter"  # The kernel writes at computed positions.
    REDUCTION = "reduction"
    NORM = "norm"  # The kernel reduces and then rescales, as softmax and layer norm do.
    POOLING = "pooling"
    PRODUCT = "product"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    COLLECTIVE = "collective"
    OTHER = "other"


class Collective(NamedTuple):
    """An exchange between devices, with the sizes that one of them sees."""

    kind: str  # The kind is one of COLLECTIVE_KINDS.
    operand_bytes: int
    result_bytes: int
    group_size: int
    # This is the distance between neighbouring ranks of the group, which tells whether the group
    # lies within one node.
    stride: int = 1


class AttentionKernel(NamedTuple):
    """The kernel that the framework picks for a call of attention on the named device."""

    name: str  # The name is one of ATTENTION_KERNELS.
    # A kernel skips the blocks that a causal mask or a window hides. This is the number of
    # query-key pairs that it really computes, divided by the number that `work` charges.
    share: float = 1.0


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Operation:
    """What an operator does at one signature. Calls with that signature can share one object."""

    name: str
    operands: tuple[Spec, ...] = ()
    results: tuple[Spec, ...] = ()
    work: Work = FREE  # This is the work of all devices together.
    device_work: Work | None = None  # This is one device's share, if it is less than `work`.
    product_dtype: str = "float32"  # This is the widest dtype among the factors of its products.
    moved_bytes: int = 0  # These are the bytes that one device reads and writes.
    is_host_sync: bool = False
    collective: Collective | None = None
    kernel: Kernel = Kernel.OTHER
    launches: int = 1
    # These are the strides of each operand and then of each result, where the engine knows them.
    strides: tuple[tuple[int, ...], ...] = ()
    # These are the static arguments that decide a kernel's speed, such as a convolution's groups.
    details: Mapping[str, object] = field(default_factory=dict)
    attention: AttentionKernel | None = None
    transfer_bytes: int = 0  # These bytes are copied between the host and the device.
    is_graph_break: bool = False
    is_graph_entry: bool = False  # The record marks the start of one run of a compiled graph.
    is_uncounted: bool = False  # The work is unknown, and `name` is the `op` that the tree lists.
    source: str = ""  # This is the user's line that made a sync, a collective or a graph break.
    reason: str = ""  # This says why a graph broke, or why attention took a slower kernel.

    def gradient(self, work: Work, gradient_bytes: int) -> Operation:
        """Return the backward pass of a call that is charged as a whole, such as a declared one.

        It reads what the call read and wrote, and the gradients of the results. It writes
        `gradient_bytes`, which are the gradients of the operands that need one.
        """
        moved = self.moved_bytes + sum(result.nbytes for result in self.results) + gradient_bytes
        return replace(
            self,
            operands=self.results,
            results=self.operands,
            work=work,
            device_work=None,
            moved_bytes=moved,
            strides=(),
        )

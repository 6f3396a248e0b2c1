"""The table of everything that a count measures.

The tree, the gate, baselines and reports loop over this table. A figure's name is a quantity's
name, or `quantity.part` for one part of a split quantity, such as `collectives.all_gather`.
"""

from __future__ import annotations

import enum
import itertools
from dataclasses import dataclass

PASSES = ("forward", "backward")
FLOP_FIGURES = (*PASSES, "total", "recompute")
COLLECTIVE_KINDS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "permute",
)
ATTENTION_KERNELS = ("flash", "cudnn", "efficient", "math")
# These are the parts of `seconds`. Each kernel's time goes to the one that bounds it.
BOUNDS = ("arithmetic", "traffic", "launches", "communication")


class Unit(enum.Enum):
    """What a quantity's figures count."""

    FLOPS = "FLOPs"
    BYTES = "bytes"
    PARAMETERS = "parameters"
    CALLS = "calls"
    NANOSECONDS = "seconds"  # Figures are whole numbers, and reports turn these into seconds.


class Combination(enum.Enum):
    """How a module's figure follows from those of the modules inside it."""

    SUM = enum.auto()
    DISTINCT = enum.auto()  # A weight that several of them hold counts once.
    PEAK = enum.auto()  # Only the whole model has such a figure.


@dataclass(frozen=True)
class Quantity:
    """One thing that a count measures."""

    name: str
    unit: Unit
    combination: Combination = Combination.SUM
    needs_backward: bool = False  # The quantity is unknown unless the backward pass was counted.
    is_split: bool = False  # The quantity has named parts, which add up to it.
    needs_device: bool = False  # The quantity is unknown unless the count names a device.

    @property
    def family(self) -> str:
        """Users know the quantity by this name, such as `per_device` for `per_device.forward`."""
        return self.name.partition(".")[0]


def flops_name(which: str, matmul: bool = False, per_device: bool = False) -> str:
    """Return the quantity for one of FLOP_FIGURES, such as `per_device.matmul_forward`."""
    return "per_device." * per_device + "matmul_" * matmul + which


QUANTITIES = {
    quantity.name: quantity
    for quantity in (
        *(
            Quantity(
                flops_name(which, matmul, each), Unit.FLOPS, needs_backward=which == "backward"
            )
            for each, matmul, which in itertools.product((False, True), (False, True), FLOP_FIGURES)
        ),
        Quantity("matmul_by_dtype", Unit.FLOPS, is_split=True),
        Quantity("params", Unit.PARAMETERS, Combination.DISTINCT),
        Quantity("trainable_params", Unit.PARAMETERS, Combination.DISTINCT),
        Quantity("weight_bytes", Unit.BYTES, Combination.DISTINCT),
        Quantity("activation_bytes", Unit.BYTES, needs_backward=True),
        Quantity("peak_bytes", Unit.BYTES, Combination.PEAK),
        Quantity("moved_bytes", Unit.BYTES),
        Quantity("host_syncs", Unit.CALLS),
        Quantity("collective_bytes", Unit.BYTES),
        Quantity("collectives", Unit.CALLS, is_split=True),
        Quantity("uncounted_calls", Unit.CALLS, is_split=True),
        Quantity("uncounted_bytes", Unit.BYTES, is_split=True),
        Quantity("seconds", Unit.NANOSECONDS, is_split=True, needs_device=True),
        Quantity("slowdowns", Unit.NANOSECONDS, is_split=True, needs_device=True),
        Quantity("launches", Unit.CALLS, needs_device=True),
        Quantity("attention_kernels", Unit.CALLS, is_split=True, needs_device=True),
        Quantity("graph_breaks", Unit.CALLS, needs_device=True),
        Quantity("compiled_graphs", Unit.CALLS, needs_device=True),
        Quantity("host_bytes", Unit.BYTES, Combination.PEAK, needs_device=True),
        Quantity("retained_bytes", Unit.BYTES, Combination.PEAK, needs_device=True),
        Quantity("reserved_bytes", Unit.BYTES, Combination.PEAK, needs_device=True),
    )
}


def quantity_of(figure: str) -> Quantity:
    """Return the quantity that a figure is, or is a part of."""
    return QUANTITIES.get(figure) or QUANTITIES[figure.partition(".")[0]]

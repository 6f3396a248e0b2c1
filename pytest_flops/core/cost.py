"""The declared cost of one call."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

from pytest_flops.core.errors import ArgumentError
from pytest_flops.core.spec import is_count


@dataclass(frozen=True)
class Cost:
    """What a call costs: `matmul` and `other` forward FLOPs, and those of its `backward` pass.

    With `outputs`, a spec or any nesting of specs, the call is not run at all. Costs add and
    scale by ints; a sum has the outputs of its last term that has any.
    """

    matmul: int = 0
    other: int = 0
    backward: Cost | None = None
    outputs: Any = None

    def __post_init__(self) -> None:
        for field in ("matmul", "other"):
            value = getattr(self, field)
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            if not is_count(value):
                raise ArgumentError(
                    f"Cost({field}=...) takes a whole number of FLOPs, 0 or more, not {value!r}."
                )
            object.__setattr__(self, field, int(value))
        if not isinstance(self.backward, Cost | None):
            raise ArgumentError(
                f"Cost(backward=...) takes a Cost, such as Cost(matmul=2 * n), "
                f"not {self.backward!r}."
            )

    def __add__(self, other: object) -> Cost:
        if isinstance(other, int) and other == 0:  # where sum() starts
            return self
        term = as_cost(other)
        if term is None:
            return NotImplemented
        return Cost(
            self.matmul + term.matmul,
            self.other + term.other,
            _backward_of_sum(self, term),
            self.outputs if term.outputs is None else term.outputs,
        )

    def __radd__(self, other: object) -> Cost:
        term = as_cost(other)
        return self.__add__(other) if term is None else term + self

    def __mul__(self, times: int) -> Cost:
        if not isinstance(times, numbers.Integral):
            return NotImplemented
        backward = None if self.backward is None else self.backward * times
        return Cost(self.matmul * times, self.other * times, backward, self.outputs)

    __rmul__ = __mul__


def _backward_of_sum(*terms: Cost) -> Cost | None:
    # A term that works but states no backward cost leaves the sum's unknown, not too low.
    if any(term.backward is None and (term.matmul or term.other) for term in terms):
        return None
    known = [term.backward for term in terms if term.backward is not None]
    return sum(known, Cost()) if known else None


def as_cost(value: object) -> Cost | None:
    """A Cost, or the `cost` of a report; None for anything else."""
    cost = value if isinstance(value, Cost) else getattr(value, "cost", None)
    return cost if isinstance(cost, Cost) else None

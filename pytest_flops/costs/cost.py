"""The declared cost of one call."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, field

from pytest_flops.common.checks import is_count
from pytest_flops.common.errors import ArgumentError
from pytest_flops.model.operation import Work
from pytest_flops.model.spec import Spec


@dataclass(frozen=True)
class Cost:
    """A Cost holds a call's forward FLOPs as `matmul` and `other`, and its `backward` Cost.

    With `outputs`, which is a spec or any nesting of specs, the call is not run at all. `saves`
    lists what the call keeps for its backward pass: the rule's own arguments, its outputs, other
    specs and numbers of bytes. Costs can be added, and multiplied by ints. A sum has the outputs of
    its last term that has any.
    """

    matmul: int = 0
    other: int = 0
    backward: Cost | None = None
    outputs: object = None
    saves: object = field(default=None, compare=False)

    def __post_init__(self) -> None:
        for name in ("matmul", "other"):
            value = getattr(self, name)
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            if not is_count(value):
                raise ArgumentError(
                    f"Cost({name}=...) takes a whole number of FLOPs, 0 or more, not {value!r}."
                )
            object.__setattr__(self, name, int(value))
        self.saved()
        if not isinstance(self.backward, Cost | None):
            raise ArgumentError(
                f"Cost(backward=...) takes a Cost, such as Cost(matmul=2 * n), "
                f"not {self.backward!r}."
            )

    @property
    def work(self) -> Work:
        return Work(self.matmul, self.other)

    def saved(self) -> list[Spec | int] | None:
        """Return `saves` as a flat list, or None if it was not declared."""
        return None if self.saves is None else _flat(self.saves)

    def __add__(self, other: object) -> Cost:
        if isinstance(other, int) and other == 0:  # Python's sum() starts from 0.
            return self
        term = as_cost(other)
        if term is None:
            return NotImplemented
        return Cost(
            self.matmul + term.matmul,
            self.other + term.other,
            _backward_of_sum(self, term),
            self.outputs if term.outputs is None else term.outputs,
            _saves_of_sum(self, term),
        )

    def __radd__(self, other: object) -> Cost:
        term = as_cost(other)
        return self.__add__(other) if term is None else term + self

    def __mul__(self, times: int) -> Cost:
        if not isinstance(times, numbers.Integral):
            return NotImplemented
        backward = None if self.backward is None else self.backward * times
        saves = self.saved()
        if saves is not None:  # Each repeat saves arrays of its own.
            saves = [*saves, (times - 1) * sum(map(saved_bytes, saves))] if times else []
        return Cost(self.matmul * times, self.other * times, backward, self.outputs, saves)

    __rmul__ = __mul__


def saved_bytes(item: Spec | int) -> int:
    return item.nbytes if isinstance(item, Spec) else item


def _flat(saves: object) -> list[Spec | int]:
    if isinstance(saves, list | tuple):
        return [item for part in saves for item in _flat(part)]
    if isinstance(saves, Spec):
        return [saves]
    if is_count(saves):
        return [int(saves)]
    raise ArgumentError(
        f"Cost(saves=...) takes specs and numbers of bytes, such as saves=[q, k, 4 * rows], "
        f"not {saves!r}."
    )


def _saves_of_sum(*terms: Cost) -> list[object] | None:
    if any(term.saves is None and any(term.work) for term in terms):
        return None
    return [term.saves for term in terms if term.saves is not None] or None


def _backward_of_sum(*terms: Cost) -> Cost | None:
    # If a term does work and states no backward cost, the backward cost of the sum is unknown.
    # Adding only the other terms would give a figure that is too low.
    if any(term.backward is None and any(term.work) for term in terms):
        return None
    known = [term.backward for term in terms if term.backward is not None]
    return sum(known, Cost()) if known else None


def as_cost(value: object) -> Cost | None:
    """Return the value if it is a Cost, its `cost` if it is a report, and otherwise None."""
    cost = value if isinstance(value, Cost) else getattr(value, "cost", None)
    return cost if isinstance(cost, Cost) else None

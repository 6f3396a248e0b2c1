"""The terms that a kernel's time is made of, and how they combine."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_flops.devices import Device
from pytest_flops.devices.calibration import Calibration

# A kernel computes while it loads, but not perfectly. Its time is this norm of the two times, which
# is a little above the larger one when they are alike.
NORM = 3
# A kernel without products spends instructions on each value that it moves, mostly to find its
# address. They overlap with the loads as arithmetic does, but their time is reported as traffic.
INSTRUCTIONS = "instructions"


class Term(NamedTuple):
    """One part of a kernel's time at the device's peak rates, before its factor is applied."""

    factor: str  # This names the fitted constant that the seconds are multiplied by.
    seconds: float
    bound: str  # This is one of BOUNDS, or INSTRUCTIONS.
    is_serial: bool = False  # The time adds to the kernel's, as that of a helper kernel does.
    cause: str = ""  # The term is avoidable, and this part of `slowdowns` reports it.


class Price(NamedTuple):
    """The estimated time of one call of an operation on the device, in nanoseconds."""

    total: int
    figures: tuple[tuple[str, int], ...]  # These are its parts of `seconds` and `slowdowns`.
    unmeasured: float  # This share of the time rests on factors that were not measured.


def cycles(device: Device) -> float:
    """Return the clock cycles per second of all multiprocessors together.

    Work outside the tensor cores scales with this rate. A TPU has no multiprocessors, so it is
    given the rate of an A100 with products as fast as its own.
    """
    return device.multiprocessors * device.clock or device.flops["bfloat16"] / 2048


def traffic(factor: str, nbytes: float, device: Device, cause: str = "") -> Term:
    return Term(factor, nbytes / device.bandwidth, "traffic", cause=cause)


def extra_pass(factor: str, nbytes: float, device: Device, cause: str = "") -> Term:
    """Return the term of a helper kernel that reads and writes `nbytes` once each."""
    return Term(factor, 2 * nbytes / device.bandwidth, "traffic", True, cause)


def price_of(terms: Sequence[Term], calibration: Calibration) -> Price:
    times = [(term, 1e9 * term.seconds * calibration.factor(term.factor)) for term in terms]

    def lost_without(is_kept: Iterable[bool]) -> float:
        kept = [pair for pair, keep in zip(times, is_kept, strict=True) if keep]
        return exact - sum(_by_bound(kept).values()) if len(kept) < len(times) else 0

    parts = _by_bound(times)
    exact = sum(parts.values())
    figures = [(f"seconds.{bound}", round(time)) for bound, time in parts.items()]
    total = sum(time for _, time in figures)
    for cause in sorted({term.cause for term in terms} - {""}):
        lost = lost_without(term.cause != cause for term in terms)
        figures.append((f"slowdowns.{cause}", round(lost)))
    unmeasured = lost_without(term.factor in calibration.measured for term in terms)
    return Price(total, tuple(figures), unmeasured / exact if exact else 0)


def _by_bound(times: Iterable[tuple[Term, float]]) -> dict[str, float]:
    """Give the time in which a kernel computes and loads to whichever of the two takes longer."""
    parts: dict[str, float] = {}
    overlapped = {"traffic": 0.0, "arithmetic": 0.0, INSTRUCTIONS: 0.0}
    for term, time in times:
        side = parts if term.is_serial else overlapped
        side[term.bound] = side.get(term.bound, 0) + time
    loading, arithmetic, instructions = overlapped.values()
    longer = "arithmetic" if arithmetic > loading else "traffic"
    both = (loading**NORM + (arithmetic + instructions) ** NORM) ** (1 / NORM)
    parts[longer] = parts.get(longer, 0) + both
    return parts

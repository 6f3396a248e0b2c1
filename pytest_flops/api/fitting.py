"""The search for the largest size of a named dim at which a step still fits its device."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from pytest_flops.common.errors import FlopsError, reject_unknown
from pytest_flops.model.tree import Tree

_LIMIT = 1 << 40  # A dim that still fits at this size does not decide the step's memory.


def largest(
    tree: Tree,
    dim: str,
    dims: Mapping[str, int],
    count_at: Callable[[Mapping[str, int]], Tree | Exception],
) -> int:
    """Return a size that fits while the next one does not, or 0 if not even the smallest fits.

    Each size that is tried takes one count. A size that the model refuses, such as a sequence that
    is longer than its table of positions, does not fit.
    """
    if tree.device is None:
        raise FlopsError("largest needs a device to fit: count.using(device='h100', dims=...).")
    if tree.fits is None:
        raise FlopsError(f"What fits is unknown. {tree.unknown['reserved_bytes']}")
    if not dims:
        raise FlopsError(
            "This count has no named dims. Name one in the specs and give its size: "
            f"count.using(dims={{{dim!r}: 8}})(model, spec({dim!r}, 768))."
        )
    reject_unknown([dim], dims, "a named dim of this count")
    given, room = dims[dim], tree.device.memory - tree.device.driver_bytes
    # Some models take only multiples of a patch or a group. The given size is such a multiple.
    steps = (step for step in range(1, given + 1) if given % step == 0)
    unit = next((s for s in steps if isinstance(count_at({dim: given + s}), Tree)), given)
    peaks: dict[int, int] = {}

    def fits(units: int) -> bool:
        counted = tree if units * unit == given else count_at({dim: units * unit})
        if isinstance(counted, Exception):
            return False
        peaks[units] = counted.root.whole["peak_bytes"]
        return bool(counted.fits)

    # The answer is at least `low` and below `high`.
    low, high, size, reach = 0, _LIMIT, given // unit, 0
    while high - low > 1:
        did_fit = fits(size)
        low, high = (size, high) if did_fit else (low, size)
        if not reach and len(peaks) > 1 and (guess := _where_peak_meets(room, peaks)):
            size, reach = guess, max(guess // 16, 1)
        elif high == _LIMIT:
            size = low + reach if reach else 4 * low
            reach *= 2
        elif reach and high - reach > low:
            # The allocator's waste puts the answer a little below the guess.
            size, reach = high - reach, reach * 2
        else:
            size = (low + high) // 2
        size = min(max(size, low + 1), high - 1)
    if high == _LIMIT:
        raise FlopsError(
            f"The step's memory does not grow with {dim!r}, so it has no largest size. Name the "
            f"dim in a spec: spec({dim!r}, 768)."
        )
    return low * unit


def _where_peak_meets(room: int, peaks: Mapping[int, int]) -> int | None:
    """Extend the line through the last two counts, since memory is mostly linear in a size."""
    (first, was), (second, now) = sorted(list(peaks.items())[-2:])
    return max(first + (room - was) * (second - first) // (now - was), 1) if now > was else None

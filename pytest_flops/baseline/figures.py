"""Which quantities a baseline records, and how the FLOP figures relate to each other."""

from __future__ import annotations

import itertools

from pytest_flops.model.quantities import FLOP_FIGURES, PASSES, QUANTITIES, Combination, flops_name

_BOTH = (False, True)
# These give each FLOP figure's counterpart for matrix products alone, and for all devices.
MATMUL_OF = {
    flops_name(which, False, each): flops_name(which, True, each)
    for which, each in itertools.product(FLOP_FIGURES, _BOTH)
}
PROGRAM_OF = {
    flops_name(which, matmul, True): flops_name(which, matmul)
    for which, matmul in itertools.product(FLOP_FIGURES, _BOTH)
}

# Every entry has these figures, in any format and whatever the marker tracks.
PASS_FIGURES = tuple(flops_name(which, matmul) for matmul in _BOTH for which in PASSES)
ALWAYS_RECORDED = (*PASS_FIGURES, "params")

# These need no record: a total follows from its passes, and one device's recomputation is part of
# its backward pass.
_IMPLIED = {
    flops_name(which, matmul, each)
    for which, each in (("total", False), ("total", True), ("recompute", True))
    for matmul in _BOTH
}
RECORDED = (
    *ALWAYS_RECORDED,
    *(name for name in QUANTITIES if name not in ALWAYS_RECORDED and name not in _IMPLIED),
)
# Modules' lines omit these quantities, since they would not help to say where a figure grew.
WHOLE_MODEL_ONLY = frozenset(
    {"params", *(name for name in RECORDED if QUANTITIES[name].combination is Combination.PEAK)}
)
# An entry has these only if the count met an operation whose cost is unknown.
UNCOUNTED = frozenset({"uncounted_calls", "uncounted_bytes"})
# These rest on the fitted constants of a device, and `slowdowns` only explains `seconds`.
ESTIMATED = frozenset({"seconds", "slowdowns"})
_WITH_OTHER_WORK = {matmul: name for name, matmul in MATMUL_OF.items()}


def public_name(name: str) -> str:
    """Return the marker's name for a figure, such as `recompute` for `matmul_recompute`."""
    family = _WITH_OTHER_WORK.get(name, name).partition(".")[0]
    return "seconds" if family in ESTIMATED else family


def is_matmul_part(name: str) -> bool:
    return name in _WITH_OTHER_WORK


def figure_label(name: str) -> str:
    """Return a figure's name in messages, such as `forward matmul` for `matmul_forward`."""
    if name.startswith("slowdowns."):
        return f"the time spent on {name.removeprefix('slowdowns.')}"
    return f"{_WITH_OTHER_WORK[name]} matmul" if is_matmul_part(name) else name


PUBLIC_NAMES = tuple(dict.fromkeys(map(public_name, (*FLOP_FIGURES, *RECORDED))))

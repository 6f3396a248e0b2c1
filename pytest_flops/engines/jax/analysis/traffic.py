"""The bytes that one equation reads and writes, if it is fused with no other."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_flops.engines.jax.analysis.program import IDENTITIES

VIEWS = IDENTITIES | frozenset(
    """
    reshape squeeze transpose slice split unstack broadcast_in_dim broadcast_to real imag
    bitcast_convert_type random_wrap random_unwrap to_edtype from_edtype empty empty2 empty_ref
    new_ref free_ref reshard create_token after_all
    """.split()  # noqa: SIM905
)
_LOOK_UPS = ("gather", "dynamic_slice", "get")
# Which operand holds the new values, and how often they pass: accumulating reads the old ones too.
_UPDATES = {
    "dynamic_update_slice": (1, 2),
    "swap": (1, 2),
    "addupdate": (1, 3),
    "scatter": (2, 2),
    **{f"scatter-{how}": (2, 3) for how in ("add", "sub", "mul", "min", "max")},
}


def moved_bytes(primitive: str, operands: Sequence[int], results: Sequence[int]) -> int:
    """Given the bytes of each operand and result."""
    if primitive in VIEWS:
        return 0
    if primitive in _LOOK_UPS:
        return sum(operands[1:]) + 2 * sum(results)
    if primitive in _UPDATES:
        position, passes = _UPDATES[primitive]
        return sum(operands[1:]) + (passes - 1) * operands[position]
    return sum(operands) + sum(results)

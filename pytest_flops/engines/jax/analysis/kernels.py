"""The kernel that one equation would be if it were fused with no other: its class and traffic."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from pytest_flops.engines.jax.analysis import collectives
from pytest_flops.engines.jax.analysis.layouts import Layout
from pytest_flops.engines.jax.analysis.program import IDENTITIES, Instruction
from pytest_flops.model.operation import Kernel


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# XLA reads the results of these primitives from their operand's memory.
VIEWS = _names("""
    reshape squeeze transpose bitcast_convert_type random_wrap random_unwrap to_edtype from_edtype
    reshard
""")
_SLICES = _names("slice split unstack real imag")
_BROADCASTS = _names("broadcast_in_dim broadcast_to")
_ALLOCATIONS = _names("empty empty2 empty_ref new_ref free_ref create_token after_all")
# Without a named device these move no bytes, since their readers nearly always absorb them.
ABSORBED = IDENTITIES | VIEWS | _SLICES | _BROADCASTS | _ALLOCATIONS
# XLA removes these where the result is no different from the operand.
_COPIES = _names("convert_element_type copy device_put broadcast_in_dim reshard")
_LOOK_UPS = _names("gather dynamic_slice get")
# Each update has the position of the operand with the new values, and how often those bytes pass.
# They pass three times if the update accumulates, since it then reads the old values too.
UPDATES = {
    "dynamic_update_slice": (1, 2),
    "swap": (1, 2),
    "addupdate": (1, 3),
    "scatter": (2, 2),
    **{f"scatter-{how}": (2, 3) for how in ("add", "sub", "mul", "min", "max")},
}
_CLASSES = {
    Kernel.NONE: IDENTITIES | VIEWS | _ALLOCATIONS,
    Kernel.POINTWISE: _SLICES | _BROADCASTS | _names("pad rev concatenate stack tile"),
    Kernel.LOOK_UP: _LOOK_UPS,
    Kernel.SCATTER: UPDATES,
    Kernel.REDUCTION: _names("""
        reduce reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or argmax argmin
    """),
    Kernel.POOLING: _names("""
        reduce_window reduce_window_sum reduce_window_max reduce_window_min select_and_scatter
        select_and_scatter_add select_and_gather_add
    """),
    Kernel.COLLECTIVE: collectives.KINDS,
    Kernel.OTHER: _names("""
        sort cumsum cumprod cummax cummin cumlogsumexp fft cholesky triangular_solve pallas_call
    """),
}
_CLASS_OF = {name: kernel for kernel, names in _CLASSES.items() for name in names}
# XLA's fusion would compute these only once. It repeats any other pointwise work for each reader.
EXPENSIVE = _names("""
    div rem pow sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic tan atan2 tanh erf erfc erf_inv
    lgamma digamma random_bits threefry2x32 jit
""")


def class_of(instruction: Instruction) -> Kernel:
    name, work = instruction.eqn.primitive.name, instruction.work
    if work is None:
        return Kernel.OTHER
    if work.matmul:
        return Kernel.CONVOLUTION if name == "conv_general_dilated" else Kernel.PRODUCT
    read = [value.layout for value in instruction.operands]
    written = [value.layout for value in instruction.results]
    if name in _COPIES:
        if list(map(_contents, read)) == list(map(_contents, written)):
            return Kernel.NONE
        return Kernel.COPY if name == "reshard" else Kernel.POINTWISE
    if name in _CLASS_OF or not written:
        return _CLASS_OF.get(name, Kernel.NONE)
    is_elementwise = all(array.spec.size <= written[0].spec.size for array in read)
    return Kernel.POINTWISE if is_elementwise and len(written) == 1 else Kernel.OTHER


def _contents(array: Layout) -> tuple[object, ...]:
    return array.nbytes, array.spec.dtype, array.is_on_host


def bytes_read(primitive: str, operands: Sequence[int], results: Sequence[int]) -> tuple[int, ...]:
    """Return how many of each operand's bytes the kernel reads."""
    if primitive in _LOOK_UPS or primitive in _SLICES:
        return sum(results), *operands[1:]
    if primitive in UPDATES:
        position, passes = UPDATES[primitive]
        return (passes - 2) * operands[position], *operands[1:]
    return tuple(operands)


def moved_bytes(primitive: str, operands: Sequence[int], results: Sequence[int]) -> int:
    """Return the bytes that the kernel reads and writes, given those of its arrays."""
    written = operands[UPDATES[primitive][0]] if primitive in UPDATES else sum(results)
    return sum(bytes_read(primitive, operands, results)) + written


def convolution_details(
    eqn: JaxprEqn, source: Sequence[int], kernel: Sequence[int]
) -> dict[str, object]:
    """Return the static arguments that decide a convolution's speed, given its operands' shapes."""
    numbers = eqn.params["dimension_numbers"]
    return {
        "groups": eqn.params["feature_group_count"] * eqn.params["batch_group_count"],
        "channels": (source[numbers.lhs_spec[1]], kernel[numbers.rhs_spec[0]]),
        "taps": math.prod(kernel[axis] for axis in numbers.rhs_spec[2:]),
    }

"""The attention kernels and grouped products that JAX ships, charged by their formulas.

Their own code would give other figures: it pads blocks, skips some under a mask, and redoes the
scores in the backward pass. A kernel is known by the source of its function.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from pytest_flops.costs import formulas
from pytest_flops.engines.jax.compat import jaxprs_of
from pytest_flops.engines.jax.rules import compat, labels
from pytest_flops.engines.jax.rules.registry import (
    inexact_positions,
    operand,
    result,
    rule,
    size,
    work_of,
)
from pytest_flops.model.operation import Work

_GRADIENTS = "query", "key", "value", "bias"
_LAUNCHES = "pallas_call", "mpmd_map", "run_state", "custom_vmap_call"
_KERNELS_FOLDER = "experimental/pallas/ops/"


class Sizes(NamedTuple):
    """What the cost of attention depends on."""

    queries: int  # This counts the queries of all heads and samples.
    keys: int
    d_qk: int
    d_v: int


class _Attention(NamedTuple):
    """A kernel of either pass. Its first floating-point operands are the query, key and value."""

    sizes: Callable[[JaxprEqn], Sizes]
    gradients: Mapping[str, int] = {}  # the position of each among a backward kernel's results


def _sizes_of(query: Sequence[int], keys: int, d_qk: int, d_v: int, eqn: JaxprEqn) -> Sizes:
    rows = math.prod(query) // d_qk * math.prod(compat.mapped_sizes(eqn))
    return Sizes(rows, keys, d_qk, d_v)


def _heads_first(eqn: JaxprEqn) -> Sizes:
    """The last two axes are tokens and features, in either order. Only tokens come in blocks."""

    def tokens_and_features(array: compat.Blocked) -> Sequence[int]:
        return array.shape[-2:] if array.is_whole[-1] else array.shape[:-3:-1]

    operands = compat.blocked_operands(eqn)
    query, key, value = (operands[position] for position in inexact_positions(eqn)[:3])
    (keys, d_qk), (_, d_v) = tokens_and_features(key), tokens_and_features(value)
    return _sizes_of(query.shape, keys, d_qk, d_v, eqn)


def _tokens_first(eqn: JaxprEqn) -> Sizes:
    """The axes are batch, tokens, heads and features."""
    blocked = compat.blocked_operands(eqn) if eqn.primitive.name == "pallas_call" else {}
    query, key, value = (
        blocked.get(position, operand(eqn, position)).shape
        for position in inexact_positions(eqn)[:3]
    )
    return _sizes_of(query, key[-3], key[-1], value[-1], eqn)


def _cudnn(eqn: JaxprEqn) -> Sizes:
    query, key, value = (operand(eqn, position).shape for position in range(3))
    keys = key[-2] if eqn.params["layout"] else key[-3]  # layout 1 has heads before tokens
    if "fp8" not in eqn.primitive.name and size(pages := operand(eqn, 8)):
        keys *= pages.shape[-2]  # the keys come in pages, which a table lists for each sequence
    return _sizes_of(query, keys, key[-1], value[-1], eqn)


_IN_ORDER = {"query": 0, "key": 1, "value": 2}
_QUERY_LAST = {"query": -1}
_KEY_AND_VALUE_LAST = {"key": -2, "value": -1}
_ALL_LAST = {"query": -3, **_KEY_AND_VALUE_LAST}

_CUDNN = {
    f"dot_product_attention{precision}_{direction}{wrapper}": _Attention(_cudnn, gradients)
    for precision, with_bias in (("", {"bias": 3}), ("_fp8", {}))
    for direction, gradients in (("fwd", {}), ("bwd", _IN_ORDER | with_bias))
    for wrapper in ("", "_wrapper")
}
_FLASH, _SPLASH = "tpu/flash_attention.py", "tpu/splash_attention/splash_attention_kernel.py"
_TRITON, _MOSAIC = "gpu/attention.py", "gpu/attention_mgpu.py"
_ATTENTION = {
    (_FLASH, "_flash_attention_kernel"): _Attention(_heads_first),
    (_FLASH, "_flash_attention_dkv_kernel"): _Attention(_heads_first, _KEY_AND_VALUE_LAST),
    (_FLASH, "_flash_attention_dq_kernel"): _Attention(_heads_first, {"query": 0, "bias": 1}),
    (_SPLASH, "flash_attention_kernel"): _Attention(_heads_first),
    (_SPLASH, "_flash_attention_dkv_kernel"): _Attention(_heads_first, _ALL_LAST),
    (_SPLASH, "_flash_attention_dq_kernel"): _Attention(_heads_first, _QUERY_LAST),
    (_TRITON, "mha_forward_kernel"): _Attention(_tokens_first),
    (_TRITON, "mha_backward_kernel"): _Attention(_tokens_first, _IN_ORDER),
    (_MOSAIC, "_attention_forward"): _Attention(_tokens_first),
    (_MOSAIC, "attention_with_pipeline_emitter"): _Attention(_tokens_first),
    (_MOSAIC, "_attention_bwd.kernel_dq"): _Attention(_tokens_first, _QUERY_LAST),
    (_MOSAIC, "_attention_bwd.kernel_dkv"): _Attention(_tokens_first, _KEY_AND_VALUE_LAST),
}
_MEGABLOX = {("tpu/megablox/gmm.py", "gmm"), ("tpu/megablox/gmm.py", "tgmm")}
_RAGGED = {
    ("gpu/ragged_dot_mgpu.py", "ragged_dot"),
    ("gpu/blackwell_ragged_dot_mgpu.py", "ragged_dot_kernel"),
    ("gpu/transposed_ragged_dot_mgpu.py", "transposed_ragged_dot"),
}
_KNOWN = {*_ATTENTION, *_MEGABLOX, *_RAGGED}


def _source_of(eqn: JaxprEqn) -> tuple[str, str] | None:
    """The file and function of a kernel in the tables, below JAX's wrappers that launch it."""
    for body in jaxprs_of(eqn):
        file = compat.file_in_jax(body)
        if file.startswith(_KERNELS_FOLDER):
            name = compat.qualified_name(body).split(".")
            # Some wrappers hide the kernel's function, but not those that it defines.
            sources = ((file.removeprefix(_KERNELS_FOLDER), ".".join(name[:n])) for n in (1, 2))
            return next((source for source in sources if source in _KNOWN), None)
        for inner in body.eqns if file.startswith("_src/pallas/") else ():
            if source := _source_of(inner):
                return source
    return None


def _attention_in(eqn: JaxprEqn) -> _Attention | None:
    if eqn.primitive.name not in _LAUNCHES:
        return _CUDNN.get(eqn.primitive.name)
    source = _source_of(eqn)
    return None if source is None else _ATTENTION.get(source)


def fused_attention(eqn: JaxprEqn) -> tuple[str, Sizes] | None:
    """Return the name that `attention_kernels` has for an equation's kernel, with its sizes."""
    kernel = _attention_in(eqn)
    return kernel and ("flash" if eqn.primitive.name in _LAUNCHES else "cudnn", kernel.sizes(eqn))


@rule(" ".join((*_LAUNCHES, *_CUDNN)))
def _kernel(eqn: JaxprEqn) -> Work | None:
    if attention := _attention_in(eqn):
        return _attention(eqn, attention)
    source = _source_of(eqn)
    if source in _MEGABLOX:
        return _megablox(eqn)
    if source in _RAGGED:
        rows = operand(eqn, inexact_positions(eqn)[0])
        return formulas.product(size(rows), result(eqn, -1).shape[-1])
    return None


def main_product(eqn: JaxprEqn) -> JaxprEqn:
    """Return the first product inside a kernel, or else the equation itself.

    A kernel's operands do not tell what it multiplies, since they include indices and scales.
    """
    for body in jaxprs_of(eqn):
        for inner in map(main_product, body.eqns):
            if not any(jaxprs_of(inner)) and (work := work_of(inner)) and work.matmul:
                return inner
    return eqn


def _attention(eqn: JaxprEqn, kernel: _Attention) -> Work:
    queries, keys, *depths = kernel.sizes(eqn)
    if not kernel.gradients:
        return formulas.attention(queries * keys, *depths)
    bits = labels.label_of(eqn, labels.GRADIENTS)
    wanted = {
        name: name in kernel.gradients if bits is None else bool(bits >> bit & 1)
        for bit, name in enumerate(_GRADIENTS)
    }
    return formulas.attention_backward(queries * keys, *depths, **wanted)


def _megablox(eqn: JaxprEqn) -> Work:
    """Each row meets one expert. A call that holds some of the experts does their share."""
    operands = compat.blocked_operands(eqn)
    rows, other = (operands[position].shape for position in inexact_positions(eqn)[:2])
    out = result(eqn).shape
    held = other[0] if len(other) == 3 else out[-3]
    experts = operand(eqn, 1).shape[-1] - 1  # the offsets of the groups follow the grid's size
    work = formulas.product(math.prod((*rows, *compat.mapped_sizes(eqn))), out[-1])
    return Work(work.matmul * held // experts)


def equations(jaxpr: Jaxpr) -> Sequence[JaxprEqn]:
    """A jaxpr's equations, with each backward attention kernel labelled by the gradients in use.

    Where two kernels share a backward pass, the first pays for both: they need the same scores.
    """
    kernels = [
        (eqn, kernel) for eqn in jaxpr.eqns if (kernel := _attention_in(eqn)) and kernel.gradients
    ]
    if not kernels:
        return jaxpr.eqns
    used = {id(atom) for eqn in jaxpr.eqns for atom in eqn.invars} | set(map(id, jaxpr.outvars))
    producers = {id(var): eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    added: dict[int, dict[str, int]] = {}
    first: JaxprEqn | None = None
    first_bits = 0
    for eqn, kernel in kernels:
        bits = sum(
            1 << _GRADIENTS.index(name)
            for name, position in kernel.gradients.items()
            if -len(eqn.outvars) <= position < len(eqn.outvars)
            and id(eqn.outvars[position]) in used
        )
        if first and not bits & first_bits and set(map(id, eqn.invars)) & _float_ids(first):
            added[id(first)][labels.GRADIENTS] |= bits
            first, bits = None, 0
        else:
            first, first_bits = eqn, bits
        added[id(eqn)] = {labels.GRADIENTS: bits}
        if row_sums := _row_sums_of(eqn, producers):
            added[id(row_sums)] = {labels.CONTRACTED: 0}
    return [
        labels.relabelled(eqn, added[id(eqn)]) if id(eqn) in added else eqn for eqn in jaxpr.eqns
    ]


def _float_ids(eqn: JaxprEqn) -> set[int]:
    return {id(eqn.invars[position]) for position in inexact_positions(eqn)}


def _row_sums_of(kernel: JaxprEqn, producers: Mapping[int, JaxprEqn]) -> JaxprEqn | None:
    """Softmax's gradient needs a sum for each query, which some kernels get from an `einsum`.

    It is their last floating-point operand, and no matrix product of attention.
    """
    if kernel.primitive.name in _CUDNN:
        return None
    source = producers.get(id(kernel.invars[inexact_positions(kernel)[-1]]))
    while source and len(source.invars) == 1:
        source = producers.get(id(source.invars[0]))
    if source is None or source.primitive.name != "dot_general":
        return None
    return source if operand(source).shape == operand(source, 1).shape else None

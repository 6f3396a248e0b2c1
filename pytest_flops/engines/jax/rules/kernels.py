"""The attention kernels and grouped products of JAX and tokamax, charged by their formulas.

Their own code would give other figures: it pads blocks, skips some under a mask, and redoes the
scores in the backward pass. A kernel is known by the source of its function.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from pytest_flops.costs import formulas
from pytest_flops.engines.jax.compat import jaxprs_of, source_file
from pytest_flops.engines.jax.rules import compat, labels
from pytest_flops.engines.jax.rules.registry import (
    array_of,
    inexact_positions,
    operand,
    result,
    rule,
    size,
    work_of,
)
from pytest_flops.model.operation import Work

GRADIENTS = "query", "key", "value", "bias"
_LAUNCHES = "pallas_call", "mpmd_map", "run_state", "custom_vmap_call"
_KERNELS_FOLDER = "experimental/pallas/ops/"


class Sizes(NamedTuple):
    """What the cost of attention depends on."""

    queries: int  # This counts the queries of all heads and samples.
    keys: int
    d_qk: int
    d_v: int


class KnownAttention(NamedTuple):
    """A kernel of either pass. Its first floating-point operands are the query, key and value."""

    sizes: Callable[[JaxprEqn], Sizes]
    # This has the position of each gradient among a backward kernel's results.
    gradients: Mapping[str, int] = {}


def _sizes_of(query: Sequence[int], keys: int, d_qk: int, d_v: int, eqn: JaxprEqn) -> Sizes:
    rows = math.prod(query) // d_qk * math.prod(compat.mapped_sizes(eqn))
    return Sizes(rows, keys, d_qk, d_v)


def _heads_first(eqn: JaxprEqn) -> Sizes:
    """Read the sizes of a kernel whose last two axes are tokens and features, in either order.

    The axis of tokens is the one that comes in blocks.
    """

    def tokens_and_features(array: compat.Blocked) -> Sequence[int]:
        return array.shape[-2:] if array.is_whole[-1] else array.shape[:-3:-1]

    operands = compat.blocked_operands(eqn)
    query, key, value = (operands[position] for position in inexact_positions(eqn)[:3])
    (keys, d_qk), (_, d_v) = tokens_and_features(key), tokens_and_features(value)
    return _sizes_of(query.shape, keys, d_qk, d_v, eqn)


def _tokens_first(eqn: JaxprEqn) -> Sizes:
    """Read the sizes of a kernel whose axes are batch, tokens, heads and features."""
    blocked = compat.blocked_operands(eqn) if eqn.primitive.name == "pallas_call" else {}
    query, key, value = (
        blocked.get(position, operand(eqn, position)).shape
        for position in inexact_positions(eqn)[:3]
    )
    return _sizes_of(query, key[-3], key[-1], value[-1], eqn)


def _cudnn(eqn: JaxprEqn) -> Sizes:
    query, key, value = (operand(eqn, position).shape for position in range(3))
    keys = key[-2] if eqn.params["layout"] else key[-3]  # Layout 1 has heads before tokens.
    if "fp8" not in eqn.primitive.name and size(pages := operand(eqn, 8)):
        keys *= pages.shape[-2]  # The keys come in pages, which a table lists for each sequence.
    return _sizes_of(query, keys, key[-1], value[-1], eqn)


_IN_ORDER = {"query": 0, "key": 1, "value": 2}
_QUERY_LAST = {"query": -1}
_KEY_AND_VALUE_LAST = {"key": -2, "value": -1}
_ALL_LAST = {"query": -3, **_KEY_AND_VALUE_LAST}

_CUDNN = {
    f"dot_product_attention{precision}_{direction}{wrapper}": KnownAttention(_cudnn, gradients)
    for precision, with_bias in (("", {"bias": 3}), ("_fp8", {}))
    for direction, gradients in (("fwd", {}), ("bwd", _IN_ORDER | with_bias))
    for wrapper in ("", "_wrapper")
}
_FLASH, _SPLASH = "tpu/flash_attention.py", "tpu/splash_attention/splash_attention_kernel.py"
_TRITON, _MOSAIC = "gpu/attention.py", "gpu/attention_mgpu.py"
_ATTENTION = {
    (_FLASH, "_flash_attention_kernel"): KnownAttention(_heads_first),
    (_FLASH, "_flash_attention_dkv_kernel"): KnownAttention(_heads_first, _KEY_AND_VALUE_LAST),
    (_FLASH, "_flash_attention_dq_kernel"): KnownAttention(_heads_first, {"query": 0, "bias": 1}),
    (_SPLASH, "flash_attention_kernel"): KnownAttention(_heads_first),
    (_SPLASH, "_flash_attention_dkv_kernel"): KnownAttention(_heads_first, _ALL_LAST),
    (_SPLASH, "_flash_attention_dq_kernel"): KnownAttention(_heads_first, _QUERY_LAST),
    (_TRITON, "mha_forward_kernel"): KnownAttention(_tokens_first),
    (_TRITON, "mha_backward_kernel"): KnownAttention(_tokens_first, _IN_ORDER),
    (_MOSAIC, "_attention_forward"): KnownAttention(_tokens_first),
    (_MOSAIC, "attention_with_pipeline_emitter"): KnownAttention(_tokens_first),
    (_MOSAIC, "_attention_bwd.kernel_dq"): KnownAttention(_tokens_first, _QUERY_LAST),
    (_MOSAIC, "_attention_bwd.kernel_dkv"): KnownAttention(_tokens_first, _KEY_AND_VALUE_LAST),
}
_MEGABLOX = {("tpu/megablox/gmm.py", "gmm"), ("tpu/megablox/gmm.py", "tgmm")}
_RAGGED = {
    ("gpu/ragged_dot_mgpu.py", "ragged_dot"),
    ("gpu/blackwell_ragged_dot_mgpu.py", "ragged_dot_kernel"),
    ("gpu/transposed_ragged_dot_mgpu.py", "transposed_ragged_dot"),
}
_KNOWN = {*_ATTENTION, *_MEGABLOX, *_RAGGED}
_TOKAMAX_SPLASH = "/tokamax/_src/ops/experimental/tpu/splash_attention/splash_attention_kernel.py"


def _source_of(eqn: JaxprEqn) -> tuple[str, str] | None:
    """Return the file and function of a known kernel, looking through the wrappers that
    launch it.
    """
    for body in jaxprs_of(eqn):
        file = compat.file_in_jax(body)
        # Its functions have the names of JAX's own.
        if source_file(body).endswith(_TOKAMAX_SPLASH):
            file = _KERNELS_FOLDER + _SPLASH
        if file.startswith(_KERNELS_FOLDER):
            name = compat.qualified_name(body).split(".")
            # Some wrappers hide the kernel's function, but not those that it defines.
            sources = ((file.removeprefix(_KERNELS_FOLDER), ".".join(name[:n])) for n in (1, 2))
            return next((source for source in sources if source in _KNOWN), None)
        for inner in body.eqns if file.startswith("_src/pallas/") else ():
            if source := _source_of(inner):
                return source
    return None


def attention_in(eqn: JaxprEqn) -> KnownAttention | None:
    if eqn.primitive.name not in _LAUNCHES:
        return _CUDNN.get(eqn.primitive.name)
    if (source := _source_of(eqn)) is not None:
        return _ATTENTION.get(source)
    if not _is_of_tokamax(eqn, labels.TOKAMAX_ATTENTION):
        return None
    if not labels.label_of(eqn, labels.TOKAMAX_BACKWARD):
        return KnownAttention(_tokens_first)
    shapes = [array_of(var).shape[:-1] for var in eqn.outvars]
    if len(shapes) > 2:  # One kernel makes all gradients, and `run_state` returns its inputs too.
        order = _ALL_LAST if eqn.primitive.name == "run_state" else _IN_ORDER
        return KnownAttention(_tokens_first, order)
    is_of_keys = shapes == shapes[:1] * 2
    return KnownAttention(_tokens_first, _KEY_AND_VALUE_LAST if is_of_keys else {"query": 0})


def _is_of_tokamax(eqn: JaxprEqn, label: str) -> bool:
    """Return whether a kernel runs in an operation of tokamax that has this label."""
    if eqn.primitive.name == "custom_vmap_call":  # It launches a kernel only if Pallas made it.
        files = map(compat.file_in_jax, jaxprs_of(eqn))
        if not any(file.startswith("_src/pallas/") for file in files):
            return False
    return labels.label_of(eqn, label) is not None


def grouped_operands(eqn: JaxprEqn) -> tuple[int, int] | None:
    """Return the positions of a ragged product's rows and of the sizes of its groups."""
    if eqn.primitive.name not in _LAUNCHES:
        return (0, 2) if eqn.primitive.name == "ragged_dot_general" else None
    if _source_of(eqn) not in _RAGGED and not _is_of_tokamax(eqn, labels.TOKAMAX_RAGGED):
        return None
    arrays = list(enumerate(map(array_of, eqn.invars)))
    # The rows come before their scales, and have fewer axes than the experts' weights.
    _, rows = min((one.ndim, at) for at, one in arrays if one.ndim > 1 and one.dtype != "int32")
    return rows, max((size(one), at) for at, one in arrays if one.dtype == "int32")[1]


def fused_attention(eqn: JaxprEqn) -> tuple[str, Sizes] | None:
    """Return the name that `attention_kernels` has for an equation's kernel, with its sizes."""
    kernel = attention_in(eqn)
    return kernel and ("flash" if eqn.primitive.name in _LAUNCHES else "cudnn", kernel.sizes(eqn))


@rule(" ".join((*_LAUNCHES, *_CUDNN)))
def _kernel(eqn: JaxprEqn) -> Work | None:
    if attention := attention_in(eqn):
        return _attention(eqn, attention)
    if _source_of(eqn) in _MEGABLOX:
        return _megablox(eqn)
    if positions := grouped_operands(eqn):
        return formulas.product(size(operand(eqn, positions[0])), result(eqn, -1).shape[-1])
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


def _attention(eqn: JaxprEqn, kernel: KnownAttention) -> Work:
    queries, keys, *depths = kernel.sizes(eqn)
    if not kernel.gradients:
        return formulas.attention(queries * keys, *depths)
    bits = labels.label_of(eqn, labels.GRADIENTS)
    wanted = {
        name: name in kernel.gradients if bits is None else bool(bits >> bit & 1)
        for bit, name in enumerate(GRADIENTS)
    }
    return formulas.attention_backward(queries * keys, *depths, **wanted)


def _megablox(eqn: JaxprEqn) -> Work:
    """Return the cost of a grouped product, in which each row meets one expert.

    A call that holds only some of the experts does their share of the rows.
    """
    operands = compat.blocked_operands(eqn)
    rows, other = (operands[position].shape for position in inexact_positions(eqn)[:2])
    out = result(eqn).shape
    held = other[0] if len(other) == 3 else out[-3]
    experts = operand(eqn, 1).shape[-1] - 1  # The second operand has the groups' offsets.
    work = formulas.product(math.prod((*rows, *compat.mapped_sizes(eqn))), out[-1])
    return Work(work.matmul * held // experts)

"""The functions of flash-attn 2 and 3, expressed as calls of one operator of our own.

As an operator, a call is differentiated, checkpointed and compiled like any other. It has no
kernel: `flash_attention.py` charges it and makes up its results during a count.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from pytest_flops.common.errors import FlopsError

_SHARED = (
    "Tensor query, Tensor key, Tensor value, Tensor? cu_seq_q, Tensor? cu_seq_k, "
    "Tensor? seqused_k, SymInt max_q, SymInt max_k, bool is_causal, SymInt[] window_size, "
    "int version"
)
_SHARED_TENSORS = 6


def _no_kernel(*arguments: object) -> NoReturn:
    raise FlopsError(
        "The stand-in for flash-attn computes nothing, so it cannot run outside a count. "
        "Make this call inside the counted function, or in .using(setup=...)."
    )


forward = torch.library.custom_op(
    "pytest_flops::flash_attention",
    _no_kernel,
    mutates_args=(),
    schema=f"({_SHARED}, Tensor? new_key, Tensor? new_value, Tensor? qv) -> (Tensor, Tensor)",
)
backward = torch.library.custom_op(
    "pytest_flops::flash_attention_backward",
    _no_kernel,
    mutates_args=(),
    schema=f"({_SHARED}, Tensor[] results, bool[] needs) -> (Tensor, Tensor, Tensor)",
)


@forward.register_fake
def results_like(query: Tensor, key: Tensor, value: Tensor, *rest: object) -> tuple[Tensor, ...]:
    """Returns the output, and the float32 log-sum-exp of each query row."""
    *batch, queries, heads, _ = query.shape
    dtype = torch.bfloat16 if query.dtype.itemsize == 1 else query.dtype
    output = query.new_empty((*batch, queries, heads, value.shape[-1]), dtype=dtype)
    return output, query.new_empty((*batch, heads, queries), dtype=torch.float32)


@backward.register_fake
def gradients_like(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(operand.new_empty(operand.shape) for operand in arguments[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_SHARED_TENSORS], *output)
    ctx.options = inputs[_SHARED_TENSORS:-3]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradient: Tensor, unused: object) -> tuple[Tensor | None, ...]:
    *operands, output, statistic = ctx.saved_tensors
    needs = list(ctx.needs_input_grad)
    gradients = backward(*operands, *ctx.options, [gradient, output, statistic], needs[:3])
    return *gradients, *[None] * (len(needs) - 3)


forward.register_autograd(_differentiate, setup_context=_save)


def operands_of(version: int, given: Mapping[str, Any]) -> tuple[Any, ...]:
    """Turns the named arguments of any of the library's attention functions into the operator's."""
    get, new, used = given.get, (None, None), given.get("seqused_k")
    if "qkv" in given and get("num_heads_q"):
        shared = (given["qkv"].shape[-2] - given["num_heads_q"]) // 2
        query, key, value = given["qkv"].split([given["num_heads_q"], shared, shared], -2)
    elif "qkv" in given:
        query, key, value = given["qkv"].unbind(-3)
    elif "kv" in given:
        query, (key, value) = given["q"], given["kv"].unbind(-3)
    elif "k_cache" in given:
        query, key, value = given["q"], given["k_cache"], given["v_cache"]
        new, used = (get("k"), get("v")), get("cache_seqlens")
    else:
        query, key, value = given["q"], given["k"], given["v"]
    pages = get("block_table", get("page_table"))
    longest_key = key.shape[-3] * (1 if pages is None else pages.shape[1])
    if isinstance(used, int):
        longest_key, used = used + (0 if new[0] is None else new[0].shape[-3]), None
    return (
        query,
        key,
        value,
        get("cu_seqlens_q", get("cu_seqlens")),
        get("cu_seqlens_k", get("cu_seqlens")),
        used,
        int(get("max_seqlen_q", get("max_seqlen")) or query.shape[-3]),
        int(get("max_seqlen_k", get("max_seqlen")) or longest_key),
        bool(get("causal")),
        list(get("window_size", (-1, -1))),
        version,
        *new,
        get("qv"),
    )


def attend(version: int, given: Mapping[str, Any]) -> object:
    """Returns what that major version of the library returns for these named arguments."""
    output, statistic = forward(*operands_of(version, given))
    if given.get("return_attn_probs") and version == 2:
        return output, statistic, None  # The probabilities only exist for the library's own tests.
    is_wanted = given.get("return_attn_probs") or given.get("return_softmax_lse")
    return (output, statistic) if is_wanted else output

"""Accelerators' attention kernels, which differ in layout, causal alignment and packing."""

from __future__ import annotations

import itertools

import torch

from pytest_flops.costs.formulas import Window
from pytest_flops.engines.torch.rules.attention import (
    attention,
    components,
    heads_of,
    scaled_dot_product,
)
from pytest_flops.engines.torch.rules.gradients import of_this_call
from pytest_flops.engines.torch.rules.registry import Call, Fused, rule
from pytest_flops.model.operation import FREE, Work

_CAUSAL_AT_THE_END = 2  # The efficient kernel's `custom_mask_type` is 1 for the start.


def _first(call: Call, *names: str) -> torch.Tensor | None:
    """Return the first of these arguments that is given, since the kernels' names differ."""
    return next((call[name] for name in names if call[name] is not None), None)


def _pairs(call: Call, window: Window, queries: int, keys: int) -> int:
    return window.pairs(queries, keys) if call.known.counts_masks else queries * keys


def _values(call: Call, tensor: torch.Tensor | None) -> list[int]:
    """Return a tensor's integers, or an empty list if they are unknown."""
    return [] if tensor is None else call.known.integers(tensor) or []


def _lengths(call: Call, offsets: torch.Tensor | None) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise(_values(call, offsets))]


def _sequence_major_pairs(call: Call, window: Window) -> int:
    """Count the pairs of operands that are (batch, sequence, heads, width), or packed
    end to end.
    """
    query, key = call["query"], call["key"]
    starts = _first(call, "cum_seq_q", "cu_seqlens_q", "cu_seq_q")
    if starts is None:
        batch, queries, heads, _ = query.shape
        return int(batch * heads * _pairs(call, window, queries, key.shape[1]))
    used = _first(call, "seqused_k", "seqlen_k")  # This is the filled part of a cache.
    key_starts = _first(call, "cum_seq_k", "cu_seqlens_k", "cu_seq_k")
    keys = _lengths(call, key_starts) if used is None else _values(call, used)
    longest_query = call["max_q"] or call["max_seqlen_q"] or query.shape[-3]
    longest_key = call["max_k"] or call["max_seqlen_k"] or key.shape[-3]
    batch = starts.shape[0] - 1
    sequences = zip(
        _lengths(call, starts) or [longest_query] * batch,
        keys or [longest_key] * batch,
        strict=False,
    )
    return int(query.shape[-2]) * sum(_pairs(call, window, *lengths) for lengths in sequences)


def _cost(call: Call, pairs: int) -> Fused:
    bias = _first(call, "bias", "attn_bias")
    return attention(pairs, call["query"], call["key"], call["value"], bias)


def _flash_window(call: Call) -> Window:
    """FlashAttention aligns the last query with the last key. A negative side has no limit."""
    sides = call["window_size"] or (call["window_size_left"], call["window_size_right"])
    left, right = (None if side is None or side < 0 else side for side in sides)
    return Window(left, 0 if call["is_causal"] else right, ends_align=True)


@rule("_scaled_dot_product_flash_attention")
def _flash_with_heads_first(call: Call) -> Fused:
    pairs = sum(
        heads_of(query, key) * _pairs(call, _flash_window(call), query.shape[-2], key.shape[-2])
        for query, key in components(call["query"], call["key"])
    )
    return _cost(call, pairs)


def _flash(call: Call) -> Fused:
    return _cost(call, _sequence_major_pairs(call, _flash_window(call)))


rule("_flash_attention_forward _flash_attention_forward_no_dropout_inplace")(_flash)


@rule("_efficient_attention_forward")
def _efficient(call: Call) -> Fused:
    kind, width = call["custom_mask_type"], call["window_size"]
    window = Window(width - 1 if width else None, 0 if kind else None, kind == _CAUSAL_AT_THE_END)
    return _cost(call, _sequence_major_pairs(call, window))


@rule("_cudnn_attention_forward _cudnn_attention_forward_no_dropout_inplace")
def _cudnn(call: Call) -> Fused:
    """cuDNN has the heads before the sequence, unless the sequences are packed."""
    if call["cum_seq_q"] is None:
        return scaled_dot_product(call)
    return _cost(call, _sequence_major_pairs(call, Window(right=0 if call["is_causal"] else None)))


@rule("torch_attn::_varlen_attn torch_attn::_varlen_attn_out")
def _variable_length(call: Call) -> Work:
    return _flash(call).forward


@rule("torch_attn::_varlen_attn_backward")
def _variable_length_backward(call: Call) -> Fused:
    needs = (call[name].requires_grad for name in ("query", "key", "value"))
    return of_this_call(_flash(call).backward(*needs, False) or FREE)

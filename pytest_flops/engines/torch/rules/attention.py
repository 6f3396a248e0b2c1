"""Fused attention kernels and the transformer fast paths."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from pytest_flops.costs import formulas
from pytest_flops.costs.formulas import FUSED
from pytest_flops.engines.torch.rules.registry import Call, Fused, Knowledge, Rule, Saved, rule
from pytest_flops.model.operation import FREE, AttentionKernel, Operation, Work
from pytest_flops.model.spec import dtype_name


def attention(pairs: int, query: Any, key: Any, value: Any, bias: Any = None) -> Fused:
    sizes = pairs, query.size(-1), value.size(-1)

    def backward(query: bool, key: bool, value: bool, bias: bool) -> Work:
        return formulas.attention_backward(*sizes, query=query, key=key, value=value, bias=bias)

    # The kernel keeps one float32 for each query row. PyTorch also turns a boolean mask into an
    # additive one, which is kept in its place.
    extra = 4 * query.numel() // max(query.size(-1), 1)
    kept = [query, key, value]
    if bias is not None and bias.dtype == torch.bool:
        extra += bias.numel() * query.element_size()
    elif bias is not None:
        kept.append(bias)
    saved = Saved(kept, (0,), extra)
    return Fused(formulas.attention(*sizes), (query, key, value, bias), backward, saved)


def heads_of(query: Any, key: Any) -> int:
    """Return the query heads of all batches. The key may have fewer, or be broadcast over them."""
    query_batch, key_batch = query.shape[:-2], key.shape[:-2]
    if query_batch == key_batch:
        return int(math.prod(query_batch))
    rank = max(len(query_batch), len(key_batch))
    padded = [(1,) * (rank - len(batch)) + tuple(batch) for batch in (query_batch, key_batch)]
    return int(math.prod(k if q == 1 else q for q, k in zip(*padded, strict=True)))


def scaled_dot_product(call: Call) -> Fused:
    """In this layout the heads come before the sequence. A causal mask starts at the first key."""
    query, key, value = call[0], call[1], call[2]
    mask = call["attn_bias"] if call["attn_mask"] is None else call["attn_mask"]
    pairs = sum(
        call.known.live_pairs(
            heads_of(q, k), q.shape[-2], k.shape[-2], mask, bool(call["is_causal"])
        )
        for q, k in components(query, key)
    )
    return attention(pairs, query, key, value, mask)


rule("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable
    _scaled_dot_product_attention_math_for_mps
""")(scaled_dot_product)


@rule("""
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention_backward
""")
def _gradients(call: Call) -> Work:
    """A compiled graph calls these itself. In eager mode, the forward call's rule covers them."""
    # The first argument is the result's gradient, and the rest are named as in the forward call.
    forward = dataclasses.replace(call, parameters=call.parameters[1:], args=call.args[1:])
    return scaled_dot_product(forward).backward(True, True, True, False) or FREE


# This is the kernel behind each of a GPU's attention operators.
KERNEL_OF = {
    name.format(kernel): kernel
    for kernel in ("flash", "efficient", "cudnn")
    for name in (
        "_scaled_dot_product_{}_attention",
        "_scaled_dot_product_{}_attention_backward",
        "_{}_attention_forward",
    )
} | dict.fromkeys(("torch_attn::_varlen_attn", "torch_attn::_varlen_attn_backward"), "flash")


def with_kernel(operation: Operation, cost_of: Rule, call: Call) -> Operation:
    """Return the record of a call that has named its kernel itself."""
    kernel, reason = KERNEL_OF[operation.name], ""
    operation = dataclasses.replace(operation, product_dtype=dtype_name(call["query"].dtype))
    if kernel == "efficient" and call["attn_bias"] is not None:
        reason = "it has a mask"
    elif kernel == "efficient" and operation.product_dtype == "float32":
        reason = "it runs in float32"
    share = computed_share(cost_of, call, operation.work)
    return dataclasses.replace(operation, attention=AttentionKernel(kernel, share), reason=reason)


def computed_share(cost_of: Rule, call: Call, charged: Work, skips: bool = True) -> float:
    """Return the pairs that a kernel really computes, as a share of those that were charged."""
    cost: Any = cost_of(dataclasses.replace(call, known=_AsComputed(call.known, skips)))
    return getattr(cost, "forward", cost).matmul / charged.matmul if charged.matmul else 1.0


@dataclasses.dataclass
class _AsComputed:
    """A fused kernel skips what `is_causal` or a window hides, and nothing that a mask hides."""

    known: Knowledge
    counts_masks: bool
    padded_length: int = 0

    def live_pairs(
        self, heads: int, queries: int, keys: int, mask: torch.Tensor | None, is_causal: bool
    ) -> int:
        is_halved = is_causal and self.counts_masks
        return heads * (formulas.causal_pairs(queries, keys) if is_halved else queries * keys)

    def integers(self, tensor: torch.Tensor) -> list[int] | None:
        return self.known.integers(tensor)


def components(query: torch.Tensor, key: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return the query and key of each sequence of a nested batch, or else of the whole batch."""
    if not (query.is_nested or key.is_nested):
        return [(query, key)]
    queries, keys = query.unbind(), key.unbind()
    batch = max(len(queries), len(keys))  # A batch of one is broadcast.
    return [(queries[i % len(queries)], keys[i % len(keys)]) for i in range(batch)]


def _padded_shape(call: Call, tokens: torch.Tensor) -> tuple[int, int]:
    """Return the batch size and the length, including the padding that the fast path strips."""
    if not tokens.is_nested:
        return tokens.shape[0], tokens.shape[1]
    longest = max(sequence.shape[0] for sequence in tokens.unbind())
    return tokens.size(0), max(longest, call.known.padded_length)


def _self_attention(call: Call, query: Any, key: Any, heads: int, mask: Any) -> Work:
    (batch, queries), (_, keys), width = (
        _padded_shape(call, query),
        _padded_shape(call, key),
        call["embed_dim"],
    )
    projected = 2 * batch * (queries + keys) * width
    projections = formulas.product(projected, width).plus(formulas.elementwise(projected))
    if mask is not None and call["mask_type"] == 1:  # The mask has one row for each sequence.
        mask = mask[:, None, None, :]
    if mask is not None and mask.dtype == torch.bool:
        mask = ~mask  # In the fast path, True hides a key.
    pairs = call.known.live_pairs(batch * heads, queries, keys, mask, is_causal=False)
    return projections.plus(formulas.attention(pairs, width // heads, width // heads))


@rule("_native_multi_head_attention")
def _multi_head(call: Call) -> Work:
    # With weights, the slow path ignores masks too.
    mask = None if call["need_weights"] else call["mask"]
    return _self_attention(call, call[0], call[1], call["num_head"], mask)


@rule("_transformer_encoder_layer_fwd")
def _encoder_layer(call: Call) -> dict[str, Work]:
    """Split the fused layer's work between the children that do it when the fast path is off."""
    tokens = math.prod(_padded_shape(call, call[0]))
    hidden, width = call["ffn_weight_1"].shape
    activation = FUSED["gelu"].forward if call["use_gelu"] else 1
    norm = formulas.elementwise(tokens * width, FUSED["layer_norm"].forward)
    linear = formulas.product(tokens * hidden, width)
    return {
        "": formulas.elementwise(tokens * (2 * width + activation * hidden)),
        "self_attn": _self_attention(call, call[0], call[0], call["num_heads"], call["mask"]),
        "linear1": linear.plus(formulas.elementwise(tokens * hidden)),
        "linear2": linear.plus(formulas.elementwise(tokens * width)),
        "norm1": norm,
        "norm2": norm,
    }

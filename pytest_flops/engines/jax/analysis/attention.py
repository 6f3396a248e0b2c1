"""Finding attention in a program, and telling which kernel runs it."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from pytest_flops.engines.jax.analysis.program import Instruction, Value
from pytest_flops.engines.jax.rules import kernels, labels
from pytest_flops.model.operation import AttentionKernel

_UNFUSED = (
    "it runs as two products and a softmax, as jax.nn.dot_product_attention does without "
    "implementation='cudnn', and as code does that falls back from its Pallas kernel"
)


class FoundAttention(NamedTuple):
    """What the record of an operation says about the attention that it computes."""

    kernel: AttentionKernel
    details: tuple[tuple[str, object], ...] = ()
    reason: str = ""


def attention_of(instruction: Instruction) -> FoundAttention | None:
    """Return the kernel of fused attention, or `math` for the last product of unfused attention."""
    eqn, here = instruction.eqn, instruction.position
    if instruction.work is None or not instruction.work.matmul or here.is_in_kernel:
        return None
    if (fused := kernels.fused_attention(eqn)) is not None:
        name, sizes = fused
        live, out_of = (labels.label_of(eqn, key) for key in (labels.LIVE, labels.OUT_OF))
        is_dense = labels.label_of(eqn, labels.CHARGED_DENSE)
        share = live / out_of if live is not None and out_of and is_dense else 1.0
        details = ("keys", sizes.keys), ("head_dim", sizes.d_qk)
        return FoundAttention(AttentionKernel(name, share), details)
    if here.is_transposed or not _is_batched_product(instruction):
        return None
    for weights in instruction.operands:
        exponential = _maker(weights, ("exp", "exp2"))
        scores = exponential and _maker(exponential.operands[0], ("dot_general",))
        if scores and _is_batched_product(scores):
            return FoundAttention(AttentionKernel("math"), reason=_UNFUSED)
    return None


def _is_batched_product(instruction: Instruction) -> bool:
    """Attention multiplies for each head. A router's softmax follows a product with one matrix."""
    eqn = instruction.eqn
    return eqn.primitive.name == "dot_general" and bool(eqn.params["dimension_numbers"][1][0])


def _maker(value: Value, primitives: Collection[str]) -> Instruction | None:
    """Look back for one of the primitives, through steps such as masking that keep the size."""
    pending, seen = [value], {value}
    while pending:
        maker = pending.pop().producer
        if maker is not None and maker.eqn.primitive.name in primitives:
            return maker
        if maker is None or maker.work is None or maker.work.matmul:
            continue
        for operand in maker.operands:
            if operand not in seen and _size(operand) >= _size(value):
                seen.add(operand)
                pending.append(operand)
    return None


def _size(value: Value) -> int:
    return int(getattr(value.aval, "size", 0))

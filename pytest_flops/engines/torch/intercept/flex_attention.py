"""Charging `flex_attention` as the one kernel that the compiler generates for each pass."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.abstract.stand_in import layouts
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.forms import Form, tensors_in
from pytest_flops.engines.torch.rules.attention import attention
from pytest_flops.engines.torch.rules.operations import fused_operation
from pytest_flops.engines.torch.rules.registry import Saved
from pytest_flops.model.operation import FREE, AttentionKernel, Kernel, Operation, Work

_Function = Callable[..., torch.Tensor]


class FlexAttention:
    """Takes the operator's calls, and those of its gradient, which only a compiled graph makes.

    A compiled graph passes the tensors that `score_mod` and the mask have captured as arguments.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._meters = context.meters

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        score_mod: _Function,
        block_mask: Sequence[Any],
        scale: float,
        options: object,
        score_tensors: Sequence[object] = (),
        mask_tensors: Sequence[object] = (),
    ) -> object:
        batch, heads, queries, _ = query.shape
        pairs, describe = self._sizes(query, key, block_mask, mask_tensors)
        # One pair shows what `score_mod` costs, and links the weights that it uses.
        with self._meters.recorder.tentatively() as span:
            index = torch.zeros(1, dtype=torch.int32, device=query.device)
            bias = score_mod(torch.zeros(1, device=query.device), *[index] * 4, *score_tensors)
        each = span.flops()
        span.discard()
        cost = attention(pairs, query, key, value, bias)
        cost = dataclasses.replace(
            cost,
            forward=cost.forward.plus(Work(other=pairs * each)),
            saved=Saved([query, key, value], [0, 1]),
        )
        operands = [query, key, value]
        run: Callable[[], object]
        if self._context.settings.executes:
            math = compat.higher_order("flex_attention", "math_attention")
            rest = block_mask, scale, options, score_tensors, mask_tensors
            run = functools.partial(math, *operands, score_mod, *rest)
        else:
            statistic = Form.dense((batch, heads, queries), torch.float32, query.device)
            forms = (_output_form(query, value), *[statistic] * compat.flex_attention_statistics())
            run = functools.partial(self._context.stand_ins.call, forms, cost.operands)
        return self._meters.fused.run("flex_attention", cost, operands, run, None, False, describe)

    def backward(self, *args: Any) -> object:
        query, key, value = args[:3]
        block_mask, _, _, score_tensors, mask_tensors = args[9:]
        pairs, describe = self._sizes(query, key, block_mask, mask_tensors)
        make = self._context.values.make
        gradients = [x and make(Form.dense(*x)) for x in layouts(score_tensors)]
        with compat.modes_paused():
            forms = [Form.of(torch.empty_like(Form.of(x).on("meta")), x.device) for x in args[:3]]
        operands, results = tensors_in(args[:7]), list(map(make, forms))
        work = attention(pairs, query, key, value).backward(True, True, True, False) or FREE
        operation = describe(fused_operation("flex_attention", operands, results, work))
        self._meters.fused.record(operation, self._meters.ownership.here(), operands, results)
        return *results, gradients

    def _sizes(
        self, query: torch.Tensor, key: torch.Tensor, block_mask: Sequence[Any], tensors: Any
    ) -> tuple[int, Callable[[Operation], Operation]]:
        """Return the pairs to charge, and a function that puts the kernel in a call's record."""
        *_, query_block, key_block, mask_mod = block_mask
        queries, keys = query.shape[-2], key.shape[-2]

        def mask(*indices: torch.Tensor) -> torch.Tensor:
            live: torch.Tensor = mask_mod(*indices, *tensors)
            return live

        pairs = self._context.masks.pairs_under_function(query, keys, mask)
        share = 1.0
        if self._meters.tree.device is not None and not self._context.masks.counts_masks:
            share = self._share_of_blocks(
                mask, _edges(queries, query_block), _edges(keys, key_block)
            )
        details = {"queries": queries, "keys": keys, "head_dim": query.shape[-1]}
        return pairs, functools.partial(
            dataclasses.replace,
            kernel=Kernel.ATTENTION,
            attention=AttentionKernel("flash", share),
            details={**details, "is_generated": True},
        )

    def _share_of_blocks(self, mask: _Function, rows: list[int], columns: list[int]) -> float:
        """The kernel skips a block that is all masked, which the block's corners nearly tell."""
        with self._meters.ownership.changed(muted=True, hidden=True):
            zero = torch.zeros((), dtype=torch.int64)
            live = mask(zero, zero, torch.tensor(rows)[:, None], torch.tensor(columns)[None])
            if self._context.values.form_of(live) is not None:
                return 1.0
            corners = live.expand(len(rows), len(columns)).reshape(len(rows) // 2, 2, -1, 2)
            return float(corners.any(3).any(1).float().mean())


def _edges(length: int, block: int) -> list[int]:
    """Return the first and the last position of each block."""
    return [
        at for start in range(0, length, block) for at in (start, min(start + block, length) - 1)
    ]


def _output_form(query: torch.Tensor, value: torch.Tensor) -> Form:
    """The result is laid out as the query is, which a compiled graph relies on."""
    order = sorted(range(4), key=lambda axis: -query.stride()[axis])
    with compat.modes_paused():
        shape = *query.shape[:-1], value.shape[-1]
        return Form.of(
            torch.empty_permuted(shape, order, dtype=query.dtype, device="meta"), query.device
        )

"""How many query-key pairs an attention call is charged for."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from pytest_flops.costs import formulas
from pytest_flops.engines.torch import active, compat
from pytest_flops.model.tree import Uncounted

_ELEMENTS_AT_ONCE = 1 << 22
# An additive mask hides a key with -inf, its dtype's minimum, -1e9 or -1e4.
_HIDDEN_BELOW = -9000.0


def under_mask(heads: int, queries: int, keys: int, mask: Any, is_causal: bool) -> int:
    """`heads` is over all batches. A mask's True, or a moderate bias, leaves a pair."""
    session = active.session()
    if session.options.attention == "dense" or session.ledger.here().muted:
        return heads * queries * keys
    if mask is None or not _is_known(mask):
        return heads * (formulas.causal_pairs(queries, keys) if is_causal else queries * keys)
    # Every layer gets the same mask, and reading it is most of a masked count's time.
    key = queries, keys, is_causal, compat.write_count(mask)
    known = [item for item in session.counted_masks if item[0] is mask and item[1] == key]
    live = known[0][2] if known else _live_in(mask, queries, keys, is_causal)
    if not known and not mask.is_inference():  # whose changes cannot be seen
        session.counted_masks.append((mask, key, live))
    return int(heads // max(math.prod(mask.shape[:-2]), 1) * live)


def _live_in(mask: torch.Tensor, queries: int, keys: int, is_causal: bool) -> int:
    with compat.modes_paused(), torch.no_grad():
        whole = mask.expand(*mask.shape[:-2], queries, keys)

        def rows(start: int, stop: int) -> Any:
            part = whole[..., start:stop, :]
            live = part if part.dtype == torch.bool else part > _HIDDEN_BELOW
            return live.tril(start) if is_causal else live

        return _count(rows, queries, math.prod(mask.shape[:-2]) * keys)


def under_function(batch: int, heads: int, queries: int, keys: int, mask: Any, device: Any) -> int:
    """For `flex_attention`, whose mask is a function of batch, head, query and key."""
    session = active.session()
    if session.options.attention == "dense" or session.ledger.here().muted:
        return batch * heads * queries * keys

    def axis(position: int, start: int, stop: int) -> torch.Tensor:
        return torch.arange(start, stop, device=device).view(-1, *[1] * (3 - position))

    def rows(start: int, stop: int) -> Any:
        live = mask(axis(0, 0, batch), axis(1, 0, heads), axis(2, start, stop), axis(3, 0, keys))
        whole = batch, heads, stop - start, keys
        if not _is_known(live):
            return torch.tensor(math.prod(whole))
        return live.count_nonzero() * (math.prod(whole) // live.numel())

    with session.ledger.changed(muted=True):
        return _count(rows, queries, keys)


def _count(rows: Callable[[int, int], Any], queries: int, row_elements: int) -> int:
    step = max(_ELEMENTS_AT_ONCE // max(row_elements, 1), 1)
    parts = (rows(start, min(start + step, queries)) for start in range(0, queries, step))
    return sum(int(part.count_nonzero() if part.dtype == torch.bool else part) for part in parts)


def _is_known(mask: torch.Tensor) -> bool:
    session = active.session()
    form = session.values.form_of(mask)
    if form is None:
        # A learnt bias counts as dense whether or not the arithmetic ran.
        return not mask.requires_grad
    if form.deferred and session.can_hold_more:
        session.values.require("attention='masked'", deferred=True)
    if form.deferred:
        session.ledger.tree.cannot_count(
            Uncounted(
                "attention_mask",
                session.ledger.here().node.path,
                "the mask is too large to hold, so its attention was counted as dense",
                hidden=False,
            )
        )
    return False

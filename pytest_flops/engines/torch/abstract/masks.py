"""The values that rules may ask for: attention masks, and the offsets of packed sequences."""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Callable

import torch

from pytest_flops.costs import formulas
from pytest_flops.engines.torch import activity, compat
from pytest_flops.engines.torch.abstract.values import Values
from pytest_flops.engines.torch.recording.meters import Meters
from pytest_flops.engines.torch.settings import USUAL, Settings
from pytest_flops.model.tree import Uncounted

_ELEMENTS_AT_ONCE = 1 << 22
# An additive mask hides a key with -inf, its dtype's minimum, -1e9 or -1e4.
_HIDDEN_BELOW = -9000.0

MaskFunction = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Masks:
    """Answers the questions of `rules.registry.Knowledge` for one count."""

    def __init__(self, settings: Settings, meters: Meters, values: Values) -> None:
        self._settings = settings
        self._meters = meters
        self._values = values
        self.padded_length = 0
        # Every layer gets the same mask, and reading it is most of a masked count's time.
        self._counted: collections.deque[tuple[weakref.ref[torch.Tensor], object, int]]
        self._counted = collections.deque(maxlen=2)

    @property
    def counts_masks(self) -> bool:
        is_asked_for = self._settings.options.attention == "masked"
        return is_asked_for and not self._meters.ownership.here().muted

    def integers(self, tensor: torch.Tensor, may_be_zeros: bool = False) -> list[int] | None:
        if self._has_values(tensor, "the lengths of packed sequences"):
            with activity.paused():
                values = tensor.flatten().tolist()
            # Zeros usually describe no token at all, and only come from a spec's filling.
            if may_be_zeros or any(values):
                return values
        if not self._meters.ownership.here().muted:
            self._meters.tree.remark(
                "Packed sequences were counted at their longest, because their offsets have no "
                "values. Pass the offsets as a real tensor for an exact count."
            )
        return None

    def live_pairs(
        self, heads: int, queries: int, keys: int, mask: torch.Tensor | None, is_causal: bool
    ) -> int:
        """Returns the pairs to charge. A mask leaves a pair where it is True or a moderate bias."""
        if not self.counts_masks:
            return heads * queries * keys
        if mask is None or not self._is_known(mask):
            return heads * (formulas.causal_pairs(queries, keys) if is_causal else queries * keys)
        key = queries, keys, is_causal, compat.write_count(mask)
        known = [live for seen, how, live in self._counted if seen() is mask and how == key]
        live = known[0] if known else _live_in(mask, queries, keys, is_causal)
        # An inference tensor does not count its writes, so a later change would go unnoticed.
        if not known and not mask.is_inference():
            self._counted.append((weakref.ref(mask), key, live))
        return heads // max(math.prod(mask.shape[:-2]), 1) * live

    def pairs_under_function(self, query: torch.Tensor, keys: int, mask: MaskFunction) -> int:
        """Returns the pairs for `flex_attention`, whose mask is a function of four indices."""
        batch, heads, queries, _ = query.shape
        if not self.counts_masks:
            return batch * heads * queries * keys

        def axis(position: int, start: int, stop: int) -> torch.Tensor:
            return torch.arange(start, stop, device=query.device).view(-1, *[1] * (3 - position))

        def rows(start: int, stop: int) -> int:
            axes = axis(0, 0, batch), axis(1, 0, heads), axis(2, start, stop), axis(3, 0, keys)
            live, whole = mask(*axes), batch * heads * (stop - start) * keys
            if not self._is_known(live):
                return whole
            return int(live.count_nonzero()) * (whole // live.numel())

        with self._meters.ownership.changed(muted=True, hidden=True):
            return _sum_over_rows(rows, queries, keys)

    def _has_values(self, tensor: torch.Tensor, purpose: str) -> bool:
        form = self._values.form_of(tensor)
        if form is not None and form.deferred and self._settings.limits == USUAL:
            self._values.require(purpose, deferred=True)
        return form is None

    def _is_known(self, mask: torch.Tensor) -> bool:
        if self._has_values(mask, "attention='masked'"):
            # A learnt bias counts as dense whether or not the arithmetic ran.
            return not mask.requires_grad
        form = self._values.form_of(mask)
        if form is not None and form.deferred:
            path = self._meters.ownership.here().node.path
            reason = "the mask is too large to hold, so its attention was counted as dense"
            self._meters.tree.cannot_count(Uncounted("attention_mask", path, reason, hidden=False))
        return False


def _live_in(mask: torch.Tensor, queries: int, keys: int, is_causal: bool) -> int:
    with activity.paused(), torch.no_grad():
        whole = mask.expand(*mask.shape[:-2], queries, keys)

        def rows(start: int, stop: int) -> int:
            part = whole[..., start:stop, :]
            live = part if part.dtype == torch.bool else part > _HIDDEN_BELOW
            return int((live.tril(start) if is_causal else live).count_nonzero())

        return _sum_over_rows(rows, queries, math.prod(mask.shape[:-2]) * keys)


def _sum_over_rows(rows: Callable[[int, int], int], queries: int, row_elements: int) -> int:
    step = max(_ELEMENTS_AT_ONCE // max(row_elements, 1), 1)
    return sum(rows(start, min(start + step, queries)) for start in range(0, queries, step))

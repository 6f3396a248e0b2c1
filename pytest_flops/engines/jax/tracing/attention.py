"""The attention functions of JAX's libraries, and the share of pairs that each mask leaves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import NDArray

from pytest_flops.costs.formulas import Window
from pytest_flops.engines.jax.rules.values import Value

_ELEMENTS_AT_ONCE = 1 << 22
# An additive mask hides a key with -inf, its dtype's minimum, -1e9 or -1e4.
_HIDDEN_BELOW = -9000.0
# These tables of splash attention say which blocks run, and the others say what a block hides.
_BLOCK_TABLES = "block_mask", "data_next", "active_rows", "active_cols", "num_active_blocks"
_SPLASH_TABLES = *_BLOCK_TABLES, "mask_next", "partial_mask_blocks", "q_sequence"


class Mask(Protocol):
    """What is known of an attention call's mask before its arrays have values."""

    @property
    def queries(self) -> int: ...

    @property
    def keys(self) -> int: ...

    def share(self, arrays: Mapping[str, Value]) -> Fraction:
        """Return the share of all pairs that the mask leaves. A missing array hides nothing."""


# A reader takes a call's arguments by name. It returns the mask, and the arrays that `share` needs.
Reader = Callable[[Mapping[str, Any]], tuple[Mask, dict[str, jax.Array]]]


class _PairMask(NamedTuple):
    """A window, and arrays that broadcast to batch, heads, queries and keys."""

    queries: int
    keys: int
    window: Window

    def share(self, arrays: Mapping[str, Value]) -> Fraction:
        pairs = self.queries * self.keys
        if not arrays or not pairs:
            return Fraction(self.window.pairs(self.queries, self.keys), pairs or 1)
        step = max(_ELEMENTS_AT_ONCE // self.keys, 1)
        total = Fraction(0)
        for start in range(0, self.queries, step):
            rows = np.arange(start, min(start + step, self.queries))
            live = functools.reduce(np.logical_and, self._conditions(arrays, rows))
            total += Fraction(int(np.count_nonzero(live)) * len(rows), live.size * self.queries)
        return total

    def _conditions(self, arrays: Mapping[str, Value], rows: NDArray[np.int_]) -> list[Value]:
        def of_rows(array: Value, axis: int = -2) -> Value:
            repeats = array.ndim < -axis or array.shape[axis] == 1
            return array if repeats else np.take(array, rows, axis)

        query, key = rows[:, None], np.arange(self.keys)
        found = []
        if self.window.left is not None:
            found.append(np.less_equal(query, key + self.window.left))
        if self.window.right is not None:
            found.append(np.greater_equal(query, key - self.window.right))
        if "mask" in arrays:
            found.append(np.not_equal(of_rows(arrays["mask"]), 0))
        if "bias" in arrays:
            found.append(np.greater(of_rows(arrays["bias"]).astype(np.float32), _HIDDEN_BELOW))
        for name, positions in (("query_lengths", query), ("key_lengths", key)):
            if name in arrays:
                found.append(np.less(positions, arrays[name].reshape(-1, 1, 1, 1)))
        if "query_segments" in arrays and "key_segments" in arrays:
            own = of_rows(arrays["query_segments"], -1)[:, None, :, None]
            found.append(np.equal(own, arrays["key_segments"][:, None, None, :]))
        return [np.asarray(True), *found]


def _pair_mask(
    queries: int, keys: int, is_causal: bool, sides: object = None, **arrays: jax.Array | None
) -> tuple[Mask, dict[str, jax.Array]]:
    left, right = sides if isinstance(sides, tuple | list) else (sides, sides)
    window = Window(left, min(right or 0, 0) if is_causal else right)
    return _PairMask(queries, keys, window), _given(arrays)


def _given(arrays: Mapping[str, jax.Array | None]) -> dict[str, jax.Array]:
    return {name: array for name, array in arrays.items() if array is not None}


def _dot_product(call: Mapping[str, Any]) -> tuple[Mask, dict[str, jax.Array]]:
    """Read a call of JAX's `dot_product_attention`, or of a function with some of its arguments."""
    queries, keys = (math.prod(np.shape(call[name])[-3:-2]) for name in ("query", "key"))
    return _pair_mask(
        queries,
        keys,
        call.get("is_causal", False),
        call.get("local_window_size"),
        mask=call.get("mask"),
        bias=call.get("bias"),
        query_lengths=call.get("query_seq_lengths"),
        key_lengths=call.get("key_value_seq_lengths"),
    )


def _cudnn(call: Mapping[str, Any]) -> tuple[Mask, dict[str, jax.Array]]:
    """Read a call of the function that `jax.nn.dot_product_attention` calls for cuDNN."""
    axis = -2 if call.get("qkv_layout") == "BNTH" else -3
    window = call.get("sliding_window_length")  # It includes the query's own position.
    return _pair_mask(
        call["query"].shape[axis],
        call["key"].shape[axis],
        getattr(call.get("mask_type"), "name", "").endswith("CAUSAL"),
        window and (window - 1, None),
        mask=call.get("mask"),
        bias=call.get("bias"),
    )


def _flash(call: Mapping[str, Any]) -> tuple[Mask, dict[str, jax.Array]]:
    query_segments, key_segments = call.get("segment_ids") or (None, None)
    return _pair_mask(
        call["q"].shape[-2],
        call["k"].shape[-2],
        call["causal"],
        bias=call.get("ab"),
        query_segments=query_segments,
        key_segments=key_segments,
    )


class _BlockMask(NamedTuple):
    """Splash attention's tables, which say of each block whether it is empty, partial or full."""

    queries: int
    keys: int
    block: tuple[int, int]
    # This takes the positions of queries and keys.
    function: Callable[[Value, Value], Value] | None
    tables: frozenset[str]

    def share(self, arrays: Mapping[str, Value]) -> Fraction:
        if not self.tables <= arrays.keys():
            return Fraction(1)
        rows, columns = self.queries // self.block[0], self.keys // self.block[1]
        arrays = _as_grid(arrays, rows, columns)
        dense = np.ones((1, rows, columns), int)
        kinds, key_blocks = np.broadcast_arrays(
            arrays.get("block_mask", dense), arrays.get("data_next", dense * np.arange(columns))
        )
        has_segments = "query_segments" in arrays and "key_segments" in arrays
        is_whole = (kinds == 2) & (not has_segments)
        live = int(np.count_nonzero(is_whole)) * math.prod(self.block)
        with jax.ensure_compile_time_eval():
            for at in map(tuple, np.argwhere((kinds != 0) & ~is_whole)):
                live += self._live_in(arrays, at, int(key_blocks[at]), kinds[at] == 1, has_segments)
        return Fraction(live, len(kinds) * self.queries * self.keys)

    def _live_in(
        self,
        arrays: Mapping[str, Value],
        at: tuple[int, ...],
        key_block: int,
        is_partial: bool,
        has_segments: bool,
    ) -> int:
        height, width = self.block
        rows, columns = at[1] * height + np.arange(height), key_block * width + np.arange(width)
        live = np.ones(self.block, bool)
        if is_partial and "partial_mask_blocks" in arrays:
            blocks = arrays["partial_mask_blocks"]
            live &= blocks.reshape(-1, *blocks.shape[-2:])[arrays["mask_next"][at]].astype(bool)
        if is_partial and self.function is not None:
            live &= np.asarray(self.function(arrays["q_sequence"][rows, None], columns[None, :]))
        if has_segments:
            own = np.broadcast_to(arrays["query_segments"], self.queries)[rows, None]
            live &= own == np.broadcast_to(arrays["key_segments"], self.keys)[columns]
        return int(np.count_nonzero(live))


def _as_grid(arrays: Mapping[str, Value], rows: int, columns: int) -> Mapping[str, Value]:
    """Spread out the flat tables of tokamax, which may list only the blocks that are not empty."""
    grids = {}
    for name in arrays.keys() & {"block_mask", "mask_next"}:
        if (table := arrays[name]).ndim == 1 and "active_rows" in arrays:
            active = slice(arrays["num_active_blocks"].item())
            grids[name] = np.zeros((1, rows, columns), int)
            at = arrays["active_rows"][active], arrays["active_cols"][active]
            grids[name][0][at] = table[active]
        elif table.ndim == 1:
            grids[name] = table.reshape(1, rows, columns)
    return {**arrays, **grids}


def _splash(call: Mapping[str, Any]) -> tuple[Mask, dict[str, jax.Array]]:
    """Read a call of JAX's splash attention, or of tokamax's."""
    tables = _given({name: getattr(call["fwd_mask_info"], name, None) for name in _SPLASH_TABLES})
    query_segments, key_segments = call.get("segment_ids") or (None, None)
    sizes = call.get("block_sizes") or call["config"]
    block = sizes.block_q, sizes.block_kv
    lengths = call["q"].shape[-2], call["k"].shape[-2]
    mask = _BlockMask(*lengths, block, call["mask_function"], frozenset(tables))
    return mask, tables | _given({"query_segments": query_segments, "key_segments": key_segments})


def as_skipped(mask: Mask, arrays: Mapping[str, jax.Array]) -> tuple[Mask, dict[str, jax.Array]]:
    """Reduce a mask to what a fused kernel skips: a window, or the blocks that are empty."""
    if not isinstance(mask, _BlockMask):
        return mask, {}
    tables = mask.tables.intersection(_BLOCK_TABLES)
    return mask._replace(function=None, tables=tables), {name: arrays[name] for name in tables}


_KERNELS = "jax.experimental.pallas.ops.tpu"
_SPLASH = "splash_attention.splash_attention_kernel"
# Each row has a module, the name of an attention function in it, and the reader of its mask.
FUNCTIONS: list[tuple[str, str, Reader]] = [
    ("jax.nn", "dot_product_attention", _dot_product),
    ("flax.linen", "dot_product_attention", _dot_product),
    ("flax.nnx", "dot_product_attention", _dot_product),
    ("tokamax", "dot_product_attention", _dot_product),
    (f"{_KERNELS}.flash_attention", "_flash_attention", _flash),
    (f"{_KERNELS}.{_SPLASH}", "_splash_attention", _splash),
    (f"tokamax._src.ops.experimental.tpu.{_SPLASH}", "_splash_attention", _splash),
    ("jax._src.cudnn.fused_attention_stablehlo", "dot_product_attention", _cudnn),
]

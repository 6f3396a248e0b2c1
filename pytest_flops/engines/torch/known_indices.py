"""Operators whose output shape depends on an operand that is usually real: a mask, or lengths.

Each handler returns the arguments to go on with, and the result if it has made one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.values import Values
from pytest_flops.engines.torch.weightless import Form


def _index(values: Values, args: Any) -> tuple[Any, Any]:
    source, indices = args
    if all(index is None or not _is_mask(index) for index in indices):
        return args, None
    positions: list[Any] = []
    for index in indices:
        if index is None or not _is_mask(index):
            positions.append(index)
        elif form := values.form_of(index):
            values.require("indexing by a mask", form.deferred)
        elif source.shape[len(positions) :][: index.ndim] != index.shape:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the "
                f"indexed tensor {list(source.shape)} at index {len(positions)}"
            )
        else:
            positions.extend(index.nonzero().unbind(1))
    return (source, positions), None


def _is_mask(index: torch.Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _masked_select(values: Values, args: Any) -> tuple[Any, Any]:
    source, mask = args
    form = values.form_of(source)
    if form is None or values.form_of(mask):
        return args, None
    selected = int(mask.expand(torch.broadcast_shapes(source.shape, mask.shape)).sum())
    return args, Form.dense((selected,), form.dtype, form.device, form.deferred).tensor()


def _pack_padded_sequence(values: Values, args: Any) -> tuple[Any, Any]:
    source, lengths, batch_first = args
    form = values.form_of(source)
    if form is None or values.form_of(lengths):
        return args, None
    packed = torch.nn.utils.rnn.pack_padded_sequence(
        torch.zeros(source.shape[:2]), lengths, batch_first
    )
    shape = (len(packed.data), *source.shape[2:])
    data = Form.dense(shape, form.dtype, form.device, form.deferred).tensor()
    return args, (data, packed.batch_sizes)


def _sparse_gradient(values: Values, args: Any) -> tuple[Any, Any]:
    """The gradient of a sparse embedding goes straight to its weight, so a dense one will do."""
    shape, stored = args[2], args[4]
    form = values.form_of(stored)
    node = type(compat.running_node()).__name__
    if form is None or not node.startswith("Embedding"):
        return args, None
    return args, Form.dense(shape, form.dtype, form.device).tensor()


HANDLERS: dict[str, Callable[[Values, Any], tuple[Any, Any]]] = {
    "index": _index,
    "masked_select": _masked_select,
    "_pack_padded_sequence": _pack_padded_sequence,
    "_sparse_coo_tensor_with_dims_and_tensors": _sparse_gradient,
}

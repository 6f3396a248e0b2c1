"""Operators whose output shape depends on an operand that is usually real: a mask, or lengths.

Each handler returns the arguments to go on with, and the result if it has made one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from pytest_flops.engines.torch import activity, compat
from pytest_flops.engines.torch.abstract.values import Values
from pytest_flops.engines.torch.forms import Form

Outcome = tuple[Sequence[object], object]


def is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _index(values: Values, source: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Outcome:
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or not is_mask(index):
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


def _masked_select(values: Values, source: torch.Tensor, mask: torch.Tensor) -> Outcome:
    form = values.form_of(source)
    if form is None or values.form_of(mask):
        return (source, mask), None
    selected = int(mask.expand(torch.broadcast_shapes(source.shape, mask.shape)).sum())
    return (), values.make(Form.dense((selected,), form.dtype, form.device, form.deferred))


def _pack_padded_sequence(
    values: Values, source: torch.Tensor, lengths: torch.Tensor, batch_first: bool
) -> Outcome:
    form = values.form_of(source)
    if form is None or values.form_of(lengths):
        return (source, lengths, batch_first), None
    with activity.paused():
        steps = torch.zeros(source.shape[:2])
        packed = torch.nn.utils.rnn.pack_padded_sequence(steps, lengths, batch_first)
    shape = (len(packed.data), *source.shape[2:])
    data = values.make(Form.dense(shape, form.dtype, form.device, form.deferred))
    return (), (data, packed.batch_sizes)


def _sparse_gradient(
    values: Values,
    sparse_dims: int,
    dense_dims: int,
    shape: Sequence[int],
    indices: torch.Tensor,
    stored: torch.Tensor,
) -> Outcome:
    """Give a sparse embedding a dense gradient, which will do since it goes straight to
    the weight.
    """
    form = values.form_of(stored)
    if form is None or not compat.is_embedding_gradient():
        return (sparse_dims, dense_dims, shape, indices, stored), None
    return (), values.make(Form.dense(shape, form.dtype, form.device), nbytes=form.nbytes)


HANDLERS: dict[str, Callable[..., Outcome]] = {
    "index": _index,
    "masked_select": _masked_select,
    "_pack_padded_sequence": _pack_padded_sequence,
    "_sparse_coo_tensor_with_dims_and_tensors": _sparse_gradient,
}

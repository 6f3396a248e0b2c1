"""Really running an operator in a dtype for which only a GPU has a kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pytest_flops.common import nest
from pytest_flops.engines.torch.rules.operators import Operator

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}


def run_as_on_gpu(operator: Operator, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """If the CPU's kernel refuses the call, it runs in a wider dtype and is converted back."""
    __tracebackhide__ = True
    try:
        return operator.func(*args, **kwargs)
    except RuntimeError as refusal:
        first = next(nest.leaves(args, torch.Tensor), None)
        if first is None or operator.written or not operator.is_builtin:
            raise
        # Mixtures of experts count tokens with `histc`, which takes integers only on a GPU.
        wide = torch.float64 if operator.name == "histc" else _WIDER.get(first.dtype)
        dtypes = {t.dtype for t in nest.leaves(args, torch.Tensor) if t.is_floating_point()}
        if wide is None or len(dtypes) > 1:  # mixed dtypes are an error on a GPU too
            raise
        try:
            result = operator.func(*_converted(args, {first.dtype: wide}), **kwargs)
        except RuntimeError:
            raise refusal from None
        back = {wide: first.dtype}
        if first.dtype is torch.float16:
            back[torch.complex64] = torch.complex32
        return _converted([result], back)[0]


def _converted(values: Sequence[object], dtypes: dict[torch.dtype, torch.dtype]) -> list[object]:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtypes.get(tensor.dtype, tensor.dtype))

    return list(nest.mapped(convert, list(values), torch.Tensor))

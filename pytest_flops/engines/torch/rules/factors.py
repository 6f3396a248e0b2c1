"""Which operands of a product are its factors, as opposed to its scales, bias or mask."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pytest_flops.engines.torch.rules.products import WITH_PACKED_WEIGHTS
from pytest_flops.engines.torch.rules.registry import is_inexact
from pytest_flops.model.spec import dtype_name, widest

# Each slice picks the factors from the operator's tensors. Packed weights are never the widest.
_FACTORS = {
    name: where
    for names, where in {
        WITH_PACKED_WEIGHTS: (0, 1),
        """
        scaled_dot_product_attention flex_attention _efficient_attention_forward
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
        _flash_attention_forward _cudnn_attention_forward torch_attn::_varlen_attn_backward
        flash_attention
        """: (0, 1),
        """
        mm bmm _scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2 _grouped_mm
        _cslt_sparse_mm _sparse_semi_structured_linear
        """: (0, 2),
        "addmm baddbmm _scaled_addmm _sparse_semi_structured_addmm": (1, 3),
    }.items()
    for name in names.split()
}
# These dtypes of one byte hold masks, packed bits or scales.
_NO_FACTORS = torch.bool, torch.uint8, getattr(torch, "float8_e8m0fnu", None)


def product_dtype(name: str, operands: Sequence[torch.Tensor]) -> str:
    """Returns the widest dtype among the factors of the operation that is called `name`."""
    factors = operands[slice(*_FACTORS[name])] if name in _FACTORS else _likely_factors(operands)
    floats = [tensor for tensor in factors if is_inexact(tensor)]
    return widest(dtype_name(tensor.dtype) for tensor in floats or factors)


def _likely_factors(operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """A declared call does not say which they are, but two quantized matrices can only be those.

    Otherwise the vectors beside two matrices are taken for scales and biases.
    """
    matrices = [tensor for tensor in operands if tensor.ndim > 1]
    quantized = [one for one in matrices if one.itemsize == 1 and one.dtype not in _NO_FACTORS]
    return next((found for found in (quantized, matrices) if len(found) > 1), operands)

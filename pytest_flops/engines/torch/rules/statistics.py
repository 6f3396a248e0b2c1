"""The statistics that normalization layers keep for their backward pass.

An accelerator keeps them in float32 at least. A CPU keeps them in the input's dtype, and keeps none
for batch norm in eval mode. The accelerator's size counts, whichever kernel has run.
"""

from __future__ import annotations

import torch

from pytest_flops.engines.torch.rules.registry import Call, is_plain

_OPERANDS = {
    "native_layer_norm_backward": ("mean", "rstd"),
    "native_batch_norm_backward": ("save_mean", "save_invstd"),
}
MAKERS = frozenset({"native_layer_norm", "native_batch_norm"})


def missing_bytes(name: str, call: Call) -> list[tuple[torch.Tensor, int]]:
    """A call's statistics, each with the bytes that it would take on an accelerator in addition."""
    if name in MAKERS:
        tensors = call.result[1:]
    else:
        tensors = [call[operand] for operand in _OPERANDS.get(name, ())]
    missing = []
    for tensor in (tensor for tensor in tensors if tensor is not None and is_plain(tensor)):
        length = call["input"].shape[1] if "batch" in name else tensor.numel()
        missing.append((tensor, length * max(tensor.element_size(), 4) - tensor.nbytes))
    return missing

"""Which kernel `scaled_dot_product_attention` takes on a GPU, and why it takes no faster one.

PyTorch makes this choice in C++ that queries the GPU, so it cannot be asked without one. The
conditions here are those of `select_sdp_backend` in ATen/native/transformers/cuda/sdp_utils.cpp,
for the builds on PyPI and the cuDNN that each of them installs.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend

from pytest_flops.engines.torch.cuda import compat
from pytest_flops.engines.torch.cuda.compat import VERSION
from pytest_flops.model.spec import dtype_name

_HALVES = (torch.float16, torch.bfloat16)
_BACKENDS = {
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
    SDPBackend.MATH.value: "math",
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
}
_USUAL_ORDER = ["flash", "efficient", "math", "cudnn"]
_CUDNN_FIRST = ["cudnn", "flash", "efficient", "math"]
_SPEED = {"flash": 0, "cudnn": 0, "efficient": 1, "math": 2}
Capability = tuple[int, int]


class Attention(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def operands(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.query, self.key, self.value

    @property
    def is_valid(self) -> bool:
        """PyTorch checks the same before it chooses a kernel."""
        mask, dtype = self.attn_mask, self.query.dtype
        if mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype):
            return False
        return all(one.dtype == dtype and one.ndim > 1 for one in self.operands)

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(one.requires_grad for one in self.operands)

    @property
    def gains_batch(self) -> bool:
        """Newer versions give operands without a batch dimension one, to suit the fused kernels."""
        return VERSION >= (2, 14) and all(one.ndim == 3 for one in self.operands)

    def batched(self) -> Attention:
        query, key, value = (one.unsqueeze(0) for one in self.operands)
        mask = self.attn_mask
        while mask is not None and mask.ndim < 4:
            mask = mask.unsqueeze(0)
        return self._replace(query=query, key=key, value=value, attn_mask=mask)


class Choice(NamedTuple):
    """The kernel is None if the user has turned off every one that could run the call."""

    kernel: str | None
    reason: str = ""


def choose(call: Attention, capability: Capability) -> Choice:
    """Choose for a call whose operands already have the batch dimension that they would gain."""
    refusals = {}
    for kernel in _order(capability):
        reason = refusal(kernel, call, capability)
        if reason is None:
            # The fastest kernels have the most conditions. A user who lands on math wants to know
            # what kept the call off the most tolerant one.
            faster = (name for name in ("efficient", "flash") if _SPEED[name] < _SPEED[kernel])
            reasons = (refusal(name, call, capability) for name in reversed(list(faster)))
            return Choice(kernel, ", and ".join(dict.fromkeys(filter(None, reasons))))
        refusals[kernel] = reason
    return Choice(None, "; ".join(f"{name}: {reason}" for name, reason in refusals.items()))


def refusal(kernel: str, call: Attention, capability: Capability) -> str | None:
    """Say why a kernel cannot run the call, or return None if it can."""
    is_enabled, conditions = _KERNELS[kernel]
    if not is_enabled():
        return f"the {kernel} kernel is turned off, as `sdpa_kernel` does"
    return next(conditions(call, capability), None)


def _order(capability: Capability) -> list[str]:
    order = [_BACKENDS[number] for number in compat.attention_order() if number in _BACKENDS]
    order = list(dict.fromkeys(order))
    return _CUDNN_FIRST if order == _USUAL_ORDER and _prefers_cudnn(capability) else order


def _prefers_cudnn(capability: Capability) -> bool:
    """The builds before 2.11 install a cuDNN that PyTorch finds too old to prefer."""
    is_wanted = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
    return is_wanted and VERSION >= (2, 11) and capability[0] in (9, 10)


def _any_fused(call: Attention, dtypes: tuple[torch.dtype, ...], groups: bool) -> Iterator[str]:
    """Yield what keeps a call off every fused kernel. `groups` allows grouped-query attention."""
    query, key, value = call.operands
    if any(one.ndim != 4 for one in call.operands):
        yield f"its operands have {query.ndim} dimensions instead of 4"
    if query.dtype not in dtypes:
        yield f"it runs in {dtype_name(query.dtype)}"
    if not query.size(0) == key.size(0) == value.size(0):
        yield "its keys or values are broadcast over the batch"
    heads = [one.size(1) for one in call.operands]
    is_shared = VERSION >= (2, 14) and heads[1:] == [1, 1]
    if len(set(heads)) > 1 and not (groups and (call.enable_gqa or is_shared)):
        yield "it has fewer key heads than query heads"
    if 0 in (query.size(2), key.size(2)):
        yield "a sequence is empty"
    if any(one.stride(-1) != 1 for one in call.operands) and query.size(-1) != 1:
        yield "the last dimension of its operands is not contiguous"
    if call.attn_mask is not None and call.attn_mask.stride(-1) != 1:
        yield "the last dimension of its mask is not contiguous"


def _flash(call: Attention, capability: Capability) -> Iterator[str]:
    if call.attn_mask is not None:
        yield "it has a mask"
    yield from _any_fused(call, _HALVES, groups=True)
    width, value_width = call.query.size(-1), call.value.size(-1)
    if width != value_width:
        yield f"its queries have a head size of {width} and its values one of {value_width}"
    # GPUs for consumers have too little shared memory for the backward pass of some head sizes.
    is_small = capability[0] == 12 or (8, 6) <= capability <= (8, 9)
    is_awkward = width > 192 and (width <= 224 or call.dropout_p > 0)
    if width > 256 or (is_small and is_awkward and call.needs_gradient):
        yield f"its head size of {width} is too large"
    if call.is_causal and call.query.size(2) != call.key.size(2):
        yield "it is causal, with a different number of queries and keys"


def _efficient(call: Attention, capability: Capability) -> Iterator[str]:
    yield from _any_fused(call, (*_HALVES, torch.float32), groups=VERSION >= (2, 14))
    yield from _unaligned(call, 16 // call.query.element_size())


def _cudnn(call: Attention, capability: Capability) -> Iterator[str]:
    yield from _any_fused(call, _HALVES, groups=True)
    yield from _unaligned(call, 8)
    widths, mask = (call.query.size(-1), call.value.size(-1)), call.attn_mask
    if not _cudnn_takes(widths, capability, call.needs_gradient):
        yield f"its head size of {widths[0]} is too large"
    if mask is not None and (mask.requires_grad or mask.ndim not in (2, 4)):
        yield "its mask needs a gradient, or has neither 2 nor 4 dimensions"
    can_decode = VERSION >= (2, 9) and (VERSION, capability[0]) != ((2, 14), 10)
    if call.key.size(2) == 1 or (call.query.size(2) == 1 and (call.dropout_p or not can_decode)):
        yield "a sequence has only one position"
    if VERSION >= (2, 13) and call.dropout_p * 16 % 1:
        yield "its dropout is no multiple of 1/16"
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    if torch.are_deterministic_algorithms_enabled() and is_strict:
        yield "deterministic algorithms are required"


def _cudnn_takes(widths: tuple[int, int], capability: Capability, needs_gradient: bool) -> bool:
    if max(widths) <= 128:
        return True
    if capability[0] not in (9, 10) or VERSION < (2, 9):
        return False
    if VERSION < (2, 14):
        return max(widths) <= 256 if capability[0] == 9 else widths == (192, 128)
    return max(widths) <= 256 and (not needs_gradient or widths in ((192, 128), (256, 256)))


def _unaligned(call: Attention, multiple: int) -> Iterator[str]:
    for width in (call.query.size(-1), call.value.size(-1)):
        if width % multiple:
            yield f"its head size of {width} is no multiple of {multiple}"


_Conditions = Callable[[Attention, Capability], Iterator[str]]
_KERNELS: dict[str, tuple[Callable[[], bool], _Conditions]] = {
    "flash": (torch.backends.cuda.flash_sdp_enabled, _flash),
    "cudnn": (torch.backends.cuda.cudnn_sdp_enabled, _cudnn),
    "efficient": (torch.backends.cuda.mem_efficient_sdp_enabled, _efficient),
    "math": (torch.backends.cuda.math_sdp_enabled, lambda call, capability: iter(())),
}

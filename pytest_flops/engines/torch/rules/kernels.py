"""The class of the kernel that runs an operator on a GPU, with what decides its speed."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from pytest_flops.engines.torch.rules.operators import Operator
from pytest_flops.engines.torch.rules.registry import Call, is_plain
from pytest_flops.model.operation import Kernel, Work

# A `_foreach_` kernel takes its tensors as arguments, which limits how many one launch can have.
# These are the limits of PyTorch's MultiTensorApply.cuh, by the number of lists.
_TENSORS_PER_LAUNCH = (110, 64, 48, 36, 30)
_VALUES_PER_LAUNCH = 320 * 65536

# Each pattern matches whole names of PyTorch's own operators, and the first match counts. A family
# is a group of kernels within a class that share their fitted constants.
_CLASSES = tuple(
    (re.compile("|".join(patterns.split())), kernel, family)
    for patterns, kernel, family in (
        (r".*batch_norm.*", Kernel.NORM, "batch_norm"),
        (r".*group_norm.*", Kernel.NORM, "group_norm"),
        (r".*(layer|rms|weight)_norm.*", Kernel.NORM, "layer_norm"),
        (r".*softmax.*", Kernel.NORM, "softmax"),
        (r"(adaptive_|prims::_low_memory_)?max_pool.*", Kernel.POOLING, "max_pool"),
        (r"_?(adaptive_)?avg_pool.*", Kernel.POOLING, "average_pool"),
        (r"_?upsample_nearest.*d", Kernel.LOOK_UP, ""),
        (r"_?upsample_.* .*grid_sampler.*", Kernel.POOLING, "resampling"),
        (
            r"""embedding (_unsafe_)?(masked_)?index index_select gather take
            _embedding_bag(_forward_only)? nll_loss(2d)?_forward""",
            Kernel.LOOK_UP,
            "",
        ),
        (
            r"""(_unsafe)?_?index_(put|copy|add|reduce|fill).* scatter.* put masked_scatter
            _?embedding.*_backward nll_loss(2d)?_backward col2im unfold_backward""",
            Kernel.SCATTER,
            "",
        ),
        (
            r"""cat _?stack _chunk_cat repeat flip roll tri[lu] pixel_(un)?shuffle channel_shuffle
            im2col constant_pad_nd re(flec|plica)tion_pad.* (select|slice|diagonal)_backward
            (select|slice|diagonal|as_strided)_scatter
            (narrow|split|split_with_sizes|unbind|permute|view)_copy""",
            Kernel.COPY,
            "",
        ),
        (
            r"""(nan)?sum mean prod a?m(ax|in) aminmax argm(ax|in) (linalg_vector_)?norm logsumexp
            (std|var)(_mean)? all any count_nonzero prims::(sum|prod|amax|amin|var)""",
            Kernel.REDUCTION,
            "",
        ),
        (
            r"""clone copy _to_copy lift_fresh_copy where masked_fill fill zero arange linspace eye
            scalar_tensor (new_)?(zeros|ones|full)(_like)? rand(n|int)?(_like)? uniform normal
            bernoulli .*dropout.* _masked_scale (hard|leaky_|soft|thres|glu|log_sig|_?prelu|elu).*
            floor_divide .*_loss(_backward)? complex prims::convert_element_type""",
            Kernel.POINTWISE,
            "",
        ),
    )
)


class Launch(NamedTuple):
    """How a call runs on the device."""

    kernel: Kernel
    launches: int = 1
    details: Mapping[str, object] = {}


def launch_of(
    operator: Operator, call: Call, operands: Sequence[torch.Tensor], work: Work, moved: int
) -> Launch:
    name = operator.name
    if not (moved or any(work)):
        return Launch(Kernel.NONE, 0)
    if not operator.is_builtin or not all(map(is_plain, operands)):
        return Launch(Kernel.OTHER)
    if work.matmul:
        is_convolution = call["groups"] is not None and call["weight"] is not None
        return _convolution(call) if is_convolution else launch_of_product(name, operands)
    if name.startswith(("_foreach_", "_amp_foreach_", "_fused_ada", "_fused_sgd")):
        return _for_each(call)
    kernel, family = (Kernel.POINTWISE, "") if operator.is_pointwise else _class_of(name)
    if kernel is Kernel.REDUCTION and _reduces_outer_dim(operands[0].shape, call["dim"]):
        return Launch(kernel, 1, {"reduces_outer_dim": True})
    if not family:
        return Launch(kernel)
    source, is_backward = operands[0], "backward" in name
    details: dict[str, object] = {"family": family + ".backward" * is_backward}
    if family == "batch_norm":
        is_training = call["training"] or name.startswith("_batch_norm_with_update")
        stage = "backward" if is_backward else "training" if is_training else "inference"
        details["family"] = f"{family}.{stage}.{'last' if _is_channels_last(source) else 'first'}"
    elif family in ("layer_norm", "softmax") and source.ndim:
        # These kernels give each row a group of threads, which a short row leaves idle.
        width = math.prod(call["normalized_shape"] or source.shape[-1:])
        details["rows"] = source.numel() // max(width, 1)
    elif "upsample_bi" in name and ("cubic" in name or not _is_channels_last(source)):
        # These kernels give each pixel one thread, which goes through all images and channels.
        details["loops"] = math.prod(source.shape[:2])
    return Launch(kernel, 1, details)


def launch_of_product(name: str, operands: Sequence[torch.Tensor]) -> Launch:
    """This also serves calls that are charged whole, of which only the name is known."""
    if "attention" in name and len(operands) > 2 and name.startswith(("scaled_", "_scaled_")):
        query, key = operands[1:3] if "backward" in name else operands[:2]
        if not (is_plain(query) and is_plain(key)):
            return Launch(Kernel.ATTENTION)
        sizes = {"queries": query.shape[-2], "keys": key.shape[-2], "head_dim": query.shape[-1]}
        has_mask = name == "scaled_dot_product_attention" and len(operands) > 3
        return Launch(Kernel.ATTENTION, 1, {**sizes, "has_mask": has_mask})
    if re.fullmatch(r"_(flash|efficient|cudnn)_attention_.*|torch_attn::.*", name):
        return Launch(Kernel.ATTENTION)
    is_product = re.fullmatch(r".*mm(_v2|_activation)?|.*mv|v?dot|linear.*|einsum|tensordot", name)
    return Launch(Kernel.PRODUCT if is_product else Kernel.OTHER)


@functools.cache
def _class_of(name: str) -> tuple[Kernel, str]:
    matches = ((kernel, family) for names, kernel, family in _CLASSES if names.fullmatch(name))
    return next(matches, (Kernel.OTHER, ""))


def _reduces_outer_dim(shape: Sequence[int], dim: int | Sequence[int] | None) -> bool:
    """Return whether a reduced dim comes before one that is kept, as in a batch norm.

    The result's shape cannot tell that where two dims are equally long.
    """
    dims = {one % max(len(shape), 1) for one in ([dim] if isinstance(dim, int) else dim or ())}
    is_reduced = [index in dims for index, size in enumerate(shape) if size > 1]
    return is_reduced != sorted(is_reduced)


def _convolution(call: Call) -> Launch:
    weight, groups, wanted = call["weight"], call["groups"], call["output_mask"]
    source = call[0] if call["input"] is None else call["input"]
    channels = weight.shape[1] * groups, weight.shape[0]
    details = {
        "groups": groups,
        "channels": channels[::-1] if call["transposed"] else channels,
        "taps": math.prod(weight.shape[2:]),
        # cuDNN uses this layout if either array has it. A single position has both layouts.
        "is_channels_last": _is_channels_last(source) or _has_channels_last_strides(weight),
    }
    if wanted[2] if wanted else call["bias"] is not None:
        result = call[0] if wanted else call.out
        details["bias_bytes"] = result.numel() * result.element_size()
    return Launch(Kernel.CONVOLUTION, sum(wanted) if wanted else 1, details)


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and tensor.stride(1) == 1 and (tensor.shape[1] > 1 or tensor.ndim < 3)


def _has_channels_last_strides(weight: torch.Tensor) -> bool:
    """A contiguous weight of 1 x 1 also has a stride of 1 in its channels, but not in its width."""
    return weight.ndim > 3 and weight.stride(1) == 1 and weight.stride(-1) > 1


def _for_each(call: Call) -> Launch:
    lists = [arg for arg in call.args if isinstance(arg, list | tuple) and arg]
    lists = [arg for arg in lists if isinstance(arg[0], torch.Tensor)]
    most = _TENSORS_PER_LAUNCH[min(len(lists), len(_TENSORS_PER_LAUNCH)) - 1]
    values = sum(tensor.numel() for tensor in lists[0])
    launches = max(math.ceil(len(lists[0]) / most), math.ceil(values / _VALUES_PER_LAUNCH))
    return Launch(Kernel.POINTWISE, launches, {"family": "optimizer"})

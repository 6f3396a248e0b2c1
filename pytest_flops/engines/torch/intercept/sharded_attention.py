"""Attention on DTensors. PyTorch can shard an accelerator's fused kernels, and not the CPU's."""

from __future__ import annotations

import torch

from pytest_flops.engines.torch.compat import is_on_gpu, local_shard
from pytest_flops.engines.torch.rules.registry import Call


def attend_on_shards(call: Call, has_gpu_kernels: bool, is_dense: bool) -> torch.Tensor | None:
    """Let each rank attend to its own sequences, heads or queries. None leaves it to PyTorch."""
    __tracebackhide__ = True
    from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

    query, mask = call[0], call["attn_mask"]
    if not all(isinstance(call[position], DTensor) for position in range(3)):
        return None
    mesh, rank = query.device_mesh, query.ndim
    kept = [
        place if isinstance(place, Shard) and place.dim < rank - 2 else Replicate()
        for place in query.placements
    ]
    if tuple(kept) != query.placements and (has_gpu_kernels or is_on_gpu(local_shard(query))):
        return None  # Context parallelism has its own way with a GPU's kernels.
    # Otherwise it is counted as if each rank gathered the keys and values for its own queries.
    # That would misplace a mask, and also the diagonal of `is_causal` unless the count is dense.
    is_by_rows = all(one.is_shard(rank - 2) or one in kept for one in query.placements)
    is_by_rows &= mask is None and (is_dense or not call["is_causal"])
    rows = list(query.placements) if is_by_rows else kept
    sums = [place if place == row else Partial() for place, row in zip(kept, rows, strict=True)]

    def shard_of(tensor: DTensor, is_mask: bool = False) -> torch.Tensor:
        def place_of(place: Placement) -> Placement:
            if not (is_mask and isinstance(place, Shard)):
                return place
            dim = place.dim - rank + tensor.ndim
            return Shard(dim) if dim >= 0 and tensor.size(dim) > 1 else Replicate()

        tensor = tensor.redistribute(mesh, list(map(place_of, kept)))
        return tensor.to_local(grad_placements=None if is_mask else sums)

    options = {name: call[name] for name, _ in call.parameters[3:]}
    if isinstance(mask, DTensor):
        options["attn_mask"] = shard_of(mask, is_mask=True)
    q, k, v = query.redistribute(mesh, rows).to_local(), shard_of(call[1]), shard_of(call[2])
    # Context parallelism replaces the function in `torch.nn.functional`, and would start again.
    result = torch.ops.aten.scaled_dot_product_attention(q, k, v, **options)
    shape = torch.Size((*query.shape[:-1], call[2].size(-1)))
    order = sorted(range(rank), key=result.stride, reverse=True)
    stride = [_stride(shape, order, dim) for dim in range(rank)]
    return DTensor.from_local(result, mesh, rows, shape=shape, stride=tuple(stride))


def _stride(shape: torch.Size, order: list[int], dim: int) -> int:
    """Return the stride of `dim`, where `order` lists the dimensions from the outermost in."""
    return torch.Size(shape[inner] for inner in order[order.index(dim) + 1 :]).numel()

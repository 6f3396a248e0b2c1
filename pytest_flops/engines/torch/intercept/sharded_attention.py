"""Attention on DTensors. PyTorch can shard an accelerator's fused kernels, and not the CPU's."""

from __future__ import annotations

import torch

from pytest_flops.engines.torch.compat import is_on_gpu, local_shard
from pytest_flops.engines.torch.rules.registry import Call


def attend_on_shards(call: Call) -> torch.Tensor | None:
    """Each rank attends to its own sequences or heads. None leaves the call to PyTorch."""
    __tracebackhide__ = True
    from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

    query, mask = call[0], call["attn_mask"]
    if not all(isinstance(call[position], DTensor) for position in range(3)):
        return None
    mesh, rank = query.device_mesh, query.ndim
    kept = [
        place if isinstance(place, Shard) and place.dim < rank - 2 else Replicate()
        for place in query.placements
    ]
    if tuple(kept) != query.placements and is_on_gpu(local_shard(query)):
        return None  # context parallelism has its own way

    def shard_of(tensor: DTensor, is_mask: bool = False) -> torch.Tensor:
        def place_of(place: Placement) -> Placement:
            if not (is_mask and isinstance(place, Shard)):
                return place
            dim = place.dim - rank + tensor.ndim
            return Shard(dim) if dim >= 0 and tensor.size(dim) > 1 else Replicate()

        return tensor.redistribute(mesh, list(map(place_of, kept))).to_local()

    options = {name: call[name] for name, _ in call.parameters[3:]}
    if isinstance(mask, DTensor):
        options["attn_mask"] = shard_of(mask, is_mask=True)
    q, k, v = (shard_of(call[position]) for position in range(3))
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
    shape = torch.Size((*query.shape[:-1], call[2].size(-1)))
    order = sorted(range(rank), key=result.stride, reverse=True)
    stride = [_stride(shape, order, dim) for dim in range(rank)]
    return DTensor.from_local(result, mesh, kept, shape=shape, stride=tuple(stride))


def _stride(shape: torch.Size, order: list[int], dim: int) -> int:
    """The stride of `dim`, where `order` lists the dimensions from the outermost in."""
    return torch.Size(shape[inner] for inner in order[order.index(dim) + 1 :]).numel()

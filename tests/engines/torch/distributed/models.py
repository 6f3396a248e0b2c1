"""Small models, and the ways to spread them over ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

ROWS, WIDTH, HIDDEN = 8, 64, 256
P = 4 * 2 * WIDTH * HIDDEN  # bytes of the weights of `mlp`
PRODUCT = 2 * ROWS * WIDTH * HIDDEN  # FLOPs of one of its layers
BATCH = 4 * ROWS * WIDTH  # bytes of its input


def mlp():
    first, second = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)
    return nn.Sequential(first, nn.ReLU(), second)


def fsdp(model, mesh, **options):
    for layer in model:
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def sequence_parallel(mesh, norm=nn.LayerNorm):
    """Its input is one rank's part of the sequence."""
    plan = {
        "0": SequenceParallel(sequence_dim=0),
        "1": ColwiseParallel(input_layouts=Shard(0)),
        "3": RowwiseParallel(output_layouts=Shard(0)),
    }
    return parallelize_module(nn.Sequential(norm(WIDTH), *mlp()), mesh, plan)


class Experts(nn.Module):
    """One expert on each rank. A token goes to the rank that its largest score names."""

    def __init__(self, group):
        super().__init__()
        self.group, self.ranks = group, group.size()
        self.router, self.expert = nn.Linear(WIDTH, self.ranks, bias=False), mlp()

    def forward(self, x):
        score, rank = self.router(x).max(-1)
        sent = torch.bincount(rank, minlength=self.ranks)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        sent, received = sent.tolist(), received.tolist()
        tokens = (x * score[:, None])[rank.argsort()]
        tokens = functional.all_to_all_single_autograd(tokens, received, sent, self.group)
        return functional.all_to_all_single_autograd(
            self.expert(tokens), sent, received, self.group
        )

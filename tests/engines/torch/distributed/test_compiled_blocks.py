"""Compiled models on fake ranks."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from pytest_flops import count, spec

ROWS, WIDTH = 64, 512
X, PRODUCT = spec(ROWS, WIDTH), 2 * ROWS * WIDTH * 4 * WIDTH
on_gpu = count.using(device="h100", input_grads=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu().square())


def fsdp(mesh, compile_it):
    with torch.device("meta"):
        model = nn.Sequential(compile_it(Block()), compile_it(Block()))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp_over_checkpoints(mesh, compile_it):
    return fsdp(mesh, lambda block: compile_it(checkpoint_wrapper(block)))


def fsdp_compiled_in_place(mesh, compile_it):
    model = fsdp(mesh, lambda block: block)
    for block in model if compile_it is torch.compile else ():
        block.compile()
    return model


def tensor_parallel(mesh, compile_it):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return nn.Sequential(*(compile_it(parallelize_module(Block(), mesh, plan)) for _ in range(2)))


def ddp_outside(mesh, compile_it):
    return DDP(compile_it(nn.Sequential(Block(), Block())), bucket_cap_mb=5)


def ddp_inside(mesh, compile_it):
    return compile_it(DDP(nn.Sequential(Block(), Block())))


@pytest.mark.parametrize(
    ("build", "ranks"),
    [
        (fsdp, 1),
        (fsdp_over_checkpoints, 1),
        (fsdp_compiled_in_place, 1),
        (tensor_parallel, 4),
        (ddp_outside, 1),
        (ddp_inside, 1),
    ],
)
def test_compiling_keeps_the_products_and_the_collectives(mesh, build, ranks):
    eager, compiled = (on_gpu(build(mesh, how), X) for how in (lambda one: one, torch.compile))
    assert (compiled.notes, compiled.graph_breaks) == ([], 0)
    assert "recompiles" not in " ".join(compiled.remarks)
    assert compiled.collective_bytes == eager.collective_bytes > 0
    assert compiled.launches < eager.launches
    for path in ("0.up", "1.down"):
        products = compiled[path].matmul
        assert products.total - products.recompute == 3 * PRODUCT // ranks
        assert compiled[path].moved_bytes >= 3 * X.nbytes
    # Only the inputs outlive a checkpoint, and otherwise the two hidden tensors as well.
    hidden = 0 if build is fsdp_over_checkpoints else 2 * 4 * X.nbytes // ranks
    assert compiled.activation_bytes == 2 * (X.nbytes + hidden)

"""One of two real ranks. It prints the figures of each model, counted and watched."""

import datetime
import json
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from pytest_flops import count
from tests.engines.torch.distributed import models

BUILDERS = {
    "ddp": lambda mesh: DistributedDataParallel(models.mlp()),
    "fsdp": lambda mesh: models.fsdp(models.mlp(), mesh, reshard_after_forward=True),
    "tensor": lambda mesh: models.tensor_parallel(models.mlp(), mesh),
    "sequence": models.sequence_parallel,
    "experts": lambda mesh: models.Experts(mesh.get_group()),
}


def traffic(report):
    return [report.matmul.total, report.collective_bytes, dict(report.collectives)]


def memory(report):
    return [report.weight_bytes, report.activation_bytes, report.peak_bytes]


def step(model, x):
    output = model(x)
    (output * torch.ones(output.shape)).sum().backward()


def main(rank, store):
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=rank)
    mesh, figures = init_device_mesh("cpu", (2,)), {}
    torch.manual_seed(rank)
    x = torch.randn(models.ROWS, models.WIDTH)
    for name, build in BUILDERS.items():
        model = build(mesh)
        counted, executed = count(model, x), count.using(execute="always")(model, x)
        with count.watch(model) as watched:
            step(model, x)
        figures[name] = {
            "traffic": [traffic(report) for report in (counted, executed, watched.report)],
            "memory": [memory(counted), memory(executed)],
        }
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(figures))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

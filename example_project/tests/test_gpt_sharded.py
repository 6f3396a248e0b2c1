import pytest
import torch
from models.gpt import GPT, Config
from torch.distributed.fsdp import fully_shard

from pytest_flops import spec

LARGE = Config(vocabulary=32768, width=4096, heads=32, layers=8, hidden=16384)


@pytest.mark.flops_budget(peak_bytes="8 GiB", collectives={"all_gather": 17}, depth=2)
def test_fsdp_on_64_ranks(flops, fake_mesh):
    mesh = fake_mesh(64)
    with torch.device("meta"):
        model = GPT(LARGE)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    report = flops(model, spec(1, 1024, dtype="int64"))
    assert 64 * report.weight_bytes == 4 * report.params

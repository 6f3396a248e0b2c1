import pytest
from models.decoder import build, train_step

from pytest_flops import spec


@pytest.mark.flops_budget(seconds="400 ms", fits=True, depth=3)
def test_a_step_on_eight_h100s(flops, fake_mesh):
    model, optimizer = build(fake_mesh(8))
    step = flops.using(device="h100", step=True)
    step(train_step, model, optimizer, spec(4, 4097, dtype="int64"))

import jax
import pytest
from jax.sharding import AbstractMesh
from models.vit import ViT
from models.vit_training import initial_state, make_step

from pytest_flops import spec


@pytest.mark.flops_budget(per_device={"total": "70G"}, collective_bytes="50 MB", depth=1)
def test_a_step_on_eight_devices(flops):
    step = make_step(AbstractMesh((8,), ("data",)))
    state = jax.eval_shape(lambda: initial_state(ViT(), 224))
    report = flops.using(step=True)(step, state, spec(64, 224, 224, 3), spec(64, dtype="int32"))
    assert 8 * report.per_device.matmul.total == report.matmul.total

import jax
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from models.vit import ViT
from models.vit_training import initial_state, make_step

MESH = AbstractMesh((8,), ("data",), (AxisType.Explicit,))


def batch(*shape, dtype):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(MESH, PartitionSpec("data")))


@pytest.mark.flops_budget(per_device={"total": "70G"}, collective_bytes="50 MB", depth=1)
def test_a_step_on_eight_devices(flops):
    state = jax.eval_shape(lambda: initial_state(ViT(), 224))
    images, labels = batch(64, 224, 224, 3, dtype="float32"), batch(64, dtype="int32")
    report = flops.using(step=True)(make_step(MESH), state, images, labels)
    assert 8 * report.per_device.matmul.total == report.matmul.total

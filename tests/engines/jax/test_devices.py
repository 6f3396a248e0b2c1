"""Code that asks about its devices gets the answers of the named one."""

import resource
import sys

import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import mesh_utils
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pytest_flops import count, spec
from pytest_flops.common.errors import ArgumentError, FlopsError
from pytest_flops.devices import Device
from pytest_flops.engines.jax import fake_device

forward_only = count.using(backward=False, framework="jax")


def asked_in_count(question, device, x=None):
    answers = []

    def model(weight, x):
        answers.append(question())
        return weight * 2

    forward_only.using(device=device)(model, spec(8, 8), spec(8, 8) if x is None else x)
    return answers[-1]


def identity():
    device = jax.devices()[0]
    backend = jax.extend.backend.get_backend()
    return jax.default_backend(), backend.platform, device.platform, device.device_kind


@pytest.mark.parametrize(
    ("name", "platform", "kind"),
    [("h100", "gpu", "NVIDIA H100 80GB HBM3"), ("tpu-v5e", "tpu", "TPU v5 lite")],
)
def test_the_platform_and_the_kind_are_those_of_the_device(name, platform, kind):
    before = identity(), jax.devices(), dict(vars(jax.Device))
    assert asked_in_count(identity, name) == (platform, platform, platform, kind)
    with fake_device(Device(name)):
        assert identity() == (platform, platform, platform, kind)
        assert jax.devices(platform) == jax.devices()
        assert jax.devices("cpu")[0].platform == "cpu"
        assert Device(name).platform in str(jax.devices()[0]).lower()
    assert (identity(), jax.devices(), dict(vars(jax.Device))) == before


def test_a_device_has_the_attributes_of_its_platform_only():
    with fake_device(Device("a100")):
        gpu = jax.local_devices()[0]
        assert (gpu.compute_capability, gpu.core_count) == ("8.0", 108)
        assert gpu.memory_stats()["bytes_limit"] == Device("a100").memory
        assert not hasattr(gpu, "coords")
        with pytest.raises(RuntimeError):
            jax.devices("tpu")
        assert asked_in_count(identity, "tpu-v6e")[-1] == "TPU v6 lite"
        assert identity()[0] == "gpu"


def test_a_jitted_function_is_traced_again_for_each_device():
    @jax.jit
    def width(x):
        return jnp.zeros({"cpu": 1, "gpu": 2, "tpu": 3}[jax.default_backend()])

    sizes = [width(1.0).size]
    for name in ("h100", "tpu-v5p"):
        with fake_device(Device(name)):
            sizes.append(width(1.0).size)
    assert [*sizes, width(1.0).size] == [1, 2, 3, 1]


def test_meshes_are_built_from_as_many_devices_as_were_asked_for():
    with fake_device(Device("tpu-v5e"), count=12):
        assert jax.device_count() == jax.local_device_count() == 12
        assert mesh_utils.create_device_mesh((3, 4)).shape == (3, 4)
        mesh = jax.make_mesh((12,), ("data",), axis_types=(AxisType.Explicit,))
        assert {device.platform for device in mesh.devices.flat} == {"tpu"}
        with jax.set_mesh(mesh):
            x = jnp.zeros((24, 8), out_sharding=P("data"))
            report = forward_only(lambda w, x: x @ w, spec(8, 8), x)
    assert report.per_device.matmul.forward == 2 * 2 * 8 * 8


def test_an_abstract_mesh_gives_the_number_of_devices():
    mesh = AbstractMesh((3, 2), ("a", "b"), (AxisType.Explicit,) * 2)
    x = jax.ShapeDtypeStruct((6, 8), "float32", sharding=NamedSharding(mesh, P("a")))
    assert asked_in_count(jax.device_count, "h100", x) == 6
    with jax.sharding.use_abstract_mesh(mesh):
        assert asked_in_count(jax.device_count, "h100") == 6
        with fake_device(Device("h100"), count=12):
            assert asked_in_count(jax.device_count, "h100") == 12


def test_a_mesh_from_before_the_count_is_of_the_named_device():
    mesh = Mesh(np.array(jax.devices()[:1]), ("data",))
    assert asked_in_count(lambda: mesh.devices.flat[0].platform, "tpu-v5p") == "tpu"
    assert mesh.devices.flat[0].platform == "cpu"


@pytest.mark.skipif(not hasattr(pltpu, "get_tpu_info"), reason="This JAX cannot describe a TPU.")
def test_pallas_knows_the_generation_of_the_tpu():
    def generation():
        return pltpu.get_tpu_info().generation

    assert asked_in_count(generation, "tpu-v6e") == 6
    with jax.set_mesh(Mesh(np.array(jax.devices()[:1]), ("data",))):
        assert asked_in_count(generation, "tpu-v5p") == 5


@pytest.mark.parametrize(("device", "products"), [("tpu-v5p", 2), ("h100", 3), (None, 1)])
def test_platform_dependent_takes_the_branch_of_the_device(device, products):
    def model(w, x):
        return jax.lax.platform_dependent(
            x, default=lambda x: x @ w, tpu=lambda x: x @ w @ w, cuda=lambda x: x @ w @ w @ w
        )

    report = forward_only.using(device=device)(model, spec(8, 8), spec(4, 8))
    assert report.matmul.forward == products * 2 * 4 * 8 * 8


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def test_what_is_put_on_the_device_takes_no_memory():
    side, before = 1 << 14, peak_memory()  # Each matrix would take 1 GiB.
    with fake_device(Device("tpu-v5p"), count=4):
        mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
        rows = NamedSharding(mesh, P("data"))
        layer = nnx.Linear(side, side, use_bias=False, rngs=nnx.Rngs(0))
        copies = jax.device_put(layer.kernel[...], NamedSharding(mesh, P()))
        zeros = jnp.zeros((side, side), device=rows)
        key, drawn = jax.jit(
            lambda key: (key, jnp.ones((side, side))),
            out_shardings=(NamedSharding(mesh, P()), rows),
        )(jax.random.key(0))
        jax.block_until_ready((copies + 1, zeros, drawn))
        assert drawn.sharding == zeros.sharding == rows
        assert jax.random.split(key).shape == (2,)
        assert jnp.arange(5).sum() == 10  # Small arrays keep their values.
        assert forward_only(layer, spec(2, side)).weight_bytes == 4 * side * side
    assert peak_memory() - before < 1 << 29
    assert jnp.ones((512, 512)).sum() == 512 * 512


def test_the_zeros_of_an_array_that_was_not_computed_are_not_taken_for_a_mask():
    def attend(x, bias):
        return jax.nn.dot_product_attention(x, x, x, bias=bias)

    masked = forward_only.using(attention="masked", device="h100")
    with fake_device(Device("h100")):
        causal = jnp.tril(jnp.ones((1, 1, 512, 512), bool))
        known = masked(lambda x: attend(x, jnp.where(causal, 0.0, -1e9)), spec(1, 512, 1, 8))
        bias = jnp.where(causal, 0.0, -1e9)
        unknown = masked(lambda x: attend(x, bias), spec(1, 512, 1, 8))
    assert known.matmul.forward == 4 * 8 * 512 * 513 // 2
    assert unknown.matmul.forward == 4 * 8 * 512 * 512
    assert "hide nothing" in str(unknown.remarks)


def test_a_device_of_pytorch_is_refused():
    with pytest.raises(ArgumentError, match="name the accelerator"):
        forward_only.using(device="cuda")(lambda w: w @ w, spec(8, 8))


def test_a_model_that_asks_for_more_in_each_trace_ends_the_count():
    traces = []

    class Drawing(nn.Module):
        def __call__(self, x):
            traces.append(x)
            return x * jax.random.normal(self.make_rng(f"stream{len(traces)}"))

    with pytest.raises(FlopsError, match="gave up after .* 17 times.*random stream 'stream17'"):
        count(nn.vmap(Drawing, split_rngs={})(), spec(2, 4))

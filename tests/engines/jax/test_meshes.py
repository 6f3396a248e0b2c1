"""One device's work, and what devices exchange."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pytest_flops import count, spec

forward_only = count.using(backward=False)
DEVICES, ROWS, WIDTH = 4, 32, 16
X, W = spec(ROWS, WIDTH), spec(WIDTH, WIDTH)
PRODUCT, SHARD = 2 * ROWS * WIDTH * WIDTH, X.nbytes // DEVICES
EXPLICIT = AbstractMesh((DEVICES,), ("d",), axis_types=(AxisType.Explicit,))
AUTOMATIC = AbstractMesh((DEVICES,), ("d",), axis_types=(AxisType.Auto,))


def on(mesh, array, *axes, dtype="float32"):
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=NamedSharding(mesh, P(*axes)))


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices()[:DEVICES]), ("d",))


def product(w, x):
    return x @ w


@pytest.mark.parametrize(
    ("exchange", "kind", "nbytes"),
    [
        (lambda y: lax.psum(y, "d"), "all_reduce", 2 * SHARD),
        (lambda y: lax.all_gather(y, "d", tiled=True), "all_gather", X.nbytes),
        (lambda y: lax.psum_scatter(y, "d", tiled=True), "reduce_scatter", SHARD),
        (lambda y: lax.all_to_all(y, "d", 1, 0, tiled=True), "all_to_all", SHARD),
        (lambda y: lax.ppermute(y, "d", [(0, 1), (1, 0)]), "permute", SHARD),
    ],
)
def test_shard_map(exchange, kind, nbytes):
    specs = {"in_specs": (P(), P("d")), "out_specs": P("d"), "check_vma": False}
    report = forward_only(
        jax.shard_map(lambda w, x: exchange(x @ w), mesh=AUTOMATIC, **specs), W, X
    )
    assert (report.matmul.forward, report.per_device.matmul.forward) == (PRODUCT, PRODUCT // 4)
    assert (report.collectives, report.collective_bytes) == ({kind: 1}, nbytes)


def test_shard_map_sums_the_gradient_of_a_replicated_weight():
    mapped = jax.shard_map(product, mesh=AUTOMATIC, in_specs=(P(), P("d")), out_specs=P("d"))
    report = count(mapped, W, X)
    assert (report.collectives, report.collective_bytes) == ({"all_reduce": 1}, 2 * W.nbytes)
    assert report.activation_bytes == SHARD


def test_pmap():
    mapped = jax.pmap(lambda w, x: lax.psum(x @ w, "d"), "d", in_axes=(None, 0))
    report = forward_only(mapped, W, spec(DEVICES, ROWS, WIDTH))
    assert (report.matmul.forward, report.per_device.matmul.forward) == (4 * PRODUCT, PRODUCT)
    assert report.collective_bytes == 2 * X.nbytes


def test_explicit_data_parallelism():
    with jax.sharding.use_abstract_mesh(EXPLICIT):
        report = count(product, on(EXPLICIT, W), on(EXPLICIT, X, "d"))
    assert report.per_device.matmul.total == 2 * PRODUCT // DEVICES
    assert (report.collectives, report.collective_bytes) == ({"all_reduce": 1}, 2 * W.nbytes)
    assert (report.weight_bytes, report.activation_bytes) == (W.nbytes, SHARD)


def test_explicit_gathering_replicates_the_work():
    def gathered(w, x):
        return jnp.matmul(x, w, out_sharding=P())

    def replicated(w, x):
        return jnp.reshape(x, x.shape[::-1], out_sharding=P()).T @ w

    with jax.sharding.use_abstract_mesh(EXPLICIT):
        late, early = (forward_only(f, W, on(EXPLICIT, X, "d")) for f in (gathered, replicated))
    assert (late.per_device.matmul.total, early.per_device.matmul.total) == (PRODUCT // 4, PRODUCT)
    assert late.collectives == early.collectives == {"all_gather": 1}
    assert late.collective_bytes == early.collective_bytes == X.nbytes


def test_explicit_sharded_weights_are_gathered_and_their_gradients_scattered():
    with jax.sharding.use_abstract_mesh(EXPLICIT):
        report = count(product, on(EXPLICIT, W, "d"), on(EXPLICIT, X, "d"))
    assert report.collectives == {"all_gather": 1, "reduce_scatter": 1}
    assert (report.weight_bytes, report.collective_bytes) == (W.nbytes // 4, 2 * W.nbytes)


def test_what_xla_chooses_is_unknown(mesh):
    report = count(product, on(mesh, W, "d"), on(mesh, X, "d"))
    assert (report.per_device, report.collectives, report.collective_bytes) == (None,) * 3
    assert (report.matmul.total, report.weight_bytes) == (2 * PRODUCT, W.nbytes // DEVICES)


@pytest.mark.parametrize("how", ["arrays", "abstract", "jit"])
def test_partitioned_data_parallelism(mesh, how):
    function, where = product, AUTOMATIC if how == "abstract" else mesh
    arguments = on(where, W, dtype="bfloat16"), on(where, X, "d", dtype="bfloat16")
    if how == "jit":
        function = jax.jit(product, in_shardings=[array.sharding for array in arguments])
        arguments = [spec(*array.shape, dtype="bfloat16") for array in arguments]
    report = count.using(partition=True)(function, *arguments)
    assert report.per_device.matmul.total == 2 * PRODUCT // DEVICES
    assert (report.collectives, report.collective_bytes) == ({"all_reduce": 1}, W.nbytes)
    assert report.activation_bytes == SHARD // 2


def test_partitioned_tensor_parallelism_by_module_through_a_scan(mesh):
    def layer(x, weights):
        with jax.named_scope("up"):
            x = jnp.tanh(x @ weights[0])
        with jax.named_scope("down"):
            return lax.with_sharding_constraint(x @ weights[1], NamedSharding(mesh, P())), None

    stacked = spec(3, WIDTH, WIDTH)
    weights = on(mesh, stacked, None, None, "d"), on(mesh, stacked, None, "d")
    counter = forward_only.using(partition=True)
    report = counter(lambda weights, x: lax.scan(layer, x, weights)[0], weights, on(mesh, X))
    up, down = report["up"], report["down"]
    assert up.per_device.total * DEVICES == up.total
    assert down.per_device.matmul.total == 3 * PRODUCT // DEVICES
    assert (up.collectives, down.collectives) == ({}, {"all_reduce": 3})
    assert report.collective_bytes == 3 * 2 * X.nbytes


def test_a_partitioned_step_shows_replicated_work(mesh):
    def step(w, x):
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, P()))
        return w - jax.grad(lambda w: jnp.sin(x @ w).sum())(w)

    report = count.using(step=True, partition=True)(step, on(mesh, W), on(mesh, X, "d"))
    assert report.per_device.matmul.total == report.matmul.total == 2 * PRODUCT
    assert (report.collectives, report.collective_bytes) == ({"all_gather": 1}, X.nbytes)


def test_a_partitioned_convolution(mesh):
    def convolve(kernel, images):
        return lax.conv(images, kernel, (1, 1), "SAME")

    arguments = on(mesh, spec(8, 3, 3, 3)), on(mesh, spec(8, 3, 6, 6), "d")
    report = count.using(partition=True)(convolve, *arguments)
    assert report.per_device.matmul.total * DEVICES == report.matmul.total > 0


@pytest.mark.parametrize("options", [{"partition": True}, {"device": "tpu-v5p"}], ids=str)
def test_a_mesh_of_any_size_is_partitioned_without_its_devices(options):
    large = AbstractMesh((4096,), ("d",), axis_types=(AxisType.Auto,))
    report = count.using(**options)(product, W, on(large, spec(8192, WIDTH), "d"))
    assert report.per_device.matmul.total * 4096 == report.matmul.total
    assert (report.collectives, report.activation_bytes) == ({"all_reduce": 1}, 2 * 4 * WIDTH)

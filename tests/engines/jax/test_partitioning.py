"""One device's figures for steps as they are written for real meshes."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pytest_flops import count, spec

pytest_plugins = ["pytester"]
on_tpu = count.using(device="tpu-v5p")
DEVICES, ROWS, WIDTH = 4, 256, 128
EXPLICIT = AbstractMesh((DEVICES,), ("d",), axis_types=(AxisType.Explicit,))
AUTOMATIC = AbstractMesh((DEVICES,), ("d",), axis_types=(AxisType.Auto,))
W = spec(WIDTH, WIDTH)
PRODUCT = 2 * ROWS * WIDTH * WIDTH


def on(mesh, partition, *shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, partition))


def kernel(x):
    def square(source, out):
        out[...] = source[...] @ source[:WIDTH]

    return pl.pallas_call(square, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@pytest.mark.parametrize("is_abstract", [False, True])
def test_kernels_and_callbacks_do_not_stand_in_the_way(is_abstract):
    mesh = AUTOMATIC if is_abstract else Mesh(np.array(jax.devices()[:DEVICES]), ("d",))
    mapped = jax.shard_map(kernel, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False)

    def model(w, x):
        jax.debug.print("{}", w[0, 0])
        return mapped(x @ w) @ w

    report = on_tpu.using(backward=False)(model, W, on(mesh, P("d"), DEVICES * ROWS, WIDTH))
    assert (report.per_device.matmul.forward, report.collectives) == (3 * PRODUCT, {})


def test_fsdp_has_the_same_figures_on_automatic_and_on_explicit_axes():
    def count_on(mesh):
        arguments = on(mesh, P("d"), WIDTH, WIDTH), on(mesh, P("d"), 16 * ROWS, WIDTH)
        with jax.sharding.use_abstract_mesh(mesh):
            return on_tpu(lambda w, x: jnp.sin(x @ w), *arguments)

    automatic, explicit = count_on(AUTOMATIC), count_on(EXPLICIT)
    assert automatic.collectives == explicit.collectives == {"all_gather": 1, "reduce_scatter": 1}
    assert automatic.collective_bytes == explicit.collective_bytes == 2 * W.nbytes
    assert automatic.per_device.total == explicit.per_device.total
    assert automatic.peak_bytes == explicit.peak_bytes


def test_a_mesh_that_splits_nothing_repeats_all_work():
    with jax.sharding.use_abstract_mesh(AUTOMATIC):
        report = on_tpu(lambda w, x: x @ w, W, spec(ROWS, WIDTH))
    assert (report.per_device.matmul.total, report.collectives) == (2 * PRODUCT, {})


def test_cudnn_attention_is_split_along_its_batch():
    def attend(w, x):
        q, k, v = (x @ one for one in w)
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")

    weights, shape = [spec(64, 64, dtype="bfloat16")] * 3, (128, 2, 64)
    counter = count.using(device="h100")
    split = counter(attend, weights, on(AUTOMATIC, P("d"), DEVICES, *shape, dtype="bfloat16"))
    alone = counter(attend, weights, spec(1, *shape, dtype="bfloat16"))
    assert split.per_device.matmul.total == alone.matmul.total
    assert split.activation_bytes == alone.activation_bytes
    assert split.collectives == {"all_reduce": 3}


def test_partitioning_needs_no_devices_and_ignores_xla_flags():
    script = """
import jax, pytest_flops
jax.numpy.ones(2)
mesh = jax.sharding.AbstractMesh((64,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
x = jax.ShapeDtypeStruct((64, 8), "float32", sharding=jax.NamedSharding(mesh, jax.P("d")))
counter = pytest_flops.count.using(device="tpu-v5e")
print(counter(lambda w, x: x @ w, pytest_flops.spec(8, 8), x).collectives)
"""
    flags = "--xla_dump_hlo_module_re=no --xla_dump_hlo_pipeline_re=no --xla_dump_disable_metadata"
    env = os.environ | {"XLA_FLAGS": flags, "JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, check=False)
    assert done.stdout.strip() == b"{'all_reduce': 1}", done.stderr


@pytest.mark.parametrize("options", [{}, {"device": "tpu-v5p"}], ids=str)
@pytest.mark.parametrize("is_scanned", [False, True])
def test_a_look_up_with_out_sharding_keeps_an_explicit_mesh_known(options, is_scanned):
    def look_up(weights, ids):
        return weights[0].at[ids].get(out_sharding=P("d")) @ weights[1]

    def scanned(weights, ids):
        return lax.scan(
            lambda _, shift: (None, look_up(weights, ids + shift)), None, jnp.arange(1)
        )[1]

    table, ids = spec(100, WIDTH), on(EXPLICIT, P("d"), ROWS, dtype="int32")
    weights = [on(EXPLICIT, P(), *weight.shape) for weight in (table, W)]
    with jax.sharding.use_abstract_mesh(EXPLICIT):
        report = count.using(**options)(scanned if is_scanned else look_up, weights, ids)
    assert report.per_device.matmul.total * DEVICES == report.matmul.total == 3 * PRODUCT
    assert report.collectives == {"all_reduce": 2}
    assert report.collective_bytes == 2 * (table.nbytes + W.nbytes)
    assert report.activation_bytes == (ROWS * WIDTH + ROWS) * 4 // DEVICES


EXPERTS = 2 * DEVICES


def own_sizes(choices):
    return lax.dynamic_slice_in_dim(
        jnp.bincount(choices, length=EXPERTS), 2 * lax.axis_index("d"), 2
    )


def two_products(experts, rows, sizes):
    return lax.ragged_dot(jnp.sin(lax.ragged_dot(rows, experts, sizes)), experts, sizes)


def with_whole_rows(experts, rows, choices):
    return lax.psum(two_products(experts, rows, own_sizes(choices)), "d")


def with_gathered_rows(experts, rows, choices):
    rows, choices = lax.all_gather((rows, choices), "d", tiled=True)
    return lax.psum_scatter(two_products(experts, rows, own_sizes(choices)), "d", tiled=True)


def with_given_sizes(experts, rows, choices):
    return lax.psum(two_products(experts, rows, choices[:2]), "d")


def with_sent_rows(experts, rows, choices):
    offsets = [choices[:DEVICES]] * 4
    room = lax.ragged_all_to_all(rows, jnp.zeros((ROWS, WIDTH)), *offsets, axis_name="d")
    return two_products(experts, room, choices[:2])


def with_gathered_experts(experts, rows, choices):
    experts = lax.all_gather(experts, "d", tiled=True)
    return two_products(experts, rows, jnp.bincount(choices, length=EXPERTS))


@pytest.mark.parametrize(
    ("local", "rows", "choices"),
    [
        (with_whole_rows, P(), P()),
        (with_gathered_rows, P("d"), P("d")),
        (with_given_sizes, P(), P("d")),
        (with_sent_rows, P("d"), P("d")),
        (with_gathered_experts, P("d"), P("d")),
    ],
)
def test_experts_do_each_row_once_in_both_passes(local, rows, choices):
    specs = {"in_specs": (P("d"), rows, choices), "out_specs": rows, "check_vma": False}
    mixture = jax.shard_map(local, mesh=AUTOMATIC, **specs)
    report = count(
        mixture, spec(EXPERTS, WIDTH, WIDTH), spec(ROWS, WIDTH), spec(ROWS, dtype="int32")
    )
    assert (report.matmul.forward, report.matmul.backward) == (2 * PRODUCT, 3 * PRODUCT)
    assert report.per_device.matmul.total * DEVICES == report.matmul.total


STEP = """
import jax, jax.numpy as jnp, optax, pytest
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec as P

MESH = AbstractMesh((8,), ("d",), axis_types=(AxisType.Auto,))
UP, DOWN, ROWS = P(None, "d"), P(None, "d"), P("d")
DONATED, SAVED, OFFLOADED = (0, 1), [], ["wide"]
OPTIONS, CEILINGS = dict(device="tpu-v5p"), dict()
{change}

def on(partition, *shape):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(MESH, partition))

@jax.named_scope("mlp")
def layer(x, weights):
    wide = checkpoint_name(x @ weights[0], "wide")
    x += jnp.tanh(wide) @ weights[1]
    return jax.lax.with_sharding_constraint(x, NamedSharding(MESH, ROWS)), None

def step(weights, state, x):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=SAVED, names_which_can_be_offloaded=OFFLOADED,
        offload_src="device", offload_dst="pinned_host")
    block = jax.checkpoint(layer, policy=policy)
    grads = jax.grad(lambda weights: jax.lax.scan(block, x, weights)[0].sum())(weights)
    updates, state = optax.trace(0.9).update(grads, state)
    return optax.apply_updates(weights, updates), state

@pytest.mark.flops_budget(**CEILINGS)
def test_step(flops):
    weights = on(UP, 16, 512, 2048), on(DOWN, 16, 2048, 512)
    arguments = weights, optax.TraceState(weights), on(ROWS, 16384, 512)
    flops.using(step=True, **OPTIONS)(jax.jit(step, donate_argnums=DONATED), *arguments)
"""


def run_step(pytester, change, *flags):
    pytester.makepyfile(test_step=STEP.format(change=change))
    return pytester.runpytest_inprocess("-p", "no:cacheprovider", *flags)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("UP, ROWS = P(None, None, 'd'), P()", "*tensor parallel*"),
        ("SAVED, OFFLOADED = ['wide'], []", "*offloading was lost*"),
        ("DONATED = ()", "*donation was lost*"),
    ],
)
def test_a_regression_fails_with_its_cause(pytester, change, cause):
    run_step(pytester, "", "--flops-update-baseline").assert_outcomes(passed=1)
    result = run_step(pytester, change)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([cause])


def test_a_ceiling_on_undivided_bytes_says_what_to_do(pytester):
    change = "OPTIONS, CEILINGS = dict(), dict(peak_bytes='1 TB')"
    result = run_step(pytester, change, "--flops-update-baseline")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*device=*"])

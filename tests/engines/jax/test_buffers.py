"""The peak as XLA plans it: fusion, updates in place, donation and host memory."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pytest_flops import count, spec

compiled = count.using(device="h100")
with_and_without_device = pytest.mark.parametrize(
    "counter", [count, compiled], ids=["no device", "h100"]
)
LAYERS, ROWS, WIDTH = 8, 512, 128


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def xla_bytes(jitted, *args):
    used = jitted.lower(*args).compile().memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return held + used.temp_size_in_bytes


def test_a_fused_chain_is_one_launch_and_stores_only_its_result():
    x = spec(ROWS, WIDTH)
    report = compiled.using(backward=False, argnums=())(lambda x: jnp.tanh(2 * x + 1).T * 3, x)
    assert (report.launches, report.moved_bytes, report.peak_bytes) == (
        1,
        2 * x.nbytes,
        2 * x.nbytes,
    )
    assert report.forward == 4 * x.size


def test_a_device_changes_no_flops():
    def model(w, x):
        return lax.scan(lambda x, w: (jax.nn.softmax(jax.nn.gelu(x @ w)), None), x, w)[0]

    arguments = spec(LAYERS, WIDTH, WIDTH), spec(ROWS, WIDTH)
    plain, fused = count(model, *arguments), compiled(model, *arguments)
    assert (fused.forward, fused.backward) == (plain.forward, plain.backward)
    assert fused.moved_bytes < plain.moved_bytes


UPDATES = {
    "slice": lambda cache, row, at: lax.dynamic_update_slice(cache, row, (at, 0)),
    "scatter": lambda cache, row, at: cache.at[at[None]].set(row),
    "loop": lambda cache, row, at: lax.fori_loop(
        0, 3, lambda i, c: c.at[at + i].set(row[0]), cache
    ),
}


@with_and_without_device
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize(("donated", "copies"), [(1, 1), ((), 2)])
def test_only_a_donated_cache_is_updated_in_place(counter, update, donated, copies):
    def decode(w, cache, x, at):
        cache = UPDATES[update](cache, x @ w, at)
        return cache, x @ cache.T

    cache = spec(1 << 14, WIDTH)
    arguments = spec(WIDTH, WIDTH), cache, spec(1, WIDTH), spec(dtype="int32")
    report = counter.using(backward=False)(jax.jit(decode, donate_argnums=donated), *arguments)
    assert report.peak_bytes == pytest.approx(copies * cache.nbytes, rel=0.02)


@with_and_without_device
def test_a_donated_argument_that_no_result_fits_stays_alive(counter):
    widen = jax.jit(lambda w, x: (x @ w) @ w.T @ jnp.tile(w, 8), donate_argnums=1)
    peaks = [
        counter.using(backward=False)(function, spec(WIDTH, WIDTH), spec(ROWS, WIDTH)).peak_bytes
        for function in (widen, jax.jit(widen.__wrapped__))
    ]
    assert peaks[0] == peaks[1]


def adam_step(params, state, x):
    def loss(weights):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0].sum()

    updates, state = optax.adam(1e-3).update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize("rows", [32, 1024])
@pytest.mark.parametrize("donated", [(0, 1), ()])
def test_the_peak_of_a_step_is_near_xlas(donated, rows):
    weights = array(LAYERS, 256, 256)
    arguments = weights, jax.eval_shape(optax.adam(1e-3).init, weights), array(rows, 256)
    step = jax.jit(adam_step, donate_argnums=donated)
    report = compiled.using(step=True)(step, *arguments)
    assert report.peak_bytes == pytest.approx(xla_bytes(step, *arguments), rel=0.15)
    assert sum(report.peak.by_kind.values()) == report.peak_bytes


@with_and_without_device
def test_results_that_take_no_donated_buffer_are_there_from_the_start(counter):
    weights, x = array(LAYERS, WIDTH, WIDTH), array(8 * ROWS, WIDTH)
    arguments = weights, jax.eval_shape(optax.adam(1e-3).init, weights), x
    donating, keeping = (
        counter.using(step=True)(jax.jit(adam_step, donate_argnums=donated), *arguments)
        for donated in ((0, 1), ())
    )
    # The state has three arrays. One of the new ones may hold the gradient until it is written.
    assert round((keeping.peak_bytes - donating.peak_bytes) / (4 * weights.size), 2) in (2, 3)


def stack_with(policy, is_scanned):
    def block(x, w):
        return jnp.sin(checkpoint_name(x @ w, "wide")) @ w.T, None

    def stack(weights, x):
        layer = jax.checkpoint(block, policy=policy)
        if is_scanned:
            return lax.scan(layer, x, weights)[0]
        for w in weights:
            x, _ = layer(x, w)
        return x

    return jax.jit(stack)


@pytest.mark.parametrize("is_scanned", [False, True])
def test_offloaded_residuals_are_host_bytes(is_scanned):
    policies = jax.checkpoint_policies
    offloading = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["wide"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    weights = spec(LAYERS, 16, 1024) if is_scanned else [spec(16, 1024)] * LAYERS
    kept, moved = (
        compiled(stack_with(policy, is_scanned), weights, spec(ROWS, 16))
        for policy in (policies.save_only_these_names("wide"), offloading)
    )
    wide = LAYERS * ROWS * 1024 * 4
    assert (kept.host_bytes, moved.host_bytes) == (0, wide)
    assert kept.activation_bytes - moved.activation_bytes == wide
    assert kept.peak_bytes - moved.peak_bytes > wide // 2


@pytest.mark.parametrize("how", ["arrays", "jit"])
def test_an_optimizers_state_on_the_host_is_not_in_the_peak(how):
    mesh = AbstractMesh((1,), ("d",), axis_types=(AxisType.Auto,))
    host, device = (
        NamedSharding(mesh, P(), memory_kind=kind) for kind in ("pinned_host", "device")
    )

    def step(w, momenta, x):
        gradient = jax.grad(lambda w: jnp.sin(x @ w).sum())(w)
        momenta = [jax.device_put(one, device) + gradient for one in momenta]
        return w - momenta[0], [jax.device_put(one, host) for one in momenta]

    w = array(ROWS, ROWS)
    momentum = w if how == "jit" else jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=host)
    given = {"in_shardings": (device, host, device)} if how == "jit" else {}
    step = jax.jit(step, donate_argnums=(0, 1), **given)
    report = compiled.using(step=True)(step, w, [momentum] * 16, array(4, ROWS))
    assert report.host_bytes == 16 * 4 * w.size
    assert report.peak_bytes < 20 * 4 * w.size


def test_a_cache_that_a_scan_reads_and_stacks_anew_is_held_twice():
    def decode(cache, row):
        return lax.scan(lambda _, layer: (None, layer.at[0].set(row)), None, cache)[1]

    cache, step = spec(64, ROWS, WIDTH), jax.jit(decode, donate_argnums=0)
    report = compiled.using(backward=False, argnums=())(step, cache, spec(WIDTH))
    assert report.peak_bytes == pytest.approx(2 * cache.nbytes, rel=0.02)

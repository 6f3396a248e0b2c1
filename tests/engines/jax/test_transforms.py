"""Plain functions through each of JAX's transforms. The first argument is the weight."""

import enum
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

from pytest_flops import FlopsError, UncountedWarning, count, spec
from tests.engines.sizes import ROWS, WIDTH, U, W, X, matmul

forward_only = count.using(backward=False)


def layer(w, x):
    return jnp.tanh(x @ w)


def scanned(length, body=layer, **options):
    return lambda w, x: lax.scan(lambda c, _: (body(w, c), None), x, length=length, **options)[0]


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (scanned(100), 100),
        (scanned(10, unroll=3), 10),
        (scanned(10, reverse=True), 10),
        (scanned(3, scanned(5)), 15),
        (scanned(0), 0),
        (lambda w, x: lax.fori_loop(2, 9, lambda i, c: layer(w, c), x), 7),
        (jax.jit(scanned(4, jax.jit(layer))), 4),
    ],
)
def test_a_scan_multiplies_by_its_length(function, steps):
    assert matmul(count(function, W, X)) == (steps * U, 2 * steps * U)


def test_work_that_a_gradient_would_hoist_is_still_counted_at_each_step():
    report = count(scanned(5, lambda w, c: c + jnp.sin(w @ w)[:ROWS]), W, X)
    assert report.matmul.forward == 5 * 2 * WIDTH**3


def loop(w, x):
    with jax.named_scope("solver"):
        return lax.while_loop(lambda c: c.sum() < 1, functools.partial(layer, w), x)


@pytest.mark.parametrize("trips", [7, {"solver": 7}, {"": 7}])
def test_while_loop_with_trips(trips):
    report = forward_only.using(while_trips=trips)(loop, W, X)
    assert (report["solver"].matmul.forward, report.uncounted) == (7 * U, [])


def test_while_loop_without_trips_counts_one_and_says_so():
    with pytest.warns(UncountedWarning, match="while_loop in solver.*while_trips"):
        assert forward_only(loop, W, X).matmul.forward == U
    with pytest.raises(FlopsError, match="'solvre'.*Did you mean 'solver'"):
        forward_only.using(while_trips={"solvre": 3})(loop, W, X)
    with pytest.raises(ValueError, match=r"(?s)Reverse-mode.*backward=False"):
        count.using(while_trips=3)(loop, W, X)


def test_a_loop_of_integer_work_hides_nothing():
    report = count(
        lambda n: lax.while_loop(lambda i: i < n, lambda i: i + 1, 0), spec(dtype="int32")
    )
    assert (report.total, report.uncounted) == (0, [])


def test_cond_and_switch_take_the_dearest_branch():
    branches = [lambda w, x: x, lambda w, x: layer(w, layer(w, x)), layer]
    switch = count(lambda w, x: lax.switch(x.argmax(), branches, w, x), W, X)
    cond = count(lambda w, x: lax.cond(x.sum() > 0, *branches[1:], w, x), W, X)
    assert matmul(switch) == matmul(cond) == (2 * U, 3 * U)


@pytest.mark.parametrize(
    ("policy", "redone"),
    [(None, 2), ("nothing_saveable", 2), ("dots_saveable", 0), ("everything_saveable", 0)],
)
def test_remat(policy, redone):
    saved = jax.checkpoint(layer, policy=policy and getattr(jax.checkpoint_policies, policy))
    report = count(lambda w, x: saved(w, saved(w, x @ w)), W, X)
    assert (*matmul(report), report.matmul.recompute) == (3 * U, (5 + redone) * U, redone * U)


def test_custom_derivatives_are_counted_as_written():
    by_vjp, by_jvp = jax.custom_vjp(lambda w, x: x @ w), jax.custom_jvp(lambda w, x: x @ w)
    by_vjp.defvjp(lambda w, x: (x @ w, (w, x)), lambda kept, g: (kept[1].T @ (g @ kept[0]), None))
    by_jvp.defjvps(lambda dw, out, w, x: x @ dw + x @ (2 * dw), None)
    assert matmul(count(by_vjp, W, X)) == matmul(count(by_jvp, W, X)) == (U, 2 * U)


def test_vmap_counts_the_batch():
    assert matmul(count(jax.vmap(layer, (None, 0)), W, spec(3, ROWS, WIDTH))) == (3 * U, 3 * U)
    assert matmul(count(jax.vmap(layer, (0, None)), spec(3, WIDTH, WIDTH), X)) == (3 * U, 3 * U)


def test_shard_map_counts_the_mesh():
    mesh = AbstractMesh((4,), ("rows",), (AxisType.Auto,))
    sharded = jax.shard_map(layer, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))
    report = count(sharded, W, X)
    assert (matmul(report), report.uncounted) == ((U, U), [])


def test_nested_shard_maps_count_each_axis_once():
    mesh = AbstractMesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)

    def over(axis, function, **options):
        specs = {"in_specs": (P(), P(axis)), "out_specs": P(axis)}
        return jax.shard_map(function, axis_names={axis}, **specs, **options)

    nested = over("a", over("b", layer), mesh=mesh)
    assert forward_only(nested, W, X).matmul.forward == U
    try:
        jax.eval_shape(
            jax.grad(lambda w, x: nested(w, x).sum()), *map(jnp.ones, (W.shape, X.shape))
        )
    except ValueError:
        pytest.skip("this version of JAX cannot differentiate nested shard_maps")
    assert matmul(count(nested, W, X)) == (U, U)


def blocked(w, x, name=None):
    def product_kernel(w_ref, x_ref, out_ref):
        out_ref[...] = x_ref[...] @ w_ref[...]

    row = pl.BlockSpec((1, WIDTH), lambda i: (i, 0))
    whole = pl.BlockSpec((WIDTH, WIDTH), lambda i: (0, 0))
    estimate = pl.CostEstimate(flops=1, transcendentals=0, bytes_accessed=0)
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(
        product_kernel,
        shape,
        grid=(ROWS,),
        in_specs=[whole, row],
        out_specs=row,
        cost_estimate=estimate,
        name=name,
    )(w, x)


def test_pallas_call_is_its_body_times_its_grid():
    report = forward_only(blocked, W, X)
    assert (report.matmul.forward, report.uncounted) == (U, [])


def test_a_gradient_inside_is_forward_work():
    def step(w, x):
        return w - jax.grad(lambda w: layer(w, layer(w, x)).sum())(w)

    assert matmul(forward_only(step, W, X)) == (5 * U, None)


def test_unused_and_stopped_work():
    assert matmul(count(lambda w, x: [x @ w, layer(w, x)][0], W, X)) == (U, U)
    assert matmul(count(lambda w, x: lax.stop_gradient(x @ w) @ w, W, X)) == (2 * U, U)


def test_work_done_only_for_the_gradient_is_backward():
    report = count(jnp.sin, X)
    assert (report.forward, report.backward) == (
        ROWS * WIDTH,
        2 * ROWS * WIDTH,
    )  # a cosine and a product


_custom = Primitive("custom_kernel")
_custom.def_abstract_eval(lambda x: x)
HIDDEN = {
    "pure_callback": lambda x: jax.pure_callback(np.sin, x, x),
    "io_callback": lambda x: io_callback(np.sin, x, x),
    "ffi_call": lambda x: jax.ffi.ffi_call("flash", x)(x),
    "custom_kernel": _custom.bind,
}


@pytest.mark.parametrize("op", HIDDEN)
def test_hidden_work_is_listed(op):
    with pytest.warns(UncountedWarning, match=op):
        report = forward_only(jax.jit(jax.named_scope("part")(HIDDEN[op])), X)
    assert [(item.op, item.module, item.hidden) for item in report.uncounted] == [
        (op, "part", True)
    ]


def test_printing_hides_nothing():
    assert count(lambda w, x: jax.debug.print("{}", x) or x @ w, W, X).uncounted == []


def test_named_scopes_give_paths_and_argnums_the_parameters():
    block = jax.jit(jax.named_scope("dense")(lambda w, x: jnp.einsum("bi,ij->bj", x, w)))

    def network(x, params):
        for name in ("first", "second", "second"):
            with jax.named_scope(name):
                x = jax.checkpoint(block)(params[name], x)
        return x

    report = count.using(argnums=1)(network, X, {"first": W, "second": W})
    assert list(report.modules) == ["", "first", "first.dense", "second", "second.dense"]
    assert (matmul(report["first.dense"]), matmul(report["second.dense"])) == (
        (U, U),
        (2 * U, 4 * U),
    )
    assert (report["second.dense"].calls, report["second"].params, report.params) == (2, 256, 512)
    with pytest.raises(FlopsError, match="argnums=2"):
        count.using(argnums=2)(network, X, {})


def test_gradient_options():
    assert matmul(count.using(input_grads=True)(layer, W, X)) == (U, 2 * U)
    assert matmul(count.using(argnums=(0, 1))(layer, W, X)) == (U, 2 * U)
    both = count.using(loss=lambda outputs: outputs[0].sum())
    assert matmul(both(lambda w, x: (x @ w, layer(w, x), x.argmax()), W, X)) == (2 * U, U)


def test_only_arrays_are_traced():
    mode = enum.Enum("Mode", "fast slow")

    def function(w, x, repeats, flags, *, speed, name, nothing, empty):
        assert (flags, speed, name, nothing, empty) == ([True, 0.5], mode.fast, "a", None, {})
        assert all(isinstance(array, jax.core.Tracer) for array in x.values())
        return [array @ w for array in x.values() for _ in range(repeats)]

    shape = ROWS, WIDTH
    arrays = dict(
        enumerate([X, np.ones(shape), jnp.ones(shape), jax.ShapeDtypeStruct(shape, "float32")])
    )
    static = {"speed": mode.fast, "name": "a", "nothing": None, "empty": {}}
    assert count(function, W, arrays, 2, [True, 0.5], **static).matmul.forward == 8 * U


def test_plain_objects_and_dicts_of_any_keys_hold_arrays():
    def function(w, batch):
        first = next(iter(batch.fields.values()))
        return types.SimpleNamespace(result=first @ w)

    with jax.checking_leaks():
        report = count(function, W, types.SimpleNamespace(fields={"z": X, 1: spec(1, WIDTH)}))
    assert matmul(report) == matmul(count(lambda w, d: d[1] @ w, W, {1: X, "a": 0})) == (U, U)


@pytest.mark.parametrize(
    "product",
    [
        lax.composite(lambda w, x: x @ w, name="mine.product"),
        lambda w, x: jax.vmap(jax.custom_batching.sequential_vmap(lambda row: row @ w))(x),
        lambda w, x: lax.map(lambda row: row @ w, x, batch_size=3),
        lambda w, x: jax.pmap(lambda part: part @ w)(x[None]),
        lambda w, x: lax.platform_dependent(x, tpu=lambda x: x @ w @ w, default=lambda x: x @ w),
    ],
    ids=["composite", "custom_vmap", "map", "pmap", "platform"],
)
def test_other_calls_are_followed(product):
    assert forward_only(product, W, X).matmul.forward == U


def test_a_changed_argument_is_counted_and_undone():
    cache = {}
    with pytest.warns(UserWarning, match="changed its argument 2"):
        report = forward_only(lambda w, x, cache: cache.update(keys=x @ w), W, X, cache)
    assert (report.matmul.forward, cache) == (U, {})


def test_setup_is_not_counted_or_differentiated():
    def prefill(model, w, prompt):
        return (w, spec(1, WIDTH), prompt @ w), {}

    counter = count.using(setup=prefill, dims={"context": 30})
    report = counter(lambda w, x, keys: x @ w @ keys.T, W, spec("context", WIDTH))
    assert matmul(report) == (2 * WIDTH * (WIDTH + 30),) * 2
    assert report.order("context") == 1


def test_nothing_is_compiled_or_allocated():
    compiled = []

    def listen(event, seconds, **details):
        compiled.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        report = count(scanned(3), spec(10**6, 10**6), spec(10**6, 10**6))
        assert (report.matmul.forward, report.executed, compiled) == (6 * 10**18, False, [])
        jax.jit(lambda x: x + 1)(1)
        assert compiled
    finally:
        if hasattr(jax.monitoring, "unregister_event_duration_listener"):
            jax.monitoring.unregister_event_duration_listener(listen)
        else:
            jax.monitoring.clear_event_listeners()

"""What the engine writes to the trace: real operations in order, with their dataflow."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pytest_flops import Cost, count, spec
from pytest_flops.engines.jax.tracing import passes
from pytest_flops.model.operation import Phase
from pytest_flops.model.trace import OpCall

ROWS, WIDTH = 24, 16
X, W = spec(ROWS, WIDTH), spec(WIDTH, WIDTH)


@pytest.fixture
def calls(monkeypatch):
    """This list gets the charged calls of each count."""
    found, measure = [], passes.measure

    def measuring(trace, *rest):
        found.extend(one for one in trace.events if isinstance(one, OpCall) and one.repeats)
        return measure(trace, *rest)

    monkeypatch.setattr(passes, "measure", measuring)
    return found


def test_the_backward_pass_is_made_of_operations_with_operands(calls):
    count(lambda w, x: jnp.sin(x @ w), W, X)
    by_name = {(call.operation.name, call.phase): call for call in calls}
    product, cosine = by_name["dot_general", Phase.FORWARD], by_name["cos", Phase.BACKWARD]
    assert (cosine.operation.operands, cosine.reads) == ((X,), product.writes)
    assert cosine.writes[0] in by_name["mul", Phase.BACKWARD].reads
    assert all(call.operation.operands for call in calls)


def test_a_custom_derivative_pays_only_for_what_its_forward_pass_adds():
    @jax.custom_vjp
    def double(x):
        return 2 * x

    def forward(x):
        with jax.named_scope("elsewhere"):
            return 2 * x, jnp.exp(x)

    double.defvjp(forward, lambda saved, gradient: (saved * gradient,))
    report = count(double, X)
    assert (report.forward, report.backward) == (X.size, 2 * X.size)


@pytest.mark.parametrize("options", [{}, {"device": "tpu-v5p"}], ids=str)
def test_a_long_scan_is_written_once(calls, options):
    def repeat(w, x):
        return lax.scan(lambda x, _: (jnp.sin(x @ w), None), x, length=100_000)[0]

    report = count.using(**options)(repeat, W, X)
    assert report.matmul.forward == 100_000 * 2 * ROWS * WIDTH * WIDTH
    assert report.activation_bytes == 100_000 * 2 * X.nbytes
    assert len(calls) < 20


@pytest.mark.parametrize("options", [{}, {"device": "h100"}], ids=str)
def test_of_unrolled_microbatches_only_the_largest_has_its_activations_counted(options):
    def gradient(w, x):
        return jax.grad(lambda w: jnp.sin(jnp.sin(x @ w) @ w).sum())(w)

    def step(w, batches):
        return functools.reduce(jnp.add, (gradient(w, x) for x in batches))

    report = count.using(step=True, **options)(step, W, [X, spec(3 * ROWS, WIDTH), X])
    assert report.activation_bytes == 4 * 3 * X.nbytes  # Each layer keeps its input and a cosine.


def test_callbacks_and_collectives_know_their_line(calls):
    def model(w, x):
        jax.debug.print("{}", x[0, 0])
        return lax.psum(x @ w, "batch")

    count.using(axes={"batch": 2}, backward=False)(model, W, X)
    sources = [call.operation.source for call in calls if call.operation.source]
    assert [source.partition(": ")[2] for source in sources] == [
        'jax.debug.print("{}", x[0, 0])',
        'return lax.psum(x @ w, "batch")',
    ]
    assert all(source.startswith(__file__) for source in sources)


@pytest.mark.parametrize("kind", ["shard_map", AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(("axis", "group"), [("outer", (2, 4)), ("inner", (4, 1))])
def test_a_collective_knows_the_distance_between_its_ranks(calls, kind, axis, group):
    types = (AxisType.Explicit if kind == "shard_map" else kind,) * 2
    mesh = AbstractMesh((2, 4), ("outer", "inner"), axis_types=types)
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(mesh, P(axis)))
    total = functools.partial(jnp.sum, axis=0)
    if kind == "shard_map":
        total = jax.shard_map(
            lambda x: lax.psum(x, axis), mesh=mesh, in_specs=P(axis), out_specs=P()
        )
    with jax.sharding.use_abstract_mesh(mesh):
        count.using(backward=False, partition=True)(total, x)
    exchanges = [call.operation.collective for call in calls if call.operation.collective]
    assert [(one.group_size, one.stride) for one in exchanges] == [group]


def test_an_uncounted_call_is_held_by_its_calls_and_its_operands(calls):
    def model(w, x):
        def foreign(x, _):
            return jax.ffi.ffi_call("unknown", jax.typeof(x))(x, w), None

        return lax.scan(foreign, x, length=10)[0]

    with pytest.warns(match="foreign code"):
        count.using(backward=False)(model, W, X)
    (call,) = (call for call in calls if call.operation.is_uncounted)
    assert (call.repeats, call.operation.operands) == (10, (X, W))


def quantized(w, x, scales):
    return jnp.zeros(x.shape)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
def test_the_scales_of_a_declared_product_are_not_its_factors(dtype):
    costs = {quantized: lambda w, x, scales: Cost(matmul=1000)}
    arguments = spec(*W.shape, dtype=dtype), spec(*X.shape, dtype=dtype), spec(ROWS, 1)
    report = count.using(backward=False, costs=costs)(lambda *args: quantized(*args), *arguments)
    assert report.matmul_by_dtype == {dtype: 1000}

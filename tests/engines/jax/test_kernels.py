"""Pallas kernels, and the attention and grouped kernels that JAX ships."""

import functools
import inspect

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.extend.core import Primitive

from pytest_flops import count, spec
from tests.engines.sizes import matmul

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
forward_only = count.using(backward=False, framework="jax")

HEADS, QUERIES, KEYS, DEPTH = 2, 256, 512, 128
PAIRS = HEADS * QUERIES * KEYS
PRODUCT = 2 * PAIRS * DEPTH  # attention has two of these, and up to four in its backward pass


def half(*dims):
    return spec(*dims, dtype="bfloat16")


def splashed(make=splash.make_splash_mha, **layout):
    blocks = {f"block_{name}": 128 for name in ("q", "kv", "q_dkv", "kv_dkv")}
    if not layout.get("use_fused_bwd_kernel"):
        blocks |= {"block_q_dq": 128, "block_kv_dq": 128}
    mask = splash.MultiHeadMask([splash.CausalMask((QUERIES, KEYS))] * HEADS)
    sizes = splash.BlockSizes(**blocks, **layout)
    return lambda *qkv: make(mask, block_sizes=sizes, head_shards=1, q_seq_shards=1)(*qkv)


def triton(*qkv):
    attention = pytest.importorskip("jax.experimental.pallas.ops.gpu.attention")
    return attention.mha(*qkv, None, causal=True)


HEADS_FIRST = [(HEADS, QUERIES, DEPTH), (HEADS, KEYS, DEPTH), (HEADS, KEYS, DEPTH)]
TOKENS_FIRST = [(1, QUERIES, HEADS, DEPTH), (1, KEYS, HEADS, DEPTH), (1, KEYS, HEADS, DEPTH)]
SEQ_MINOR = splash.QKVLayout.SEQ_MINOR
ATTENTION = {
    "cudnn": (
        functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
        TOKENS_FIRST,
    ),
    "flash": (
        functools.partial(flash.flash_attention, causal=True),
        [(1, *shape) for shape in HEADS_FIRST],
    ),
    "splash": (splashed(), HEADS_FIRST),
    "splash, fused and transposed": (
        splashed(use_fused_bwd_kernel=True, q_layout=SEQ_MINOR, k_layout=SEQ_MINOR),
        HEADS_FIRST,
    ),
    "splash, one key head": (
        splashed(splash.make_splash_mqa),
        [HEADS_FIRST[0], (KEYS, DEPTH), (KEYS, DEPTH)],
    ),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_kernel_has_two_products_forward_and_four_backward(name):
    function, shapes = ATTENTION[name]
    report = count.using(argnums=(0, 1, 2), framework="jax")(function, *map(half, shapes))
    assert (matmul(report), report.uncounted) == ((2 * PRODUCT, 4 * PRODUCT), [])
    assert report.forward - report.matmul.forward == 6 * PAIRS  # a scale and a softmax
    assert report.matmul_by_dtype == {"bfloat16": 6 * PRODUCT}


def test_triton_attention():
    report = count.using(argnums=(0, 1, 2))(triton, *[half(TOKENS_FIRST[1])] * 3)
    assert matmul(report) == (4 * PRODUCT, 8 * PRODUCT)  # twice the queries


@pytest.mark.parametrize(
    ("name", "argnums", "products"), [("cudnn", 2, 1), ("flash", 0, 2), ("splash", (1, 2), 3)]
)
def test_attention_kernel_pays_only_for_the_gradients_in_use(name, argnums, products):
    function, shapes = ATTENTION[name]
    report = count.using(argnums=argnums, framework="jax")(function, *map(half, shapes))
    assert report.matmul.backward == products * PRODUCT


def test_mapped_attention_kernel_counts_the_whole_batch():
    mapped = jax.vmap(splashed(), in_axes=(0, None, 1))
    arguments = half(3, HEADS, QUERIES, DEPTH), half(HEADS_FIRST[1]), half(HEADS, 3, KEYS, DEPTH)
    assert forward_only(mapped, *arguments).matmul.forward == 3 * 2 * PRODUCT


def test_megablox_is_a_grouped_product_in_both_passes():
    arguments = half(512, 256), half(4, 256, 384), spec(4, dtype="int32")
    report = count.using(argnums=(0, 1))(lambda *a: megablox.gmm(*a, jnp.bfloat16), *arguments)
    flops = 2 * 512 * 256 * 384
    assert (matmul(report), report.uncounted) == ((flops, 2 * flops), [])


def test_megablox_with_a_share_of_the_experts_does_that_share():
    def local(*arguments):
        return megablox.gmm(*arguments, jnp.bfloat16, (128, 128, 128), jnp.int32(2))

    report = forward_only(local, half(512, 256), half(2, 256, 384), spec(8, dtype="int32"))
    assert report.matmul.forward == 2 * 512 * 256 * 384 // 4


OUT = "out_type" if "out_type" in inspect.signature(plgpu.kernel).parameters else "out_shape"
SIDE = 128
BLOCK = 2 * SIDE**3
SQUARE = jax.ShapeDtypeStruct((SIDE, SIDE), jnp.float32)


def blocks_multiplied(kernel, grid=(), transform=lambda call: call, **settings):
    """How often a kernel multiplies its square operand by itself."""
    call = pl.pallas_call(kernel, out_shape=SQUARE, grid=grid, **settings)
    report = forward_only(transform(call), spec(SIDE, SIDE))
    assert report.uncounted == []
    return report.matmul.forward / BLOCK


def multiply(x, out):
    out[...] = x[...] @ x[...]


def test_a_users_kernel_is_not_taken_for_jaxs_by_its_name():
    def _flash_attention_kernel(x, out):
        multiply(x, out)

    assert blocks_multiplied(_flash_attention_kernel, (3,), name="splash_mha_fwd") == 3


@pytest.mark.filterwarnings("ignore::pytest_flops.UncountedWarning")
def test_a_users_primitive_is_not_taken_for_jaxs_by_its_name():
    load = Primitive("load")
    load.def_abstract_eval(lambda x: x)
    (item,) = forward_only(load.bind, spec(4)).uncounted
    assert (item.op, item.hidden) == ("load", True)


@pytest.mark.parametrize(
    ("condition", "runs"),
    [
        (lambda i, j: j == 0, 4),
        (lambda i, j: j != pl.num_programs(1) - 1, 4 * 5),
        (lambda i, j: j <= i, 1 + 2 + 3 + 4),
        (lambda i, j: (j // 2 == 1) & (i % 2 == 0), 2 * 2),
        (lambda i, j: jnp.where(i > 2, j, 0) > 3, 2),
    ],
)
def test_a_branch_runs_at_the_positions_that_take_it(condition, runs):
    def kernel(x, out):
        pl.when(condition(pl.program_id(0), pl.program_id(1)))(lambda: multiply(x, out))

    assert blocks_multiplied(kernel, (4, 6)) == runs


def test_nested_branches_under_vmap():
    def kernel(x, out):
        step = pl.program_id(0)

        @pl.when(step > 1)
        def _():
            pl.when(step < 4)(lambda: multiply(x, out))

    def mapped(call):
        return lambda x: jax.vmap(call)(jnp.stack([x] * 5))

    assert blocks_multiplied(kernel, (8,), mapped) == 5 * 2


def test_a_branch_on_data_is_taken_everywhere():
    def kernel(x, out):
        pl.when(x[0, 0] > 0)(lambda: multiply(x, out))

    assert blocks_multiplied(kernel, (8,)) == 8


def test_loops_and_their_branches_follow_the_position():
    def triangle(x, out):
        lax.fori_loop(0, pl.program_id(0), lambda *_: multiply(x, out), None)

    def diagonal(x, out):
        row = pl.program_id(0)
        lax.fori_loop(0, 3, lambda k, _: pl.when(k == row)(lambda: multiply(x, out)), None)

    assert blocks_multiplied(triangle, (5,)) == 0 + 1 + 2 + 3 + 4
    assert blocks_multiplied(diagonal, (5,)) == 3


@pytest.fixture
def on_a_tpu():
    """A pipeline asks for the kind of device."""
    kinds = jax.sharding.AbstractDevice
    extra = {"platform": "tpu"} if "platform" in kinds.__dataclass_fields__ else {}
    device = kinds(device_kind="TPU v5", num_cores=1, **extra)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        yield


@pytest.mark.usefixtures("on_a_tpu")
def test_a_pipeline_inside_a_kernel_has_a_grid_of_its_own():
    def step(x, out):
        pl.when(pl.program_id(1) > 0)(lambda: multiply(x, out))

    def kernel(x, out):
        block = [pl.BlockSpec((SIDE, SIDE), lambda i, j: (0, 0))]
        pltpu.emit_pipeline(step, grid=(2, 3), in_specs=block, out_specs=block)(x, out)

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    assert blocks_multiplied(kernel, in_specs=[anywhere], out_specs=anywhere) == 2 * 2


def test_copies_semaphores_and_assertions_are_free():
    def kernel(x, out, copied, signal):
        pltpu.async_copy(x, out, copied).wait()
        pl.semaphore_signal(signal)
        pl.semaphore_wait(signal)
        pl.debug_check(pl.program_id(0) < 2, "outside the grid")

    semaphores = [pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR]
    call = pl.pallas_call(kernel, out_shape=SQUARE, grid=(2,), scratch_shapes=semaphores)
    report = forward_only(call, spec(SIDE, SIDE))
    assert (report.forward, report.uncounted) == (0, [])


def test_a_kernel_on_a_mesh_runs_on_each_core():
    def kernel(x, out):
        pl.when(lax.axis_index("core") > 0)(lambda: multiply(x, out))

    mesh = plgpu.Mesh(grid=(4,), grid_names=("core",))
    if not hasattr(pl, "kernel"):
        pytest.skip("this JAX has no pl.kernel")
    report = forward_only(pl.kernel(kernel, **{OUT: SQUARE}, mesh=mesh), spec(SIDE, SIDE))
    assert (report.matmul.forward, report.uncounted) == (3 * BLOCK, [])


def test_wgmma_multiplies_the_slices_that_it_is_given():
    def kernel(left, right, out):
        def accumulate(total):
            plgpu.wgmma(total, left.at[lax.axis_index("block"), :, :32], right.at[:32])
            return total[...]

        out[...] = pl.run_scoped(accumulate, plgpu.ACC((64, 128), jnp.float32))

    out = jax.ShapeDtypeStruct((64, 128), jnp.float32)
    call = plgpu.kernel(kernel, **{OUT: out}, grid=(3,), grid_names=("block",))
    report = forward_only(call, half(3, 64, 256), half(256, 128))
    assert report.matmul_by_dtype == {"bfloat16": 3 * 2 * 64 * 128 * 32}

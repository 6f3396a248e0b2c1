"""Triton kernels without a declared cost, whose work comes from a sample of their programs."""

import pytest
import torch

import pytest_flops
from pytest_flops import Cost, UncountedWarning, spec
from pytest_flops.engines.torch.kernels import triton_programs

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytest.importorskip("numpy")
tanh = pytest.importorskip("triton.language.extra.libdevice").tanh
counter = pytest_flops.count.using(backward=False, framework="torch")
TILE = 2 * 16**3  # These are the FLOPs of one call of `tile_product`.


@triton.jit
def product(a, b, c, M, N, K, BLOCK: tl.constexpr, STEP: tl.constexpr):
    across = tl.cdiv(N, BLOCK)
    rows = tl.program_id(0) // across * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    inner = tl.arange(0, STEP)
    left = a + rows[:, None] * K + inner[None, :]
    right = b + inner[:, None] * N + columns[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for _ in range(tl.cdiv(K, STEP)):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += STEP
        right += STEP * N
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(c.dtype.element_ty))


def multiply(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    product[(m // 128 * (n // 128),)](a, b, c, m, n, k, BLOCK=128, STEP=32)
    return c


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(128, 128, 32, "float32"), (384, 640, 96, "float16"), (8192, 8192, 8192, "bfloat16")],
)
def test_a_product(m, n, k, dtype):
    report = counter(multiply, spec(m, k, dtype=dtype), spec(k, n, dtype=dtype))
    assert report.matmul_by_dtype == {dtype: 2 * m * n * k}
    assert report.moved_bytes == getattr(torch, dtype).itemsize * (m * k + k * n + m * n)
    assert not report.uncounted


@pytest.mark.parametrize("wrap", [torch.library.custom_op, torch.library.triton_op])
def test_a_kernel_inside_a_custom_operator(wrap):
    @wrap(f"sampled::{wrap.__name__}", mutates_args=())
    def operator(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return multiply(a, b)

    report = counter(operator, spec(256, 64), spec(64, 128))
    assert (report.matmul.forward, report.uncounted) == (2 * 256 * 64 * 128, [])


def test_a_declared_cost_wins():
    declared = counter.using(costs={product: lambda *args, **kwargs: Cost(matmul=7)})
    report = declared(multiply, spec(128, 128), spec(128, 128))
    assert (report.matmul.forward, report.remarks) == (7, [])


@triton.jit
def attention(q, k, v, out, length, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    block, head = tl.program_id(0), tl.program_id(1)
    rows, features = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    base = head.to(tl.int64) * length * WIDTH + features[None, :]
    query = tl.load(q + base + rows[:, None] * WIDTH)
    total, norm = tl.zeros((BLOCK, WIDTH), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, min((block + 1) * BLOCK, length), BLOCK):
        keys = start + tl.arange(0, BLOCK)
        scores = tl.dot(query, tl.load(k + base + keys[:, None] * WIDTH).T) * scale
        weights = tl.where(rows[:, None] >= keys[None, :], tl.exp(tanh(scores)), 0.0)
        norm += weights.sum(1)
        total += tl.dot(weights.to(query.dtype), tl.load(v + base + keys[:, None] * WIDTH))
    tl.store(out + base + rows[:, None] * WIDTH, (total / norm[:, None]).to(query.dtype))


@pytest.mark.parametrize(("heads", "length"), [(1, 192), (32, 4096)])
def test_causal_attention_is_charged_the_blocks_up_to_the_diagonal(heads, length):
    def attend(q):
        attention[length // 64, heads](q, q, q, torch.empty_like(q), length, 0.1, 128, 64)

    blocks = length // 64 * (length // 64 + 1) // 2
    report = counter(attend, spec(heads, length, 128, dtype="bfloat16"))
    assert report.matmul.forward == heads * blocks * 4 * 64 * 64 * 128


@triton.jit
def tile_product(x):
    tile = tl.load(x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :])
    return tl.dot(tile, tile)


@triton.jit
def ragged(x, offsets):
    for _ in range(tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)):
        tile_product(x)


def test_known_offsets_steer_the_programs():
    def twice(x):
        ragged[(3,)](x, torch.tensor([0, 5, 6, 40]))
        ragged[(3,)](x, torch.tensor([0, 1, 2, 3]))

    assert counter(twice, spec(16, 16)).matmul.forward == (40 + 3) * TILE


def test_work_that_depends_on_unknown_values_is_listed_once_for_all_launches():
    def launches(x, offsets, times):
        for _ in range(times):
            ragged[(3,)](x, offsets)

    with pytest.warns(UncountedWarning, match="depends on values"):
        once, often = (counter(launches, spec(16, 16), spec(4, dtype="int64"), n) for n in (1, 10))
    assert [item.op for item in often.uncounted] == ["ragged"]
    assert often.moved_bytes == 10 * once.moved_bytes == 10 * (4 * 256 + 8 * 4)


@triton.jit
def skip_ignored(x, labels):
    if tl.load(labels + tl.program_id(0)) != -100:
        tl.store(x + tl.program_id(0), tl.exp(tl.load(x + tl.program_id(0))))


def test_a_branch_on_unknown_values_does_no_harm_without_a_product():
    report = counter(lambda x, y: skip_ignored[(99,)](x, y), spec(99), spec(99, dtype="int64"))
    assert (report.forward, report.uncounted) == (99, [])


@triton.jit
def first_only(x):
    if tl.program_id(0) == 0:
        tile_product(x)


@triton.jit
def counted_first(x, trips):
    total = 0
    for trip in range(trips):
        total += trip
    for _ in range(total):
        tile_product(x)


@triton.jit
def every_third(x, trips):
    for trip in range(trips):
        if trip % 3 == 2:
            tile_product(x)


@triton.jit
def triangle(x):
    if tl.program_id(1) <= tl.program_id(0):
        tile_product(x)


@pytest.mark.parametrize(
    ("launch", "tiles", "error"),
    [
        (lambda x: first_only[(10_000,)](x), 1, 0),
        (lambda x: first_only[(0,)](x), 0, 0),
        (lambda x: counted_first[(1,)](x, 10), 45, 0),
        (lambda x: every_third[(2,)](x, 30), 2 * 10, 0),
        (lambda x: triangle[64, 64](x), 64 * 65 // 2, 0.05),
    ],
)
def test_programs_and_trips_that_differ(launch, tiles, error):
    assert counter(launch, spec(16, 16)).matmul.forward == pytest.approx(tiles * TILE, rel=error)


@triton.jit
def endless(x):
    while tl.load(x) == 0:
        pass


@triton.jit
def assembly(x):
    tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.float32, True, 1)


@pytest.mark.parametrize(("kernel", "reason"), [(endless, "too long"), (assembly, "inline_asm")])
def test_a_kernel_that_cannot_be_sampled_is_listed(kernel, reason, monkeypatch):
    monkeypatch.setattr(triton_programs, "MOST_STEPS", 500)
    with pytest.warns(UncountedWarning, match=reason):
        assert counter(lambda x: kernel[(1,)](x), spec(4)).forward == 0


def test_triton_and_the_kernels_module_are_left_as_they_were():
    owners = tl, tl.core, tl.math, tl.tensor, tl.dtype, type(attention)
    before = [dict(vars(owner)) for owner in owners], dict(globals())
    test_causal_attention_is_charged_the_blocks_up_to_the_diagonal(1, 64)
    assert before == ([dict(vars(owner)) for owner in owners], dict(globals()))


@triton.jit
def square_tiles(tiles):
    tile = tiles.load([16 * tl.program_id(0), 0])
    tiles.store([16 * tl.program_id(0), 0], tl.dot(tile, tile))


def test_a_tensor_descriptor_on_the_meta_device():
    descriptors = pytest.importorskip("triton.tools.tensor_descriptor")

    class Tiled(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            square_tiles[(3,)](descriptors.TensorDescriptor.from_tensor(y, [16, 16]))
            return y

    assert counter(Tiled(16, 16, device="meta"), spec(48, 16)).matmul.forward == (3 + 3) * TILE

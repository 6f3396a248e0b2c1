"""Every attention kernel, in its own layout. Those of accelerators are counted from shapes."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pytest_flops
from pytest_flops import spec
from tests.engines.sizes import matmul

aten = torch.ops.aten
BATCH, HEADS, QUERIES, KEYS, WIDTH = 2, 4, 3, 7, 8
PER_PAIR = 2 * HEADS * (WIDTH + WIDTH)
FIRST_ALIGN, LAST_ALIGN = 1 + 2 + 3, 5 + 6 + 7  # causal pairs, by which query meets which key
masked = pytest_flops.count.using(attention="masked")


def operands(query, key, needs="qkv"):
    return [
        torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=name in needs)
        for name, shape in zip("qkv", (query, key, key), strict=True)
    ]


def heads_first():
    return operands((BATCH, HEADS, QUERIES, WIDTH), (BATCH, HEADS, KEYS, WIDTH))


def sequence_first():
    return operands((BATCH, QUERIES, HEADS, WIDTH), (BATCH, KEYS, HEADS, WIDTH))


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


def flash(q, k, v, starts=(None, None), causal=True, **options):
    return aten._flash_attention_forward(q, k, v, *starts, 3, 7, 0.0, causal, False, **options)[0]


def efficient(q, k, v, starts=(None, None), kind=1, **options):
    arguments = q, k, v, None, *starts, 3, 7, 0.0, kind, True
    return aten._efficient_attention_forward(*arguments, **options)[0]


def cudnn(q, k, v, starts=(None, None)):
    return aten._cudnn_attention_forward(q, k, v, None, *starts, 3, 7, True, 0.0, True)[0]


def named(name, *arguments):
    return lambda q, k, v: getattr(aten, f"_scaled_dot_product_{name}")(q, k, v, *arguments)[0]


def window(left, right, causal=False):
    return lambda *qkv: flash(*qkv, causal=causal, window_size_left=left, window_size_right=right)


# name: the kernel, its operands, and the pairs that its mask leaves in one head
KERNELS = {
    "cpu": (named("flash_attention_for_cpu", 0.0, True), heads_first, FIRST_ALIGN),
    "flash": (named("flash_attention", 0.0, True), heads_first, LAST_ALIGN),
    "efficient": (named("efficient_attention", None, True, 0.0, True), heads_first, FIRST_ALIGN),
    "cudnn": (named("cudnn_attention", None, True, 0.0, True), heads_first, FIRST_ALIGN),
    "inner cudnn": (cudnn, heads_first, FIRST_ALIGN),
    "inner flash": (flash, sequence_first, LAST_ALIGN),
    "flash without a limit": (window(-1, -1), sequence_first, 3 * 7),
    "flash behind": (window(2, -1, causal=True), sequence_first, 3 * 3),
    "flash around": (window(1, 1), sequence_first, 3 + 3 + 2),
    "flash on itself": (window(0, 0), sequence_first, 3),
    "inner efficient": (efficient, sequence_first, FIRST_ALIGN),
    "efficient, no mask": (lambda *qkv: efficient(*qkv, kind=0), sequence_first, 3 * 7),
    "efficient at the end": (lambda *qkv: efficient(*qkv, kind=2), sequence_first, LAST_ALIGN),
    "efficient behind": (lambda *qkv: efficient(*qkv, window_size=2), sequence_first, 1 + 2 + 2),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel(name):
    kernel, make, pairs = KERNELS[name]
    has_gradient = name != "inner cudnn" or hasattr(aten, "_cudnn_attention_backward")
    for counter, each in (pytest_flops.count, QUERIES * KEYS), (masked, pairs):
        report = counter.using(backward=has_gradient)(kernel, *make())
        forward = BATCH * each * PER_PAIR
        assert matmul(report) == (forward, 2 * forward if has_gradient else None)
        assert report.uncounted == []


# Sequences of 1 and 3 queries, with 7 and 2 keys.
STARTS = offsets(0, 1, 4), offsets(0, 7, 9)


@pytest.mark.parametrize(
    ("kernel", "batch", "causal"),
    [
        (flash, (), 7 + (0 + 1 + 2)),
        (efficient, (1,), 1 + (1 + 2 + 2)),
        (cudnn, (), 1 + (1 + 2 + 2)),
    ],
)
def test_packed_sequences_are_counted_by_their_offsets(kernel, batch, causal):
    qkv = operands((*batch, 4, HEADS, WIDTH), (*batch, 9, HEADS, WIDTH), needs="")
    assert pytest_flops.count(kernel, *qkv, STARTS).matmul.forward == (7 + 3 * 2) * PER_PAIR
    assert masked(kernel, *qkv, STARTS).matmul.forward == causal * PER_PAIR


def test_calls_of_one_shape_can_have_other_offsets():
    def twice(*qkv):
        return flash(*qkv, STARTS), flash(*qkv, (offsets(0, 3, 4), STARTS[1]))

    report = pytest_flops.count(twice, *operands((4, HEADS, WIDTH), (9, HEADS, WIDTH)))
    assert report.matmul.forward == ((7 + 3 * 2) + (3 * 7 + 2)) * PER_PAIR


@pytest.mark.parametrize(
    ("kernel", "batch", "option"), [(flash, (), "seqused_k"), (efficient, (1,), "seqlen_k")]
)
def test_only_the_used_part_of_a_cache_counts(kernel, batch, option):
    qkv = operands((*batch, 4, HEADS, WIDTH), (*batch, 9, HEADS, WIDTH), needs="")
    report = pytest_flops.count(kernel, *qkv, STARTS, **{option: offsets(5, 1)})
    assert report.matmul.forward == (5 + 3 * 1) * PER_PAIR


@pytest.mark.parametrize(
    "unknown", [spec(3, dtype="int32"), torch.empty(3, dtype=torch.int32, device="meta")]
)
def test_offsets_without_values_are_counted_at_the_longest(unknown):
    qkv = operands((4, HEADS, WIDTH), (9, HEADS, WIDTH))
    report = pytest_flops.count(flash, *qkv, (unknown, unknown))
    assert report.matmul.forward == 2 * 3 * 7 * PER_PAIR
    assert any("longest" in remark for remark in report.remarks)


def test_a_kernel_that_the_cpu_lacks_is_not_run_on_small_inputs():
    query, key = (spec(tokens, HEADS, WIDTH, dtype="bfloat16") for tokens in (4, 9))
    report = pytest_flops.count(flash, query, key, key, STARTS)
    assert (report.matmul.forward, report.remarks) == ((7 + 3 * 2) * PER_PAIR, [])


@pytest.mark.parametrize(("needs", "products"), [("qkv", 4), ("v", 1), ("q", 2)])
@pytest.mark.parametrize(
    ("window_size", "pairs"), [((-1, -1), 9 + 25), ((-1, 0), 6 + 15), ((1, 0), 5 + 9)]
)
def test_varlen_attn(needs, products, window_size, pairs):
    varlen = pytest.importorskip("torch.nn.attention.varlen")

    def attend(q, k, v, starts):
        return varlen.varlen_attn(q, k, v, starts, starts, 5, 5, window_size=window_size)

    report = masked(attend, *operands(*[(8, HEADS, WIDTH)] * 2, needs), offsets(0, 3, 8))
    assert matmul(report) == (pairs * PER_PAIR, products * pairs * PER_PAIR // 2)
    assert report.uncounted == []


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_attention_over_nested_tensors(count, layout):
    class Attention(nn.Linear):
        def forward(self, x):
            heads = super().forward(x).view(2, -1, HEADS, WIDTH).transpose(1, 2)
            heads = heads if layout == torch.jagged else heads.contiguous()
            return F.scaled_dot_product_attention(heads, heads, heads).contiguous().values()

    x = torch.nested.nested_tensor([torch.ones(3, 6), torch.ones(5, 6)], layout=layout)
    report = count(Attention(6, HEADS * WIDTH), x)
    projection, attention = 2 * 8 * 6 * HEADS * WIDTH, (9 + 25) * PER_PAIR
    assert matmul(report) == (projection + attention, projection + 2 * attention)
    assert report.uncounted == []


def test_one_key_for_all_batches_and_one_query_for_all_heads(count):
    q, k = spec(BATCH, 1, QUERIES, WIDTH), spec(HEADS, KEYS, WIDTH)
    report = count(F.scaled_dot_product_attention, q, k, k)
    assert report.matmul.forward == BATCH * QUERIES * KEYS * PER_PAIR

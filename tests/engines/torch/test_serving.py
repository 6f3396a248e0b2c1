"""`setup`, masked attention and `watch`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import pytest_flops
from pytest_flops import FlopsError, spec
from tests.engines.sizes import ROWS, WIDTH, U, matmul
from tests.engines.torch.reference import Call, linear


def attend_to_cache(self, x, cache):
    cache.append(self.key(x))
    keys = torch.cat(cache, 1)
    return F.scaled_dot_product_attention(x, keys, keys)


def prefill(model, prompt):
    cache = []
    model(prompt, cache)
    return (spec(1, 1, WIDTH),), {"cache": cache}


def test_setup_is_not_counted(count):
    counter = count.using(setup=prefill, dims={"context": 30}, backward=False)
    report = counter(Call(attend_to_cache, key=linear()), spec(1, "context", WIDTH))
    assert report.matmul.forward == 2 * WIDTH**2 + 4 * 31 * WIDTH
    assert (report["key"].calls, report["key"].inputs) == (1, (spec(1, 1, WIDTH),))
    assert (report.order("context"), report.notes) == (1, [])


def test_setup_must_return_the_arguments(count):
    with pytest.raises(FlopsError, match=r"must return the \(args, kwargs\)"):
        count.using(setup=lambda model, x: x)(linear(), spec(ROWS, WIDTH))


LENGTH, WINDOW = 128, 4
DISTANCE = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
IN_WINDOW = (DISTANCE >= 0) & (DISTANCE < WINDOW)
WINDOW_PAIRS = LENGTH * WINDOW - WINDOW * (WINDOW - 1) // 2


@pytest.mark.parametrize(
    ("options", "pairs"),
    [
        ({}, LENGTH**2),
        ({"is_causal": True}, LENGTH * (LENGTH + 1) // 2),
        ({"attn_mask": IN_WINDOW}, WINDOW_PAIRS),
        ({"attn_mask": torch.where(IN_WINDOW, 0, -torch.inf)[None, None]}, WINDOW_PAIRS),
        ({"attn_mask": torch.where(IN_WINDOW, -1.0, torch.finfo().min)}, WINDOW_PAIRS),
        ({"attn_mask": torch.arange(LENGTH)[None] < 10}, LENGTH * 10),
    ],
    ids=["none", "causal", "window", "additive", "minimum", "padding"],
)
def test_masked_attention_counts_live_pairs(count, options, pairs):
    q = nn.Parameter(torch.randn(2, 3, LENGTH, 8))
    masked = count.using(attention="masked")(F.scaled_dot_product_attention, q, q, q, **options)
    assert matmul(masked) == (6 * pairs * 4 * 8, 6 * pairs * 8 * 8)
    dense = count(F.scaled_dot_product_attention, q, q, q, **options)
    assert dense.matmul.forward == 6 * LENGTH**2 * 4 * 8


def test_a_mask_that_is_used_again_or_changed(count):
    def attend(q):
        mask = torch.ones(4, 4, dtype=torch.bool)
        first = [F.scaled_dot_product_attention(q, q, q, mask) for _ in range(2)]
        return first, F.scaled_dot_product_attention(q, q, q, mask.tril_())

    report = count.using(attention="masked")(attend, spec(1, 1, 4, 8))
    assert report.matmul.forward == (16 + 16 + 10) * 4 * 8


def test_masked_flex_attention(count):
    mask = create_block_mask(
        lambda b, h, q, k: (q >= k) & (q - k < WINDOW), 1, 1, LENGTH, LENGTH, "cpu"
    )
    q = torch.randn(2, 3, LENGTH, 16)
    report = count.using(attention="masked")(flex_attention, q, q, q, block_mask=mask)
    assert report.matmul.forward == 6 * WINDOW_PAIRS * 4 * 16


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def by_module(report):
    return {path: matmul(module) for path, module in report.modules.items()}


@pytest.mark.parametrize(
    "make",
    [
        encoder,
        lambda: Call(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(WIDTH, 8, 2, bidirectional=True)),
        lambda: nn.Sequential(nn.Conv1d(5, 5, 3, groups=5), nn.ConvTranspose1d(5, 2, 3, 2)),
        lambda: Call(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=encoder()),
    ],
    ids=["transformer", "lstm", "convolutions", "checkpoint"],
)
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_watched_training_step_has_the_matmuls_of_a_count(make, options):
    model, x = make(), torch.randn(3, 5, WIDTH)
    counted, optimizer = (
        pytest_flops.count(model, x),
        torch.optim.AdamW(model.parameters(), **options),
    )
    weight = next(model.parameters())
    before = weight.detach().clone()
    with pytest_flops.count.watch(model) as watched:
        model(x).square().mean().backward()
        optimizer.step()
    report = watched.report
    assert by_module(report) == by_module(counted) | {"optimizer": (0, 0)}
    assert report["optimizer"].forward > 10 * counted.params  # AdamW's arithmetic
    assert (report.executed, report.uncounted) == (True, [])
    assert not torch.equal(weight, before)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("padding", [None, torch.arange(5) >= torch.tensor([[4], [2], [3]])])
def test_watching_the_fast_path(mode, padding):
    model, x = encoder().eval(), torch.randn(3, 5, WIDTH)
    with mode():
        counted = pytest_flops.count(model, x, src_key_padding_mask=padding)
        with pytest_flops.count.watch(model) as watched:
            model(x, src_key_padding_mask=padding)
    assert "_transformer_encoder_layer_fwd" in watched.report["layers.0"].ops
    assert by_module(watched.report) == by_module(counted)


def test_watch_sums_steps_and_passes_errors_on():
    model = linear()
    with pytest_flops.count.watch(model) as watched:
        for _ in range(3):
            model(torch.ones(ROWS, WIDTH)).sum().backward()
        with pytest.raises(FlopsError, match="once the `with` block has ended"):
            _ = watched.report
    assert (matmul(watched.report), watched.report.calls) == ((3 * U, 3 * U), 3)
    with pytest.raises(KeyError), pytest_flops.count.watch(model):
        raise KeyError
    assert matmul(pytest_flops.count(model, spec(ROWS, WIDTH))) == (U, U)

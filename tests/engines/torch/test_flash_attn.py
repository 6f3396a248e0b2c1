"""The built-in costs of flash-attn 2 and 3."""

import importlib
import importlib.metadata
import importlib.util
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pytest_flops
from pytest_flops import Cost, FlopsError, spec
from pytest_flops.engines.torch.kernels.stand_ins import stand_ins

B, L, H, D = 2, 64, 4, 16
Q, K, V = (spec(B, L, heads, D, dtype="bfloat16") for heads in (H, 2, 2))
PAIR = 4 * D * H  # These are the FLOPs of one query and one key, over all heads.
layer = pytest_flops.count.using(input_grads=True, framework="torch")
serving = pytest_flops.count.using(backward=False, framework="torch")


@pytest.fixture(params=["flash_attn", "flash_attn_interface"])
def flash(request):
    with stand_ins([request.param]):
        yield importlib.import_module(request.param)


@pytest.mark.parametrize("execute", ["auto", "always"])
def test_dense_attention(flash, execute):
    report = layer.using(execute=execute)(flash.flash_attn_func, Q, K, V, causal=True)
    assert (report.matmul.forward, report.matmul.backward) == (
        B * L * L * PAIR,
        2 * B * L * L * PAIR,
    )
    assert report.activation_bytes == 2 * Q.nbytes + 2 * K.nbytes + 4 * B * H * L
    assert report.matmul_by_dtype == {"bfloat16": 3 * B * L * L * PAIR}
    assert (report.outputs, report.uncounted) == ((Q,), [])
    assert any("zeros" in remark for remark in report.remarks) == (execute == "always")


def test_a_window_counts_only_if_masks_are_asked_for(flash):
    options = {"causal": True, "window_size": (7, 0)}
    masked = serving.using(attention="masked")(flash.flash_attn_func, Q, K, K, **options)
    assert masked.matmul.forward == B * sum(min(row + 1, 8) for row in range(L)) * PAIR
    assert serving(flash.flash_attn_func, Q, K, K, **options).matmul.forward == B * L * L * PAIR


def test_a_named_device_counts_the_kernel(flash):
    report = serving.using(device="h100")(flash.flash_attn_func, Q, K, K)
    assert (report.attention_kernels, report.launches) == ({"flash": 1}, 1)


def test_packed_operands_and_a_checkpoint(flash):
    def attend(qkv):
        return checkpoint(flash.flash_attn_qkvpacked_func, qkv, use_reentrant=False)

    report = layer(attend, spec(B, L, 3, H, D, dtype="bfloat16"))
    assert (report.matmul.forward, report.matmul.backward) == (
        B * L * L * PAIR,
        3 * B * L * L * PAIR,
    )


def test_sequences_of_several_lengths(flash):
    tokens, offsets = spec(30, H, D, dtype="float16"), torch.tensor([0, 10, 30], dtype=torch.int32)
    report = layer(flash.flash_attn_varlen_func, tokens, tokens, tokens, offsets, offsets, 20, 20)
    assert (report.matmul.forward, report.matmul.backward) == (500 * PAIR, 1000 * PAIR)


@pytest.mark.parametrize(
    ("filled", "keys"), [(9, 20), (torch.tensor([9, 19]), 30), (torch.tensor([0, 0]), 2)]
)
def test_only_the_filled_part_of_a_cache_counts(flash, filled, keys):
    query, new = spec(B, 1, H, D, dtype="bfloat16"), spec(B, 1, 2, D, dtype="bfloat16")
    report = serving(flash.flash_attn_with_kvcache, query, K, K, new, new, cache_seqlens=filled)
    assert report.matmul.forward == keys * PAIR
    cache = 2 * keys * (2 * D * 2) + 4 * new.nbytes  # New keys and values are read and written.
    assert report.moved_bytes == pytest.approx(cache + 2 * query.nbytes, abs=64)


def test_stand_ins_are_installed_only_in_the_block():
    with stand_ins(["flash_attn"]):
        assert importlib.metadata.version("flash-attn").startswith("2.")
        attend = importlib.import_module("flash_attn.flash_attn_interface").flash_attn_func
        with pytest.raises(FlopsError, match="cannot run outside a count"):
            attend(*[torch.ones(1, 2, 1, 8)] * 3)
    assert importlib.util.find_spec("flash_attn") is None
    with pytest.raises(FlopsError, match="flash_attn_interface"), stand_ins(["xformers"]):
        pass


def test_padding_is_taken_out_and_put_back():
    def attend(x, mask):
        tokens, positions, offsets, longest, _ = padding.unpad_input(x, mask)
        output = flash.flash_attn_varlen_func(*[tokens] * 3, offsets, offsets, longest, longest)
        return padding.pad_input(output, positions, B, L)

    with stand_ins(["flash_attn"]):
        flash, padding = map(importlib.import_module, ("flash_attn", "flash_attn.bert_padding"))
    report = layer(attend, Q, torch.arange(L) < torch.tensor([[10], [20]]))
    assert (report.matmul.forward, report.outputs) == (500 * PAIR, (Q,))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package that stands where the real one would, and whose kernel a count cannot see."""
    (tmp_path / "flash_attn_interface.py").write_text(
        "def flash_attn_func(q, k, v, softmax_scale=None, causal=False):\n    return q + 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda *args: importlib.import_module("flash_attn_interface").flash_attn_func(*args)
    sys.modules.pop("flash_attn_interface", None)


def test_an_installed_package_has_the_same_costs(installed):
    report = layer.using(attention="masked")(installed, Q, K, K, None, True)
    assert report.matmul.total == 3 * B * L * (L + 1) // 2 * PAIR
    x = torch.zeros(Q.shape)
    with pytest_flops.count.using(framework="torch").watch(torch.nn.Identity()) as watched:
        output = installed(x, x, x)
    assert (watched.report.matmul.forward, output.mean()) == (B * L * L * PAIR, 1)


def test_a_declared_cost_wins(installed):
    costs = {"flash_attn_interface.flash_attn_func": lambda q, k, v: Cost(matmul=7, outputs=q)}
    assert serving.using(costs=costs)(installed, Q, K, K).matmul.forward == 7

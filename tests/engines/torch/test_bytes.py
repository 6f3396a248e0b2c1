"""Memory, traffic, precision and host syncs, against closed forms."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pytest_flops
from pytest_flops import Cost, spec
from tests.engines.torch.memory_reference import assert_bytes_agree
from tests.engines.torch.reference import Call

X = spec(32, 64)
WEIGHTS = 2 * 64 * 256 + 256 + 64
SAVED = 32 * (64 + 256 + 256)


def mlp(activation=nn.GELU):
    return nn.Sequential(nn.Linear(64, 256), activation(), nn.Linear(256, 64))


def test_an_mlp_saves_the_input_of_each_layer(count):
    report = count(mlp(), X)
    assert (report.weight_bytes, report.activation_bytes) == (4 * WEIGHTS, 4 * SAVED)
    assert [report[name].activation_bytes for name in "012"] == [4 * 32 * n for n in (64, 256, 256)]


def test_a_storage_that_two_operations_save_counts_once(count):
    assert count(mlp(nn.ReLU), X).activation_bytes == 4 * 32 * (64 + 256)


def test_half_precision(count):
    report = count(mlp().bfloat16(), spec(32, 64, dtype="bfloat16"))
    assert (report.weight_bytes, report.activation_bytes) == (2 * WEIGHTS, 2 * SAVED)
    assert report.matmul_by_dtype == {"bfloat16": 5 * 2 * 32 * 64 * 256}


def test_autocast_keeps_a_cast_of_the_second_weight(count):
    with torch.autocast("cpu", torch.bfloat16):
        assert count(mlp(), X).activation_bytes == 2 * (SAVED + 256 * 64)


def test_a_frozen_layer_saves_nothing(count):
    model = mlp()
    model[0].requires_grad_(False)
    assert count(model, X).activation_bytes == 4 * 32 * 256


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_only_its_input(count, reentrant):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    blocks = nn.Sequential(*(mlp() for _ in range(4)))
    assert count(blocks, X).activation_bytes == 4 * 4 * SAVED
    report = count.using(input_grads=True)(Call(forward, blocks=blocks), X)
    assert report.activation_bytes == 4 * 4 * 32 * 64


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_fused_attention_keeps_no_scores(count, dropout):
    def forward(self, x):
        q, k, v = self.qkv(x).view(1, 128, 3, 4, 16).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)

    report = count(Call(forward, qkv=nn.Linear(64, 192)), spec(1, 128, 64))
    assert report.activation_bytes == 4 * 128 * (64 + 192 + 64 + 4)


def test_dropout_keeps_a_byte_for_each_element(count):
    report = count(nn.Sequential(nn.Linear(64, 256), nn.Dropout(0.1)), X)
    assert report["1"].activation_bytes == 32 * 256


@pytest.mark.parametrize(
    ("layer", "statistics"),
    [(nn.LayerNorm(64), 32), (nn.BatchNorm1d(64), 64), (nn.BatchNorm1d(64).eval(), 64)],
)
def test_norms_keep_their_statistics_in_float32(count, layer, statistics):
    x = spec(32, 64, dtype="bfloat16")
    report = count(layer.bfloat16(), x)
    assert report.activation_bytes == 2 * 32 * 64 + 2 * 4 * statistics
    assert report.moved_bytes == pytest_flops.count(layer, x).moved_bytes


def test_channels_last_gradients_need_no_more_copies_than_in_a_real_run():
    def forward(self, x):
        x = self.before(x).permute(0, 3, 1, 2)
        return self.after(self.conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    model = Call(forward, before=nn.Linear(8, 8), conv=nn.Conv2d(8, 8, 3), after=nn.Linear(8, 8))
    counts = (pytest_flops.count.using(execute=way) for way in ("auto", "always"))
    from_shapes, real = (count(model, spec(2, 16, 16, 8)) for count in counts)
    assert (from_shapes.moved_bytes, from_shapes.peak_bytes) == (real.moved_bytes, real.peak_bytes)


def test_a_transformer_layer_matches_the_published_formula(count):
    """Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models"."""
    s, b, h, a = 128, 2, 256, 4

    def forward(m, x):
        y = m.n1(x)
        q, k, v = (layer(y).view(s, b * a, -1).transpose(0, 1) for layer in m.qkv)
        weights = F.dropout((q @ k.mT).softmax(-1), 0.1)
        x = x + F.dropout(m.out((weights @ v).transpose(0, 1).reshape(s, b, h)), 0.1)
        return x + F.dropout(m.mlp(m.n2(x)), 0.1)

    model = Call(
        forward,
        n1=nn.LayerNorm(h),
        qkv=nn.ModuleList(nn.Linear(h, h) for _ in range(3)),
        out=nn.Linear(h, h),
        n2=nn.LayerNorm(h),
        mlp=nn.Sequential(nn.Linear(h, 4 * h), nn.GELU(), nn.Linear(4 * h, h)),
    )
    report = count(model.bfloat16(), spec(s, b, h, dtype="bfloat16"))
    assert report.activation_bytes == pytest.approx(s * b * h * (34 + 5 * a * s / h), rel=0.01)


def test_activations_are_unknown_without_a_backward_pass(count):
    assert count.using(backward=False)(mlp(), X).activation_bytes is None


def test_the_peak_without_gradients_is_the_input_and_two_results(count):
    model = nn.Sequential(*(nn.Linear(48, 48, bias=False) for _ in range(6)))
    with torch.no_grad():
        assert count(model, spec(1000, 48)).peak_bytes == 4 * (6 * 48**2 + 3 * 1000 * 48)


def test_bytes_agree_with_a_real_run(count):
    model, x = nn.Sequential(mlp(), nn.LayerNorm(64), mlp(nn.ReLU)), torch.randn(512, 64)
    assert_bytes_agree(count(model, x), model, x)


@pytest.mark.parametrize(
    ("model", "x", "moved"),
    [
        (nn.Linear(64, 256, bias=False), X, 4 * (32 * 64 + 64 * 256 + 32 * 256)),
        (nn.Embedding(1000, 64), spec(32, dtype="int64"), 8 * 32 + 2 * 4 * 32 * 64),
        (lambda x: x.view(-1).unsqueeze(0).t(), X, 0),
        (lambda x: x + x[:1].expand(32, 64), X, 4 * (2 * 32 * 64 + 64)),
        (lambda x: x[:2].copy_(x[2:4]), X, 2 * 4 * 2 * 64),
    ],
)
@pytest.mark.filterwarnings("ignore:The model changed its argument")
def test_traffic_is_what_is_touched(count, model, x, moved):
    assert count.using(backward=False, framework="torch")(model, x).moved_bytes == moved


def test_host_syncs_are_reads_of_computed_values():
    def forward(self, x):
        y = self.layer(x)
        y.sum().item(), y.tolist(), y.nonzero(), bool(x.any())
        torch.arange(3).tolist(), torch.ones(()).item()
        return y

    assert pytest_flops.count(Call(forward, layer=nn.Linear(64, 8)), X).host_syncs == 4


def test_watch_holds_the_optimizers_state():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    with pytest_flops.count.watch(model) as watched:
        model(torch.zeros(32, 64)).sum().backward()
        optimizer.step()
    kinds = watched.report.peak.by_kind
    assert (kinds["weights"], kinds["gradients"]) == (4 * WEIGHTS, 4 * WEIGHTS)
    assert kinds["optimizer_state"] == 2 * 4 * WEIGHTS + 4 * 4  # two moments and a step each
    assert watched.report.activation_bytes == 4 * SAVED


@pytest.mark.parametrize("declares", [False, True])
def test_a_declared_call_saves_what_it_says_or_its_arguments(count, declares):
    def rule(module, x):
        return Cost(1, backward=Cost(1), outputs=x, saves=[x, 100] if declares else None)

    report = count.using(costs={nn.GELU: rule})(mlp(), X)
    assert report["1"].activation_bytes == 4 * 32 * 256 + 100 * declares
    assert any("assumes" in remark for remark in report.remarks) != declares


def test_sampling_counts_a_loop_over_experts_without_weights():
    def forward(self, x):
        chosen = self.router(x).topk(2).indices
        assert not x.isnan().any()
        rows = [(chosen == index).any(1).nonzero()[:, 0] for index in range(4)]
        return torch.cat([expert(x[row]) for expert, row in zip(self.experts, rows, strict=True)])

    with torch.device("meta"):
        experts = nn.ModuleList(nn.Linear(64, 16) for _ in range(4))
        model = Call(forward, router=nn.Linear(64, 4), experts=experts)
    with pytest.raises(pytest_flops.FlopsError, match="execute='sample'"):
        pytest_flops.count(model, X)
    report = pytest_flops.count.using(execute="sample")(model, X)
    assert report["experts"].matmul.forward == 2 * 32 * 2 * 64 * 16
    assert any("sampled" in remark for remark in report.remarks)


def test_a_restart_is_logged_with_its_cause(caplog):
    model = Call(lambda self, x: self.layer(x).sum().item(), layer=nn.Linear(64, 8))
    with caplog.at_level("DEBUG", "pytest_flops"):
        pytest_flops.count(model, X)
    assert "executing the model: (model) needs a computed value" in caplog.text

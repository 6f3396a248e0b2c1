"""Each cost outside the matmul class, against a figure written out from docs/counting.md."""

import pytest
import torch
from torch import linalg, nn
from torch.nn import functional as F

from pytest_flops import spec

aten = torch.ops.aten
X, N = (6, 8), 48  # the usual operand's shape, and its elements
IMAGE, VOLUME = (2, 3, 6, 8), (2, 3, 4, 6, 8)
LABELS, ROWS = torch.tensor([0, 1, 2, 3, 4, 5]), torch.tensor([0, 2, 2])


def figures(count, function, *shapes, frozen=()):
    """The FLOPs outside `matmul` of each pass. Operands need a gradient unless they are frozen."""
    operands = [
        nn.Parameter(torch.rand(shape), index not in frozen) for index, shape in enumerate(shapes)
    ]
    report = count.using(framework="torch")(function, *operands)
    assert report.uncounted == []
    return report.forward - report.matmul.forward, report.backward - report.matmul.backward


def against(loss, target):
    return lambda x: loss(x, target)


def statistics():
    return torch.zeros(8), torch.ones(8)


def batch_norm(x, weight=None, bias=None, training=True):
    return F.batch_norm(x, *statistics(), weight, bias, training)


# name: the function of one operand, and its FLOPs for each element in each pass
PER_ELEMENT = {
    "softmax": (lambda x: x.softmax(1), 5, 4),
    "log_softmax": (lambda x: x.log_softmax(1), 5, 4),
    "layer_norm": (lambda x: F.layer_norm(x, (8,)), 7, 12),
    "group_norm": (lambda x: F.group_norm(x, 2), 7, 12),
    "batch_norm": (batch_norm, 7, 12),
    "batch_norm_eval": (lambda x: batch_norm(x, training=False), 4, 5),
    "gelu": (F.gelu, 5, 9),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), 8, 14),
    "silu": (F.silu, 2, 5),
    "mish": (F.mish, 4, 8),
    "softplus": (F.softplus, 2, 2),
    "log_sigmoid": (F.logsigmoid, 2, 3),
    "elu": (F.elu, 3, 3),
    "hardsigmoid": (F.hardsigmoid, 3, 1),
    "hardswish": (F.hardswish, 4, 3),
    "glu": (F.glu, 2 / 2, 5 / 2),  # it has half as many outputs
    "tanh": (torch.tanh, 1, 3),
    "sigmoid": (torch.sigmoid, 1, 3),
    "relu": (F.relu, 1, 1),
    "leaky_relu": (F.leaky_relu, 1, 1),
    "dropout": (lambda x: torch.native_dropout(x, 0.5, True)[0], 2, 2),
    "mse_loss": (against(F.mse_loss, torch.ones(X)), 3, 3),
    "huber_loss": (against(F.huber_loss, torch.ones(X)), 5, 4),
    "binary_cross_entropy": (against(F.binary_cross_entropy, torch.ones(X)), 8, 5),
    "soft_margin_loss": (against(F.soft_margin_loss, torch.ones(X)), 4, 4),
    "multi_margin_loss": (against(F.multi_margin_loss, LABELS), 4, 4),
    "nll_loss": (against(F.nll_loss, LABELS), 2 / 8, 1 / 8),  # a row of 8 has one target
}


@pytest.mark.parametrize("name", PER_ELEMENT)
def test_fused_operation(count, name):
    function, forward, backward = PER_ELEMENT[name]
    assert figures(count, function, X) == (forward * N, backward * N)


def layer_norm(x, weight, bias=None):
    return F.layer_norm(x, (8,), weight, bias)


@pytest.mark.parametrize(
    ("norm", "forward", "whole"),
    [
        (layer_norm, 7, 12),
        (lambda x, weight, bias: F.group_norm(x, 2, weight, bias), 7, 12),
        (batch_norm, 7, 12),
        (lambda *operands: batch_norm(*operands, training=False), 4, 5),
    ],
    ids=["layer", "group", "batch", "batch in eval"],
)
def test_a_norm_pays_only_for_the_gradients_needed(count, norm, forward, whole):
    backward = {(): whole, (1, 2): whole - 3, (2,): whole - 1, (0,): 3, (0, 1): 1, (0, 2): 2}
    for frozen, each in backward.items():
        assert figures(count, norm, X, 8, 8, frozen=frozen) == (forward * N, each * N)


def test_a_bias_that_is_absent_is_not_frozen(count):
    assert figures(count, layer_norm, X, 8) == (7 * N, 12 * N)


@pytest.mark.parametrize(
    ("function", "weight", "forward", "backward"),
    [
        (F.prelu, 8, 1, {(): 2, (0,): 1, (1,): 1}),
        (torch._weight_norm, (6, 1), 3, {(): 5, (0,): 2, (1,): 5}),
    ],
    ids=["prelu", "weight_norm"],
)
def test_fused_operation_with_a_weight(count, function, weight, forward, backward):
    for frozen, each in backward.items():
        assert figures(count, function, X, weight, frozen=frozen) == (forward * N, each * N)


def test_ctc_loss_pays_for_each_cell_of_its_lattice(count):
    def loss(x):
        return F.ctc_loss(x, torch.ones(2, 3).long(), [9, 9], [3, 2], reduction="none")

    cells = 2 * 9 * (2 * 3 + 1)
    assert figures(count, loss, (9, 2, 4)) == (8 * cells, 16 * cells)


@pytest.mark.parametrize(
    ("kind", "gates", "forward", "backward"),
    [(nn.LSTM, 4, 13, 26), (nn.GRU, 3, 11, 22), (nn.RNN, 1, 2, 4)],
)
@pytest.mark.parametrize("bias", [False, True])
def test_recurrent_cells(count, kind, gates, forward, backward, bias):
    report = count(kind(6, 10, num_layers=2, bidirectional=True, bias=bias), spec(5, 3, 6))
    units = 5 * 3 * 10 * 2 * 2
    assert report.forward - report.matmul.forward == units * (forward + 2 * gates * bias)
    assert report.backward - report.matmul.backward == units * backward


def scaled(mode, **options):
    return lambda x: F.interpolate(x, scale_factor=2, mode=mode, **options)


def shrunk(mode):
    return lambda x: F.interpolate(x, (2, 3), mode=mode, antialias=True)


def bag(mode="sum"):
    return lambda table, weights=None: F.embedding_bag(
        LABELS.view(2, 3), table, mode=mode, per_sample_weights=weights
    )


# name: the function, its operands' shapes, and its FLOPs in each pass
BOTH_PASSES = {
    "look-up": (lambda x: F.embedding(ROWS, x), [X], 0, 3 * 8),
    "index": (lambda x: x[ROWS], [X], 0, 3 * 8),
    "index by two": (lambda x: x[ROWS, ROWS], [X], 0, 3),
    "index_select": (lambda x: x.index_select(0, ROWS), [X], 0, 3 * 8),
    "gather": (lambda x: x.gather(1, ROWS[None]), [X], 0, 3),
    "take": (lambda x: x.take(ROWS), [X], 0, 3),
    "repeat_interleave": (lambda x: x.repeat_interleave(2, 0), [X], 0, 2 * N),
    "unfold": (lambda x: x.unfold(1, 4, 2), [X], 0, 6 * 3 * 4),
    "im2col": (lambda x: F.unfold(x, 2), [IMAGE], 0, 6 * 4 * 5 * 7),
    "reflection": (lambda x: F.pad(x, [1, 1], "reflect"), [X], 0, 6 * 10),
    "bag": (bag(), [X], 6 * 8, 6 * 8),
    "weighted bag": (bag(), [X, (2, 3)], 2 * 6 * 8, 2 * 6 * 8 + 2 * 6 * 8),
    "average pool": (lambda x: F.avg_pool2d(x, (2, 4)), [IMAGE], 6 * N, 6 * N),
    "average pool 3d": (lambda x: F.avg_pool3d(x, 2), [VOLUME], 24 * N, 24 * N),
    "overlapping pool": (lambda x: F.max_pool2d(x, 3, 1), [IMAGE], 6 * 24 * 9, 6 * 24),
    "max pool 3d": (lambda x: F.max_pool3d(x, 2), [VOLUME], 24 * N, 24 * N // 8),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, (3, 2)), [IMAGE], 6 * N, 6 * N),
    # Windows of 2, 2, 2 and 2 rows, and of 3, 4 and 3 columns.
    "uneven pool": (lambda x: F.adaptive_avg_pool2d(x, (4, 3)), [IMAGE], 6 * 80, 6 * 80),
    "adaptive pool 3d": (lambda x: F.adaptive_avg_pool3d(x, (3, 4, 3)), [VOLUME], *[36 * 80] * 2),
    "adaptive max pool": (lambda x: F.adaptive_max_pool2d(x, (3, 2)), [IMAGE], 6 * N, 6 * 6),
    "nearest": (scaled("nearest"), [IMAGE], 0, 24 * N),
    "linear": (scaled("linear"), [(2, 3, 8)], 2 * 2 * 96, 2 * 2 * 96),
    "bilinear": (scaled("bilinear"), [IMAGE], 2 * 4 * 24 * N, 2 * 4 * 24 * N),
    "bicubic": (scaled("bicubic"), [IMAGE], 2 * 16 * 24 * N, 2 * 16 * 24 * N),
    "trilinear": (scaled("trilinear"), [VOLUME], 2 * 8 * 192 * N, 2 * 8 * 192 * N),
    # Both sides shrink by a factor that rounds up to 3.
    "antialiased": (shrunk("bilinear"), [IMAGE], 2 * 6 * 6 * 36, 2 * 6 * 6 * 36),
    "antialiased bicubic": (shrunk("bicubic"), [IMAGE], 2 * 12 * 12 * 36, 2 * 12 * 12 * 36),
    "affine grid": (lambda x: F.affine_grid(x, IMAGE, True), [(2, 2, 3)], *[2 * 3 * 4 * N] * 2),
    "cdist": (torch.cdist, [X, (5, 8)], 3 * 30 * 8, 2 * 3 * 30 * 8),
    "pdist": (F.pdist, [X], 3 * 15 * 8, 2 * 3 * 15 * 8),
    "bias of a convolution": (F.conv2d, [IMAGE, (5, 3, 3, 3), 5], 2 * 5 * 24, 2 * 5 * 24),
    "convolution without": (F.conv2d, [IMAGE, (5, 3, 3, 3)], 0, 0),
    "bias of conv_tbc": (torch.conv_tbc, [(6, 2, 3), (2, 3, 4), 4], 5 * 2 * 4, 5 * 2 * 4),
    "bias of a linear layer": (F.linear, [X, (5, 8), 5], 6 * 5, 6 * 5),
    "bias of addmv": (torch.addmv, [6, X, 8], 6, 0),
    "attention": (F.scaled_dot_product_attention, [IMAGE, *[(2, 3, 5, 8)] * 2], 6 * 180, 5 * 180),
}


@pytest.mark.parametrize("name", BOTH_PASSES)
def test_both_passes(count, name):
    function, shapes, *expected = BOTH_PASSES[name]
    assert figures(count, function, *shapes) == tuple(expected)


@pytest.mark.parametrize(
    ("name", "frozen", "backward"),
    [
        ("attention", (0, 1), 0),  # the values' gradient does not pass through the softmax
        ("attention", (1, 2), 5 * 180),
        ("bias of a convolution", (2,), 0),
        ("bias of conv_tbc", (2,), 0),
        ("cdist", (1,), 3 * 30 * 8),
        ("weighted bag", (0,), 2 * 6 * 8),
    ],
)
def test_a_frozen_operand_gets_no_gradient(count, name, frozen, backward):
    function, shapes, forward, _ = BOTH_PASSES[name]
    assert figures(count, function, *shapes, frozen=frozen) == (forward, backward)


@pytest.mark.parametrize(
    ("mode", "source", "grid", "forward", "for_source", "for_grid"),
    [
        ("nearest", IMAGE, (2, 5, 7, 2), 0, 1, 0),
        ("bilinear", IMAGE, (2, 5, 7, 2), 8, 8, 8),
        ("bicubic", IMAGE, (2, 5, 7, 2), 32, 32, 32),
        ("nearest", VOLUME, (2, 1, 5, 7, 3), 0, 1, 0),
        ("bilinear", VOLUME, (2, 1, 5, 7, 3), 16, 16, 16),
    ],
)
def test_grid_sampling(count, mode, source, grid, forward, for_source, for_grid):
    def sample(source, grid):
        return F.grid_sample(source, grid, mode, align_corners=True)

    outputs = 2 * 3 * 5 * 7
    for frozen, each in {(): for_source + for_grid, (0,): for_grid, (1,): for_source}.items():
        expected = forward * outputs, each * outputs
        assert figures(count, sample, source, grid, frozen=frozen) == expected


def fake_quantize(x):
    return torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255)


# name: the function of a matrix, and its FLOPs
FORWARD = {
    "add": (lambda x: x + 1, N),
    "broadcast": (lambda x: x[:, None] * x, 6 * N),
    "in place": (lambda x: x.clone().mul_(2).sin_(), 2 * N),
    "maximum of two": (lambda x: torch.max(x[:, None], x), 6 * N),
    "addcmul": (lambda x: x.addcmul(x, x), 2 * N),
    "addr": (lambda x: x.addr(x[:, 0], x[0]), 2 * N),
    "lerp": (lambda x: x.lerp(x, 0.5), 3 * N),
    "cross": (lambda x: linalg.cross(x[:, :3], x[:, 3:6]), 3 * 18),
    "fake quantization": (fake_quantize, 4 * N),
    "outer product": (lambda x: torch.tensordot(x, x[0], 0), 8 * N),
    "each of a list": (lambda x: torch._foreach_mul([x, x[0]], 2), N + 8),
    "addcdiv of a list": (lambda x: torch._foreach_addcdiv([x], [x], [x]), 2 * N),
    "lerp of a list": (lambda x: torch._foreach_lerp([x], [x], 0.5), 3 * N),
    "power of a list": (lambda x: torch._foreach_pow(2.0, [x, x]), 2 * N),
    "sum": (lambda x: x.sum(0), N),
    "max": (lambda x: x.max(), N),
    "max along a dim": (lambda x: x.max(1), N),
    "norm": (lambda x: x.norm(), N),
    "variance": (lambda x: x.var(1), N),
    "cumsum": (lambda x: x.cumsum(1), N),
    "sort": (lambda x: x.sort(), N),
    "topk": (lambda x: x.topk(2), N),
    "trace": (torch.trace, 6),
    "scatter_add": (lambda x: x.scatter_add(0, ROWS[None], x), 3),
    "scatter that adds": (lambda x: x.scatter(0, ROWS[None], 1.0, reduce="add"), 3),
    "scatter": (lambda x: x.scatter(0, ROWS[None], x), 0),
    "index_add": (lambda x: x.index_add(0, ROWS, x[:3]), 3 * 8),
    "index_put that adds": (lambda x: x.index_put((ROWS,), x[:3], accumulate=True), 3 * 8),
    "one value added to rows": (lambda x: x.index_put((ROWS,), x[0, 0], accumulate=True), 3 * 8),
    "index_put": (lambda x: x.index_put((ROWS,), x[:3]), 0),
    "renormalised look-up": (lambda x: F.embedding(ROWS, x.clone(), max_norm=1), 3 * 3 * 8),
    "histogram": (lambda x: torch.histogram(x, 4), 0),
    "weighted histogram": (lambda x: torch.histogram(x, 4, weight=x), N),
    "histogramdd": (lambda x: torch.histogramdd(x[:, :2], [3, 3]), 0),
    "weighted histogramdd": (lambda x: torch.histogramdd(x[:, :2], [3, 3], weight=x[:, 2]), 6),
    "histogramdd with edges": (
        lambda x: torch.histogramdd(x[:, :2], [torch.arange(3.0)] * 2, weight=x[:, 2]),
        6,
    ),
    "weighted bincount": (lambda x: torch.bincount(LABELS, x[:, 0]), 6),
    "dist": (lambda x: torch.dist(x[:, None], x), 3 * 6 * N),
    "fft": (lambda x: torch.fft.fft(x.cfloat()), 6 * 5 * 8 * 3),
    "fft of two points": (lambda x: torch.fft.fft(x[:, :2].cfloat()), 6 * 5 * 2),
    "fft of one point": (lambda x: torch.fft.fft(x[:, :1].cfloat()), 0),
    "real fft": (torch.fft.rfft, 6 * 5 * 8 * 3 // 2),
    "inverse real fft": (lambda x: torch.fft.irfft(x[:, :5].cfloat()), 6 * 5 * 8 * 3 // 2),
    "fft in two dims": (lambda x: torch.fft.fft2(x[:4].cfloat()), 5 * 32 * 5),
    "ignored addend": (lambda x: torch.addmm(x[0, :6], x, x.T, beta=0), 0),
    "views and copies": (lambda x: torch.cat([x.t().reshape(X), x]).double()[1:], 0),
    "selections": (lambda x: torch.where(x > 0, x, 0).masked_fill(x < 1, 2), 0),
    "random numbers": (torch.randn_like, 0),
    "integers": (lambda x: (x.long() + 1).cumsum(0).scatter_add(0, ROWS[None], ROWS[None]), 0),
}


@pytest.mark.filterwarnings("ignore:The reduce argument")
@pytest.mark.parametrize("name", FORWARD)
def test_forward(count, name):
    function, flops = FORWARD[name]
    assert figures(count, function, X, frozen=[0]) == (flops, 0)


@pytest.mark.parametrize(
    ("optimizer", "each"),
    [(torch.optim.SGD, 4), (torch.optim.Adagrad, 7), (torch.optim.Adam, 12)],
)
def test_fused_optimizer_step(count, optimizer, each):
    model = nn.Linear(8, 6)
    model(torch.ones(8)).sum().backward()
    step = optimizer(model.parameters(), fused=True).step
    with count.watch(model) as watched:
        step()
    ops = watched.report["optimizer"].ops
    fused = [flops for name, flops in ops.items() if name.startswith("_fused")]
    assert fused == [each * (N + 6)]


def test_a_transformer_layers_fast_path(count):
    layer = nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True).eval()
    with torch.no_grad():
        report = count(layer, spec(3, 5, 16))
    other = {
        path: module.own.forward - module.own.matmul.forward
        for path, module in report.modules.items()
        if module.own.forward
    }
    assert other == {
        "": 15 * (2 * 16 + 5 * 24),  # two residual sums, and the activation
        "self_attn": 15 * 4 * 16 + 6 * 3 * 2 * 25,  # four biases, and each pair's softmax
        "linear1": 15 * 24,
        "linear2": 15 * 16,
        "norm1": 7 * 15 * 16,
        "norm2": 7 * 15 * 16,
    }

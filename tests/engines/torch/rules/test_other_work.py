"""Work outside the matmul class, and that no stock layer or function goes uncounted."""

import pytest
import torch
from torch import linalg, nn
from torch.nn import functional as F

import pytest_flops
from pytest_flops import spec

N = 6 * 8  # elements of the usual input

ACTIVATIONS = [
    name
    for name in nn.modules.activation.__all__
    if name not in ("Threshold", "MultiheadAttention")
]
LABELS = torch.zeros(2, dtype=torch.long)


def square(x):
    return x[0, 0] @ x[0, 0].T + torch.eye(8)


LAYERS = {
    **{name: getattr(nn, name)() for name in ACTIVATIONS},
    **{
        name: lambda x, name=name: getattr(nn, name)()(x.sigmoid(), torch.ones_like(x))
        for name in (
            "L1Loss",
            "MSELoss",
            "SmoothL1Loss",
            "HuberLoss",
            "BCELoss",
            "BCEWithLogitsLoss",
            "KLDivLoss",
            "PoissonNLLLoss",
            "SoftMarginLoss",
            "HingeEmbeddingLoss",
            "MultiLabelSoftMarginLoss",
        )
    },
    "cross entropy": lambda x: F.cross_entropy(x.flatten(1), LABELS, label_smoothing=0.1),
    "cross entropy 2d": lambda x: F.cross_entropy(x, torch.zeros(2, 8, 8, dtype=torch.long)),
    "multi margin": lambda x: F.multi_margin_loss(x.flatten(1), LABELS),
    "triplet": lambda x: F.triplet_margin_loss(x[0], x[1], x[1] * 2),
    "ctc": lambda x: F.ctc_loss(x[0].log_softmax(2), torch.ones(8, 2).long(), [4] * 8, [2] * 8),
    "cosine": lambda x: F.cosine_similarity(x, x + 1),
    "normalize": F.normalize,
    "batch norm": nn.BatchNorm2d(4),
    "batch norm in eval": nn.BatchNorm2d(4).eval(),
    "instance norm": nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "group norm": nn.GroupNorm(2, 4),
    "rms norm": nn.RMSNorm(8),
    "local response norm": nn.LocalResponseNorm(2),
    "dropout": nn.Sequential(nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout()),
    "pools 1d": lambda x: F.avg_pool1d(F.max_pool1d(F.adaptive_max_pool1d(x[0], 7), 2), 2),
    "pools 2d": nn.Sequential(nn.AdaptiveMaxPool2d(7), nn.LPPool2d(2, 2), nn.AdaptiveAvgPool2d(2)),
    "pools 3d": nn.Sequential(nn.MaxPool3d(2), nn.AdaptiveAvgPool3d(3), nn.AvgPool3d(2)),
    "fractional pool": nn.FractionalMaxPool2d(2, 4),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2) * 2,
    **{mode: nn.Upsample(scale_factor=2, mode=mode) for mode in ("bilinear", "bicubic", "area")},
    "nearest": lambda x: F.interpolate(x, scale_factor=2) * 2,
    "antialiased": lambda x: F.interpolate(x, (3, 3), mode="bilinear", antialias=True),
    "trilinear": lambda x: F.interpolate(x[None], scale_factor=2, mode="trilinear"),
    "grid sample": lambda x: F.grid_sample(
        x, F.affine_grid(x[:, 0, :2, :3], x.shape, True), align_corners=True
    ),
    "fold": lambda x: F.fold(F.unfold(x, 2), 8, 2),
    "pads": lambda x: sum(F.pad(x, [1] * 4, mode) for mode in ("reflect", "replicate", "circular")),
    "shuffles": lambda x: F.channel_shuffle(F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2), 2) * 2,
    "bag": lambda x: F.embedding_bag(
        LABELS[None], x[0, 0], mode="sum", per_sample_weights=x[1, 0, :1, :2]
    ),
    "mean and max bags": lambda x: sum(
        F.embedding_bag(LABELS[None], x[0, 0], mode=m) for m in ("mean", "max")
    ),
    "statistics": lambda x: (
        x.std() + x.var(0).amax() + x.logsumexp(1).norm() + x.median(0)[0].mean()
    ),
    "order": lambda x: x.sort()[0].topk(2)[0].cummax(0)[0].logcumsumexp(1),
    "scatters": lambda x: x.index_add(0, LABELS, x).scatter_reduce(
        0, torch.zeros_like(x).long(), x, "amax"
    ),
    "special": lambda x: (
        torch.special.erfcx(x) + torch.lgamma(x) + torch.xlogy(x, x) + torch.special.i0e(x)
    ),
    "gumbel": F.gumbel_softmax,
    "ffts": lambda x: (
        torch.fft.irfft2(torch.fft.rfft2(x)) + torch.fft.ifft(torch.fft.fftn(x)).abs()
    ),
    "stft": lambda x: torch.stft(
        x.flatten(), 16, window=torch.hann_window(16), return_complex=True
    ).abs(),
    "pdist": lambda x: F.pdist(x[0, 0]),
    **{
        name: lambda x, name=name: getattr(linalg, name)(square(x))
        for name in (
            "inv",
            "pinv",
            "det",
            "slogdet",
            "cholesky",
            "qr",
            "svdvals",
            "eigvalsh",
            "matrix_exp",
            "lu_factor",
            "lu",
            "eigvals",
        )
    },
    "svd": lambda x: linalg.svd(square(x)).S,
    "eigh": lambda x: linalg.eigh(square(x)).eigenvalues,
    "lstsq": lambda x: linalg.lstsq(square(x), x[1, 0]).solution,
    "cholesky solve": lambda x: torch.cholesky_solve(x[1, 0], linalg.cholesky(square(x))),
}


@pytest.mark.filterwarnings("ignore:Implicit dimension", "ignore:reduction")
@pytest.mark.parametrize("name", LAYERS)
def test_stock_layer_counts_alike_from_shapes_and_when_run(name):
    x = nn.Parameter(torch.rand(2, 4, 8, 8))
    modes = ("auto" if name == "lstsq" else "never", "always")  # its shapes depend on the rank
    planned, run = (pytest_flops.count.using(execute=mode)(LAYERS[name], x) for mode in modes)
    assert planned.uncounted == run.uncounted == []
    assert planned.forward > 0
    assert (planned.forward, planned.backward) == (run.forward, run.backward)


def test_ops_name_a_modules_own_work(count):
    report = count.using(backward=False)(nn.Sequential(nn.Linear(8, 4), nn.ReLU()), spec(6, 8))
    assert (report.ops, report["0"].ops, report["1"].ops) == (
        {},
        {"addmm": 2 * N * 4 + 24},
        {"relu": 24},
    )

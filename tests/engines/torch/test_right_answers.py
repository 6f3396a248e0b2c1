"""Cases that other counters get wrong, against figures worked out by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pytest_flops import spec
from tests.engines.sizes import ROWS, WIDTH, U, matmul
from tests.engines.torch.reference import Call, linear


@pytest.mark.parametrize(
    ("key_heads", "d_v", "expected"),
    [
        (4, 64, (2_097_152, 4_194_304)),
        (4, 32, (1_572_864, 3_145_728)),
        (2, 64, (2_097_152, 4_194_304)),
    ],
)
def test_attention(count, key_heads, d_v, expected):
    shapes = (2, 4, 32, 64), (2, key_heads, 32, 64), (2, key_heads, 32, d_v)
    q, k, v = (torch.randn(shape, requires_grad=True) for shape in shapes)
    assert matmul(count(F.scaled_dot_product_attention, q, k, v, enable_gqa=True)) == expected


def test_encoder_layer_in_eval(count):
    layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True).eval()
    with torch.no_grad():
        assert matmul(count(layer, spec(2, 64, 128))) == (37_748_736, None)


def test_lstm(count):
    assert matmul(count(nn.LSTM(64, 128), spec(20, 3, 64))) == (11_796_480, 19_267_584)


def test_depthwise_convolutions(count):
    model = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1, groups=32) for _ in range(2)))
    assert matmul(count(model, spec(2, 32, 8, 8))) == (147_456, 221_184)


def test_matrix_times_vector(count):
    assert count(torch.mv, spec(64, 128), spec(128)).matmul.forward == 16_384


def test_siblings_own_their_backward_work(count):
    def forward(self, x):
        x = self.stem(x)
        return self.q(x), self.k(x), self.v(x)

    model = Call(forward, stem=linear(), q=linear(), k=linear(), v=linear())
    report = count(model, spec(ROWS, WIDTH))
    assert [matmul(report[name]) for name in ("stem", "q", "k", "v")] == [(U, U)] + [(U, 2 * U)] * 3


def test_a_layer_called_twice(count):
    model = Call(lambda m, x: m.layer(m.layer(m.stem(x))), stem=linear(), layer=linear())
    report = count(model, spec(ROWS, WIDTH))
    assert (matmul(report["stem"]), matmul(report["layer"])) == ((U, U), (2 * U, 4 * U))
    assert report["layer"].calls == 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers(count, reentrant):
    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x

    layers = nn.ModuleList(nn.Sequential(linear(), nn.Tanh()) for _ in range(2))
    report = count(Call(forward, stem=linear(), layers=layers), spec(ROWS, WIDTH))
    assert (*matmul(report), report.matmul.recompute) == (3 * U, 7 * U, 2 * U)
    inner = report["layers.1.0"]
    assert (*matmul(inner), inner.matmul.recompute, inner.calls) == (U, 3 * U, U, 1)

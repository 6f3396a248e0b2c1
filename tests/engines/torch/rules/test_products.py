"""Every way to multiply. Operands need gradients, so backward is twice forward."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pack_padded_sequence

import pytest_flops
from pytest_flops import spec
from tests.engines.sizes import matmul
from tests.engines.torch.reference import Call, executed_matmul

# name: the function, its operands' shapes, and its multiply-adds
PRODUCTS = {
    "mm": (torch.mm, [(3, 4), (4, 5)], 60),
    "contracted length 1": (torch.mm, [(3, 1), (1, 5)], 15),
    "bmm": (torch.bmm, [(2, 3, 4), (2, 4, 5)], 120),
    "broadcast": (torch.matmul, [(2, 1, 3, 4), (7, 4, 5)], 840),
    "matrix by batch": (torch.matmul, [(3, 4), (2, 4, 5)], 120),
    "vector by matrix": (torch.matmul, [(4,), (4, 5)], 20),
    "batch by vector": (torch.matmul, [(2, 3, 4), (4,)], 24),
    "mv": (torch.mv, [(3, 4), (4,)], 12),
    "dot": (torch.dot, [(4,), (4,)], 4),
    "vdot": (torch.vdot, [(4,), (4,)], 4),
    "inner": (torch.inner, [(3, 4), (5, 4)], 60),
    "inner of vectors": (torch.inner, [(4,), (4,)], 4),
    "vecdot": (torch.linalg.vecdot, [(3, 4), (3, 4)], 12),
    "addmm": (torch.addmm, [(5,), (3, 4), (4, 5)], 60),
    "addmm_": (lambda c, a, b: c.clone().addmm_(a, b), [(3, 5), (3, 4), (4, 5)], 60),
    "addmv": (torch.addmv, [(3,), (3, 4), (4,)], 12),
    "addmv_": (lambda c, a, b: c.clone().addmv_(a, b), [(3,), (3, 4), (4,)], 12),
    "addbmm": (torch.addbmm, [(3, 5), (2, 3, 4), (2, 4, 5)], 120),
    "baddbmm": (torch.baddbmm, [(3, 5), (2, 3, 4), (2, 4, 5)], 120),
    "baddbmm_": (lambda c, a, b: c.clone().baddbmm_(a, b), [(2, 3, 5), (2, 3, 4), (2, 4, 5)], 120),
    "linear": (F.linear, [(2, 3, 4), (5, 4), (5,)], 120),
    "linear of a vector": (F.linear, [(4,), (5, 4)], 20),
    "tensordot": (lambda a, b: torch.tensordot(a, b, 2), [(3, 4, 2), (4, 2, 5)], 120),
    "full tensordot": (lambda a, b: torch.tensordot(a, b, 2), [(4, 2), (4, 2)], 8),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), [(2, 3, 4), (2, 5, 4)], 120),
    "einsum of rows": (lambda a, b: torch.einsum("ik,ik->i", a, b), [(3, 4), (3, 4)], 12),
    "einsum over 1": (lambda a, b: torch.einsum("ik,kj->ij", a, b), [(3, 1), (1, 5)], 15),
    "multi_dot": (lambda *m: torch.linalg.multi_dot(m), [(2, 9), (9, 3), (3, 8)], 54 + 48),
    "matrix_power": (lambda a: torch.linalg.matrix_power(a, 4), [(3, 3)], 54),
    "bilinear": (F.bilinear, [(2, 3), (2, 4), (5, 3, 4)], 2 * 5 * 12 + 2 * 5 * 4),
    "conv_tbc": (lambda x, w: torch.conv_tbc(x, w, torch.zeros(5)), [(6, 2, 3), (2, 3, 5)], 300),
    "outer": (torch.outer, [(3,), (5,)], 0),
    "outer einsum": (lambda a, b: torch.einsum("i,j->ij", a, b), [(3,), (5,)], 0),
    "outer tensordot": (lambda a, b: torch.tensordot(a, b, 0), [(3,), (5,)], 0),
    "cdist": (torch.cdist, [(30, 4), (40, 4)], 0),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("as_weights", [True, False], ids=["weights", "inputs"])
def test_product(count, name, as_weights):
    function, shapes, multiply_adds = PRODUCTS[name]
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    report = count(function, *(map(nn.Parameter, operands) if as_weights else operands))
    assert matmul(report) == (2 * multiply_adds, 4 * multiply_adds)
    assert report.forward > 0
    assert report.uncounted == []


@pytest.mark.parametrize("name", PRODUCTS)
def test_product_in_inference_mode(count, name):
    function, shapes, multiply_adds = PRODUCTS[name]
    operands = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    with torch.inference_mode():
        assert matmul(count(function, *operands)) == (2 * multiply_adds, None)


def test_complex_multiply_add_is_eight(count):
    layer = nn.Linear(4, 5, bias=False, dtype=torch.complex64)
    assert matmul(count(layer, spec(3, 4, dtype="complex64"))) == (8 * 60, 8 * 60)


@pytest.mark.parametrize(("kind", "positions"), [(nn.Conv1d, 14), (nn.ConvTranspose1d, 16)])
def test_complex_convolution(count, kind, positions):
    report = count(kind(4, 4, 3, dtype=torch.complex64), spec(1, 4, 16, dtype="complex64"))
    assert matmul(report) == (8 * positions * 48,) * 2


def test_a_causal_bias_object(count):
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, causal_lower_right(2, 4))

    report = count.using(attention="masked")(attend, spec(1, 1, 2, 8), spec(1, 1, 4, 8))
    assert report.matmul.forward == 4 * (3 + 4) * 8


def test_a_packed_sequence_as_an_argument(count):
    packed = nn.utils.rnn.pack_sequence([torch.ones(4, 3), torch.ones(2, 3)])
    assert count(nn.RNN(3, 5), packed).matmul.forward == 2 * 6 * 5 * (3 + 5)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("multiply", [torch.sparse.mm, torch.matmul])
def test_sparse_counts_stored_values(count, layout, multiply):
    adjacency = torch.eye(6).to_sparse(layout=layout)
    model = Call(lambda m, a: multiply(a, m.weight), weight=nn.Parameter(torch.ones(6, 5)))
    assert matmul(count(model, adjacency)) == (2 * 6 * 5, 2 * 6 * 5)


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this PyTorch lacks it")
def test_grouped_product_meets_one_expert(count):
    def forward(self, x):
        return F.grouped_mm(x, self.experts, offs=torch.tensor([8, 16, 32], dtype=torch.int32))

    model = Call(forward, experts=nn.Parameter(torch.randn(3, 16, 8)))
    report = count.using(input_grads=True)(model, spec(32, 16))
    assert matmul(report) == (2 * 32 * 16 * 8, 4 * 32 * 16 * 8)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="new in PyTorch 2.13")
def test_fused_linear_cross_entropy(count):
    def forward(self, x):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
        return F.linear_cross_entropy(x, self.weight, torch.zeros(4).long(), options=options)

    report = count(Call(forward, weight=nn.Parameter(torch.ones(6, 5))), spec(4, 5))
    assert (matmul(report), report.uncounted) == ((240, 240), [])


def test_integer_product(count):
    weight = nn.Parameter(torch.ones(32, 8, dtype=torch.int8), requires_grad=False)
    assert (
        count(torch._int_mm, spec(24, 32, dtype="int8"), weight).matmul.forward == 2 * 24 * 32 * 8
    )


def test_scaled_product():
    def forward(x, weight):
        one = torch.tensor(1.0)
        return torch._scaled_mm(x, weight.t(), one, one, out_dtype=torch.bfloat16)

    weight = nn.Parameter(torch.ones(16, 32).to(torch.float8_e4m3fn), requires_grad=False)
    report = pytest_flops.count(forward, spec(16, 32, dtype="float8_e4m3fn"), weight)
    assert report.matmul.forward == 2 * 16 * 32 * 16


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("layer", "multiply_adds"),
    [(nn.Linear(8, 6), 5 * 2 * 8 * 6), (nn.LSTM(8, 6), 5 * 2 * 4 * 6 * (8 + 6))],
    ids=["linear", "lstm"],
)
def test_dynamically_quantized(count, layer, multiply_adds):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))
    report = count(model, torch.randn(5, 2, 8))
    assert (report["0"].matmul.forward, report.uncounted) == (2 * multiply_adds, [])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("kind", "side"), [("Conv", 6), ("ConvTranspose", 8)])
def test_quantized_convolution(count, rank, kind, side):
    layer = getattr(torch.ao.nn.quantized, f"{kind}{rank}d")(3, 4, 3)
    image = torch.quantize_per_tensor(torch.rand(1, 3, *[8] * rank), 0.1, 0, torch.quint8)
    assert count(layer, image).matmul.forward == 2 * side**rank * 4 * 3 * 3**rank


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
@pytest.mark.parametrize(
    ("needs", "products"), [("q", 2), ("k", 2), ("v", 1), ("qk", 3), ("qkv", 4)]
)
def test_attention_takes_the_gradients_needed(count, backend, needs, products):
    q, k, v = (torch.randn(2, 3, 8, 4, requires_grad=name in needs) for name in "qkv")
    one = 2 * 2 * 3 * 8 * 8 * 4
    with sdpa_kernel(backend):
        report = count(F.scaled_dot_product_attention, q, k, v, is_causal=True)
    assert matmul(report) == (2 * one, products * one)


def test_flex_attention(count):
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 128, 128, device="cpu")

    def forward(q):
        return flex_attention(q, q, q, score_mod=lambda s, b, h, i, j: s * 2, block_mask=mask)

    report = count.using(input_grads=True, framework="torch")(forward, spec(1, 2, 128, 16))
    assert matmul(report) == (4 * 2 * 128 * 128 * 16, 8 * 2 * 128 * 128 * 16)
    assert report.uncounted == []


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_multihead_attention(count, need_weights, training):
    layer = nn.MultiheadAttention(16, 2, batch_first=True).train(training)
    x = torch.randn(3, 5, 16)
    with torch.no_grad():
        report = count(layer, x, x, x, need_weights=need_weights)
    assert report.matmul.forward == 4 * 2 * 15 * 16 * 16 + 4 * 3 * 5 * 5 * 16


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize(
    "options", [{}, {"bidirectional": True, "num_layers": 2}, {"bias": False, "batch_first": True}]
)
@pytest.mark.parametrize("input_needs_gradient", [True, False])
def test_recurrent_layers_count_as_unrolled(count, kind, options, input_needs_gradient):
    layer, x = kind(6, 10, **options), torch.randn(5, 3, 6, requires_grad=input_needs_gradient)
    assert matmul(count(layer, x)) == executed_matmul(layer, x)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_projected_lstm(count):
    layer, x = nn.LSTM(6, 10, proj_size=4), torch.randn(5, 3, 6)
    assert matmul(count(layer, x)) == executed_matmul(layer, x)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_packed_sequences_count_real_tokens(count, bidirectional):
    def forward(self, x):
        packed = pack_padded_sequence(self.stem(x), [5, 2, 3], enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0])[0]

    model = Call(forward, stem=nn.Linear(6, 6), gru=nn.GRU(6, 10, bidirectional=bidirectional))
    report = count(model, spec(5, 3, 6))
    assert report["gru"].matmul.forward == (1 + bidirectional) * 2 * 10 * 3 * 10 * (6 + 10)


def test_packing_needs_no_arithmetic():
    model = Call(
        lambda m, x: m.lstm(pack_padded_sequence(m.stem(x), [4, 2]))[1][0],
        stem=nn.Linear(3, 3),
        lstm=nn.LSTM(3, 5),
    )
    assert not pytest_flops.count(model, spec(4, 2, 3)).executed


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_cells(count, kind):
    cell, x = kind(6, 10), torch.randn(3, 6)
    assert matmul(count(cell, x)) == executed_matmul(cell, x)

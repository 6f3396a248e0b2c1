"""PyTorch, linen and NNX give the same `matmul` figures for the same work."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import pytest
import sympy
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from torch.nn import functional as F

from pytest_flops import FlopsError, count, spec
from tests.engines.sizes import matmul
from tests.engines.strategies import attentions, convolutions, products

WIDTH, HEADS, LAYERS = 32, 4, 3
SIZES = {
    "qkv": (WIDTH, 3 * WIDTH),
    "out": (WIDTH, WIDTH),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
}


def block(self, x, attend, activation):
    qkv = self.qkv(x).reshape(*x.shape[:2], 3, HEADS, -1)
    x = x + self.out(attend(*(qkv[:, :, part] for part in range(3))).reshape(x.shape))
    return x + self.down(activation(self.up(x)))


class TorchBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, sizes in SIZES.items():
            setattr(self, name, torch.nn.Linear(*sizes))

    def forward(self, x):
        def attend(*qkv):
            heads_first = (part.transpose(1, 2) for part in qkv)
            return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

        return block(self, x, attend, F.gelu)


class LinenBlock(linen.Module):
    def setup(self):
        for name, (_, outputs) in SIZES.items():
            setattr(self, name, linen.Dense(outputs))

    def __call__(self, x):
        return block(self, x, linen.dot_product_attention, linen.gelu)


class NnxBlock(nnx.Module):
    def __init__(self):
        for name, sizes in SIZES.items():
            setattr(self, name, nnx.Linear(*sizes, rngs=nnx.Rngs(0)))

    def __call__(self, x):
        return block(self, x, nnx.dot_product_attention, nnx.gelu)


# Each model, and the path of a layer.
TRANSFORMERS = {
    "torch": (lambda: torch.nn.Sequential(*(TorchBlock() for _ in range(LAYERS))), "{}"),
    "linen": (lambda: linen.Sequential([LinenBlock() for _ in range(LAYERS)]), "layers_{}"),
    "nnx": (lambda: nnx.Sequential(*(NnxBlock() for _ in range(LAYERS))), "layers.{}"),
}


@pytest.mark.parametrize("library", TRANSFORMERS)
def test_a_transformer_layer_by_layer(library):
    build, layer_path = TRANSFORMERS[library]
    report = count(build(), spec(2, 10, WIDTH))
    for index in range(LAYERS):
        layer = report[layer_path.format(index)]
        assert matmul(layer.own) == (4 * 2 * 100 * WIDTH, 8 * 2 * 100 * WIDTH)
        for name, (inputs, outputs) in SIZES.items():
            forward, gradients = 2 * 20 * inputs * outputs, 1 if (index, name) == (0, "qkv") else 2
            assert matmul(layer[name]) == (forward, gradients * forward)


@pytest.mark.parametrize("library", TRANSFORMERS)
def test_a_transformers_formula(library):
    batch, seq = sympy.symbols("batch seq")
    forward = LAYERS * batch * seq * WIDTH * (24 * WIDTH + 4 * seq)
    backward = 2 * forward - 6 * batch * seq * WIDTH**2
    model = TRANSFORMERS[library][0]()
    report = count.using(dims={"batch": 2, "seq": 8})(model, spec("batch", "seq", WIDTH))
    assert report.matmul.formula() == sympy.expand(forward)
    assert report.matmul.formula("backward") == sympy.expand(backward)
    assert (report.order("batch"), report.order("seq")) == (1, 2)


@pytest.mark.parametrize("library", [torch, jnp], ids=["torch", "jax"])
def test_a_formula_includes_the_work_outside_products(library):
    def similarities(x):
        return library.sin(x @ x.T).sum(0) * 2

    counter = count.using(dims={"n": 8}, framework=library.__name__.partition(".")[0])
    n = sympy.Symbol("n")
    assert counter(similarities, spec("n", WIDTH)).formula() == (2 * WIDTH + 2) * n**2 + n


@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.Conv2d(3, 5, 3, 2, 1),
        lambda x: linen.Conv(5, (3, 3), 2).init_with_output(
            jax.random.key(0), x.transpose(0, 2, 3, 1)
        )[0],
    ],
    ids=["torch", "jax"],
)
def test_a_strided_convolution_has_a_formula_on_multiples_of_its_stride(layer):
    even, odd = (
        count.using(dims={"side": side})(layer, spec(1, 3, "side", "side")) for side in (8, 9)
    )
    assert even.matmul.formula() == 2 * 135 * sympy.Symbol("side") ** 2 / 4
    assert odd.order("side") == 2
    with pytest.raises(FlopsError, match="no exact formula"):
        odd.matmul.formula()


@pytest.mark.parametrize("fft", [torch.fft.fft, jnp.fft.fft], ids=["torch", "jax"])
def test_an_fft_has_an_order_and_no_formula(fft):
    report = count.using(dims={"n": 16})(fft, spec("n", dtype="complex64"))
    assert (report.forward, report.order("n")) == (5 * 16 * 4, 1)
    with pytest.raises(FlopsError, match="no exact formula"):
        report.formula()


def assert_same(in_torch, in_jax, shapes, needs):
    tensors = [torch.nn.Parameter(torch.empty(s), i in needs) for i, s in enumerate(shapes)]
    traced = count.using(argnums=tuple(needs), framework="jax")(in_jax, *map(spec, shapes))
    assert matmul(traced) == matmul(count(in_torch, *tensors))


def positions(operands):
    return st.sets(st.integers(0, operands - 1), min_size=1)


@given(products(), positions(2))
def test_products(shapes, needs):
    assert_same(torch.matmul, jnp.matmul, shapes, needs)


@given(convolutions(), positions(2))
def test_convolutions(case, needs):
    transposed = case.transposed and case.stride > 1  # else a jaxpr cannot tell
    weight = case.weight
    if case.transposed:  # in the layout of an ordinary one
        weight = (weight[1] * case.groups, weight[0] // case.groups, *weight[2:])

    def in_torch(x, w):
        function = getattr(F, f"conv{'_transpose' * transposed}{case.rank}d")
        w = w.reshape(case.weight) if transposed else w
        return function(
            x,
            w,
            stride=case.stride,
            padding=case.padding,
            dilation=case.dilation,
            groups=case.groups,
        )

    def in_jax(x, w):
        steps = [[1] * case.rank, [case.stride] * case.rank]
        strides, input_dilation = steps if transposed else steps[::-1]
        padding, dilation = [(case.padding,) * 2] * case.rank, [case.dilation] * case.rank
        return lax.conv_general_dilated(
            x, w, strides, padding, input_dilation, dilation, feature_group_count=case.groups
        )

    assert_same(in_torch, in_jax, (case.source, weight), needs)


@given(attentions(), positions(3))
def test_attention(case, needs):
    def in_jax(q, k, v):
        k, v = (jnp.repeat(part, case.queries_per_key, 1) for part in (k, v))
        return jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k)) @ v

    assert_same(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True),
        in_jax,
        case.shapes,
        needs,
    )

"""Formulas and orders, on models whose cost is a known function."""

import math

import pytest
import sympy

from pytest_flops import FlopsError, count, spec
from tests.fake_engine import fake_engine  # noqa: F401

batch, seq = sympy.symbols("batch seq")


def counted(cost, size=8):
    return count.using(dims={"seq": size})(lambda seq: {"layer": cost(seq)}, spec("seq"))


def up_to(limit, cost):
    def limited(size):
        if size > limit:
            raise IndexError("too long")
        return cost(size)

    return limited


def test_a_polynomial_in_two_dims():
    def model(batch, seq):
        return {"attn": 4 * batch * seq**2, "mlp": 96 * batch * seq + 5}

    report = count.using(dims={"batch": 2, "seq": 8})(model, spec("batch", "seq"))
    assert report.formula("total") == sympy.expand(3 * sum(model(batch, seq).values()))
    assert report["attn"].matmul.formula() == 4 * batch * seq**2
    assert (report.order("seq"), report["mlp"].order("seq"), report.order("batch")) == (2, 1, 1)


def test_nothing_is_counted_until_it_is_asked_for():
    sizes = []
    report = counted(lambda size: sizes.append(size) or size)
    assert sizes == [8]
    report.order("seq")
    assert max(sizes) > 1000


@pytest.mark.parametrize(
    ("cost", "order"),
    [
        (lambda n: n * min(n, 4096), 1),
        (lambda n: round(n * math.log2(n)), 1),
        (lambda n: n * math.isqrt(n), 1.5),
    ],
    ids=["window", "fft", "root"],
)
def test_no_formula_is_invented(cost, order):
    report = counted(cost)
    assert report.order("seq") == order
    with pytest.raises(FlopsError, match="no exact formula.*seq = 8, "):
        report.formula()


@pytest.mark.parametrize("size", [8, 48, 64])
def test_a_maximum_length(size):
    report = counted(up_to(64, lambda n: n * n + 1000 * n), size)
    assert (report.order("seq"), report.formula()) == (2, seq**2 + 1000 * seq)


def test_a_model_of_one_size_gives_its_own_reason():
    with pytest.raises(FlopsError, match="refuses seq = 16 with KeyError"):
        counted({8: 1}.__getitem__).order("seq")


def test_formulas_need_named_dims():
    with pytest.raises(FlopsError, match="no named dims"):
        count({"layer": 1}).formula()
    with pytest.raises(FlopsError, match="No spec.*'seq'"):
        count.using(dims={"seq": 4})({"layer": 1}, spec(4)).order("seq")

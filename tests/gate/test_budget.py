from fractions import Fraction

import pytest

from pytest_flops import FlopsError
from pytest_flops.gate.amounts import parse_amount, parse_tolerance
from pytest_flops.model.patterns import module_pattern
from pytest_flops.model.quantities import Unit


@pytest.mark.parametrize(
    "given",
    [
        4.2e9,
        4_200_000_000,
        "4.2G",
        "4.2 GFLOPs",
        " 4.2 gflop ",
        "4,200,000,000",
        "4_200M",
        "4.2e9",
        "4.2B",
        ".0042 T",
    ],
)
def test_amounts_as_people_type_them(given):
    assert parse_amount(given, "forward") == (4_200_000_000, False)


def test_amounts_are_exact_and_macs_are_doubled():
    assert parse_amount(1e23, "forward").value == 10**23
    assert parse_amount("8.19G", "forward").value == 8_190_000_000
    assert parse_amount("2.1 GMACs", "forward") == (4_200_000_000, True)
    assert parse_amount("124M params", "params", Unit.PARAMETERS).value == 124 * 10**6


@pytest.mark.parametrize(
    "given",
    [
        "4,2G",
        "0,420G",
        "4.200.000",
        "",
        "G",
        "-1",
        "4 GFLOP/s",
        "4GB",
        "4Gi",
        "1e999999",
        "4M params",
        True,
        -1,
        float("nan"),
        float("inf"),
        [1],
    ],
)
def test_unusable_amounts(given):
    with pytest.raises(FlopsError, match=r"forward=.*4\.2G"):
        parse_amount(given, "forward")


@pytest.mark.parametrize("given", [0.03, "0.03", "3%", " 3.0 % ", Fraction(3, 100)])
def test_tolerances(given):
    assert parse_tolerance(given) == Fraction(3, 100)


@pytest.mark.parametrize("given", [5, 1, "5", "2,5%", "-1%", -0.1, True, float("nan")])
def test_unusable_tolerances(given):
    with pytest.raises(FlopsError, match="tolerance=.*%"):
        parse_tolerance(given)


PATHS = ["", "attn", "a", "a.attn", "a.b.attn", "a.Dense_1", "a[0]"]


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("*", ["attn", "a", "a[0]"]),
        ("*.attn", ["a.attn"]),
        ("**.attn", ["attn", "a.attn", "a.b.attn"]),
        ("a.**.attn", ["a.attn", "a.b.attn"]),
        ("a.**", ["a.attn", "a.b.attn", "a.Dense_1"]),
        ("a.Dense_*", ["a.Dense_1"]),
        ("a[0]", ["a[0]"]),
        ("", [""]),
    ],
)
def test_module_patterns(pattern, matched):
    assert list(filter(module_pattern(pattern).fullmatch, PATHS)) == matched

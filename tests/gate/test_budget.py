from fractions import Fraction

import pytest

from pytest_flops import FlopsError
from pytest_flops.gate.amounts import parse_amount, parse_tolerance
from pytest_flops.gate.budget import parse_marker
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


@pytest.mark.parametrize(
    ("given", "value"),
    [
        ("80 GiB", 80 * 2**30),
        ("12GB", 12 * 10**9),
        ("1.5 kib", 1536),
        ("2Mi", 2 * 2**20),
        ("7B", 7),
        ("1,024 bytes", 1024),
        ("3G", 3 * 10**9),
        (1e9, 10**9),
    ],
)
def test_amounts_of_bytes(given, value):
    assert parse_amount(given, "peak_bytes", Unit.BYTES).value == value


@pytest.mark.parametrize(
    ("marker", "said"),
    [
        ({"forward": "80 GiB"}, "an amount of bytes. Give a number of FLOPs"),
        ({"params": "7GB"}, "an amount of bytes. Give a number of parameters"),
        ({"peak_bytes": "4 GFLOPs"}, "an amount of FLOPs. Give a number of bytes.*'80 GiB'"),
        ({"moved_bytes": "2 GMACs"}, "an amount of FLOPs"),
        ({"peak_bytes": "80 gigs"}, "'80 GiB'"),
        ({"peak_bytes": {"forward": 1}}, "'80 GiB'"),
        ({"host_syncs": 0.5}, "a number of calls"),
        ({"host_syncs": False}, "a number of calls"),
        ({"activations_bytes": 1}, "Did you mean 'activation_bytes'"),
        ({"collectives": {"allgather": 1}}, "Did you mean 'all_gather'"),
        ({"collectives": {}}, "at least one part"),
        ({"matmul_by_dtype": {"fp32": 0}}, "'fp32' in matmul_by_dtype is not a dtype.*'float32'"),
        ({"per_device": {"totl": 1}}, "Did you mean 'total'"),
        ({"modules": {"a": {"peak_bytes": 1}}}, "only the whole model has it"),
        ({"modules": {"a": "1 GiB"}}, "an amount of bytes"),
        ({"modules": {"a": {1: 1}}}, "is not a ceiling of modules"),
        ({"track": ["peak_byte"]}, "Did you mean 'peak_bytes'"),
        ({"track": True}, "the names of quantities"),
        ({"max_order": {"seq": {"activations": 1}}}, "Did you mean 'activation_bytes'"),
        ({"max_order": {"seq": {}}}, "{'seq': {'activation_bytes': 1}}"),
    ],
)
def test_an_unusable_limit_names_the_fix(marker, said):
    with pytest.raises(FlopsError, match=said):
        parse_marker((), marker)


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

import pytest

from pytest_flops.common.folding import folded
from pytest_flops.common.text import percent_change, printable, rounded, rounded_pair


@pytest.mark.parametrize(
    ("amount", "text"),
    [
        (0, "0"),
        (999, "999"),
        (1000, "1.00 K"),
        (999_999, "1.00 M"),
        (8_214_000_000, "8.21 G"),
        (10**30, "1000000 Y"),
    ],
)
def test_rounded(amount, text):
    assert rounded(amount) == text


def test_figures_that_differ_never_look_equal():
    assert rounded_pair(10**9, 10**9 + 1) == ("1,000,000,000", "1,000,000,001")
    assert percent_change(10**6, 10**6 + 1) == "+0.0001%"


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        (["l.0.a", "l.1.a", "l.2.a", "l.10.a"], ["l.{0..2,10}.a"]),
        (["l.0.fc1", "l.0.fc2", "l.1.fc1"], ["l.{0..1}.fc1", "l.0.fc2"]),
        (["s.0.Dense_0", "s.0.Dense_1", "s.1.Dense_0", "s.1.Dense_1"], ["s.{0..1}.Dense_{0..1}"]),
    ],
)
def test_folding(paths, labels):
    assert [label for label, _ in folded(paths)] == labels


def test_control_characters_are_escaped():
    assert printable("é\x1b[2J\n") == "é\\x1b[2J\\n"

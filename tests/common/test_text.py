import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_flops.common.folding import folded, unfolded, unfolded_size
from pytest_flops.common.text import percent_change, printable, rounded, rounded_bytes, rounded_pair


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


@pytest.mark.parametrize(
    ("amount", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1024, "1.00 KiB"),
        (73_728, "72.0 KiB"),
        (80 << 30, "80.0 GiB"),
    ],
)
def test_rounded_bytes(amount, text):
    assert rounded_bytes(amount) == text


def test_figures_that_differ_never_look_equal():
    assert rounded_pair(10**9, 10**9 + 1) == ("1,000,000,000", "1,000,000,001")
    assert percent_change(10**6, 10**6 + 1) == "+0.0001%"


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        (["l.0.a", "l.1.a", "l.2.a", "l.10.a"], ["l.{0..2,10}.a"]),
        (["l_08", "l_09", "l_10", "{x}"], ["l_{08..10}", "{{x}}"]),
        (["l.0.fc1", "l.0.fc2", "l.1.fc1"], ["l.{0..1}.fc1", "l.0.fc2"]),
        (["s.0.Dense_0", "s.0.Dense_1", "s.1.Dense_0", "s.1.Dense_1"], ["s.{0..1}.Dense_{0..1}"]),
    ],
)
def test_folding(paths, labels):
    assert [label for label, _ in folded(paths)] == labels


PIECES = st.sampled_from([*"0129.,_{}a", "..", "00", "10", "1" * 12])


@given(st.sets(st.lists(PIECES, max_size=4).map("".join), max_size=6), st.sets(PIECES, min_size=1))
def test_a_label_unfolds_to_exactly_its_paths(stems, ends):
    paths = {f"{stem}.{end}{tail}" for stem in stems for end in ends for tail in ("", "}")}
    runs = folded(paths)
    assert sorted(path for _, members in runs for path in members) == sorted(paths)
    for label, members in runs:
        assert sorted(unfolded(label)) == sorted(members)
        count, longest = unfolded_size(label)
        assert (count, longest >= max(map(len, members))) == (len(members), True)


def test_control_characters_are_escaped():
    assert printable("é\x1b[2J\n") == "é\\x1b[2J\\n"

"""The replay of PyTorch's caching allocator, and the search for the largest size that fits."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_flops import Device, FlopsError
from pytest_flops.api.fitting import largest
from pytest_flops.meters.allocator import CachingAllocator
from pytest_flops.meters.measure import measure
from pytest_flops.model.operation import Operation, Phase
from pytest_flops.model.trace import OpCall, Trace
from pytest_flops.model.tree import Tree

MIB, GIB = 1 << 20, 1 << 30
H100 = Device("h100")
ROOM = H100.memory - H100.driver_bytes


@pytest.fixture(autouse=True)
def default_allocator(monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)


def counted(*script, framework="torch", lanes=()):
    """A number allocates that many bytes, and a string frees the block at that position."""
    trace, blocks = Trace(Tree(framework, device=H100)), {}
    root = trace.tree.root
    for position, entry in enumerate(script):
        if isinstance(entry, str):
            trace.free(blocks[int(entry)])
        else:
            blocks[position] = block = trace.allocate(entry, root, Phase.FORWARD)
            lane = int(position in lanes)
            trace.events.append(OpCall(Operation("op"), root, Phase.FORWARD, 1, (), (block,), lane))
    return measure(trace)


@pytest.mark.parametrize(
    ("script", "mebibytes"),
    [
        ((1,), 2),
        ((1,) * 4096, 2),
        ((1,) * 4097, 4),
        ((MIB, MIB + 1), 2 + 20),
        ((9 * MIB, 9 * MIB, 9 * MIB), 40),
        ((11 * MIB,), 12),
        ((100 * MIB, "0", 40 * MIB, 60 * MIB), 100),
        ((100 * MIB, "0", 102 * MIB), 202),  # A cached segment never grows.
        ((100 * MIB, "0", 30 * MIB, 30 * MIB, 40 * MIB, "2", "4", 70 * MIB), 170),
        ((100 * MIB, "0", 30 * MIB, 30 * MIB, 40 * MIB, "3", "4", 70 * MIB), 100),
    ],
)
def test_the_reserved_bytes_follow_the_rules(script, mebibytes):
    assert counted(*script).root.whole["reserved_bytes"] == mebibytes * MIB


def test_a_stream_does_not_reuse_what_another_has_cached():
    tree = counted(100 * MIB, "0", 100 * MIB, lanes=[2])
    assert tree.root.whole["reserved_bytes"] == 200 * MIB


def test_unused_segments_are_given_back_before_memory_runs_out():
    tree = counted(50 * GIB, "0", 60 * GIB)
    assert (tree.fits, tree.root.whole["reserved_bytes"]) == (True, 60 * GIB)


def test_a_small_block_can_pin_a_large_segment(monkeypatch):
    script = 50 * GIB, "0", GIB, 60 * GIB
    assert not counted(*script).fits
    assert counted(*script, framework="jax").fits
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert counted(*script).fits


def test_the_driver_keeps_its_share():
    assert counted(77 * GIB).fits
    assert not counted(78 * GIB).fits


def test_jax_is_told_when_it_needs_more_than_its_default_share():
    assert not counted(59 * GIB, framework="jax").remarks
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" in counted(61 * GIB, framework="jax").remarks[0]


@given(st.lists(st.tuples(st.integers(1, 40 * MIB) | st.integers(1, MIB), st.integers(0, 9))))
def test_live_pieces_never_overlap(requests):
    allocator, alive = CachingAllocator(ROOM), {}
    for nbytes, slot in requests:
        if slot in alive:
            allocator.free(alive.pop(slot))
        alive[slot] = allocator.allocate(nbytes)
        assert alive[slot].size >= nbytes
        spans = sorted((piece.address, piece.address + piece.size) for piece in alive.values())
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
        assert spans[-1][1] <= allocator.most_reserved


def search(nbytes, given, accepts=lambda size: True):
    tried = set()

    def count_at(sizes):
        tried.add(size := sizes["batch"])
        return counted(nbytes(size), framework="jax") if accepts(size) else ValueError()

    found = largest(count_at({"batch": given}), "batch", {"batch": given}, count_at)
    assert len(tried) < 40
    return found


@given(st.integers(1, 5000), st.integers(MIB, 20 * GIB), st.integers(0, 90 * GIB))
def test_the_largest_size_is_exact(given, each, fixed):
    assert search(lambda size: fixed + each * size, given) == max((ROOM - fixed) // each, 0)


def test_the_largest_size_of_quadratic_memory():
    assert search(lambda size: 64 * size**2, 128) == int((ROOM / 64) ** 0.5)


def test_the_largest_size_is_one_that_the_model_accepts():
    assert search(lambda size: size * GIB, 16, lambda size: size % 8 == 0) == 72
    assert search(lambda size: size * MIB, 16, lambda size: size <= 1000) == 1000


def test_a_dim_that_takes_no_memory_has_no_largest_size():
    with pytest.raises(FlopsError, match="does not grow with 'batch'"):
        search(lambda size: GIB, 8)

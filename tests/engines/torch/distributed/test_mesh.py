"""Meshes of fake ranks."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from pytest_flops import FlopsError, fake_mesh


def test_a_mesh_is_there_for_its_block_alone():
    hook = sys.excepthook
    with fake_mesh(dp=32, tp=8) as mesh:
        assert (mesh["dp"].size(), mesh["tp"].size()) == (32, 8)
        assert (dist.get_rank(), dist.get_world_size()) == (0, 256)
    assert not dist.is_initialized()
    assert sys.excepthook is hook


def test_a_failure_ends_the_ranks_too():
    with pytest.raises(KeyError), fake_mesh(2):
        raise KeyError
    assert not dist.is_initialized()


def test_an_earlier_mesh_leaves_nothing_behind():
    def gathered_rows(mesh):
        tensor = DTensor.from_local(torch.ones(2, 3), mesh, [Shard(0)])
        return len((tensor + tensor).full_tensor())

    with fake_mesh(dp=4, tp=2) as mesh:
        assert gathered_rows(mesh["tp"]) == 4
    with fake_mesh(dp=2, tp=2) as mesh:  # an equal slice, whose group has another name
        assert gathered_rows(mesh["tp"]) == 4


def test_two_meshes_over_the_same_ranks():
    with fake_mesh(8) as flat:
        with fake_mesh(4, 2) as square:
            assert (flat.shape, square.shape) == ((8,), (4, 2))
        assert dist.is_initialized()
        with pytest.raises(FlopsError, match="already in a fake process group of 8"), fake_mesh(2):
            pass


@pytest.mark.parametrize(
    ("sizes", "named", "said"),
    [
        ((), {}, "takes the mesh's sizes"),
        ((2,), {"tp": 2}, "all with names or all without"),
        ((0,), {}, "size=0 cannot be used"),
        ((), {"dp": 2.0}, "dp=2.0 cannot be used"),
    ],
)
def test_sizes_that_cannot_be_used(sizes, named, said):
    with pytest.raises(FlopsError, match=said):
        fake_mesh(*sizes, **named)

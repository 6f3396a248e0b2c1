"""`fake_mesh`, for counting a sharded PyTorch model in one process."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from pytest_flops.common.checks import Check, is_count
from pytest_flops.common.errors import ArgumentError
from pytest_flops.engines.loading import require

if TYPE_CHECKING:
    from pytest_flops.engines.torch.distributed.mesh import DeviceMesh

_SIZE = Check(lambda value: is_count(value) and int(value) > 0, "a number of ranks, 1 or more")


def fake_mesh(*sizes: int, **named_sizes: int) -> contextlib.AbstractContextManager[DeviceMesh]:
    """A PyTorch DeviceMesh of fake ranks, for a `with` block. This process is rank 0.

    Give the size of each dimension, as in `fake_mesh(8)`, or name them all, as in
    `fake_mesh(dp=4, tp=2)`. The process group is destroyed when the block ends.
    """
    __tracebackhide__ = True
    if bool(sizes) == bool(named_sizes):
        raise ArgumentError(
            "fake_mesh takes the mesh's sizes, either all with names or all without: "
            "fake_mesh(8), fake_mesh(4, 2) or fake_mesh(dp=4, tp=2)."
        )
    for label, size in (*(("size", size) for size in sizes), *named_sizes.items()):
        _SIZE.require(label, size)
    require("torch")
    from pytest_flops.engines.torch.distributed import mesh

    return mesh.fake_mesh(tuple(map(int, sizes or named_sizes.values())), (*named_sizes,) or None)

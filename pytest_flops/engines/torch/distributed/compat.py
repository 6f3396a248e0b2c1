"""The private APIs of `torch.distributed`, and the probes for what differs between versions.

Nothing here imports a part of it that the user has not: a build may lack it, and it loads slowly.
"""

from __future__ import annotations

import importlib
import sys

import torch

FAKE_BACKEND = "fake"


def _loaded(module: str, name: str) -> object:
    return getattr(sys.modules.get(f"torch.distributed.{module}"), name, None)


def start_fake_world(size: int) -> None:
    # Importing this module registers the back end.
    fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
    torch.distributed.init_process_group(
        FAKE_BACKEND, rank=0, world_size=size, store=fake.FakeStore()
    )


def forget_meshes() -> None:
    """Meshes of one shape are equal, so these caches would hand out one whose groups are gone."""
    dispatcher = getattr(_loaded("tensor", "DTensor"), "_op_dispatcher", None)
    if dispatcher is not None:
        dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()
    for name in ("_gen_transform_infos", "_planner_cache"):
        cache = _loaded("tensor._redistribute", name)
        getattr(cache, "cache_clear", getattr(cache, "clear", lambda: None))()
    # Older versions keep each mesh's parent and slices in tables of the process.
    for table in getattr(_loaded("device_mesh", "_mesh_resources"), "__dict__", {}).values():
        if isinstance(table, dict):
            table.clear()

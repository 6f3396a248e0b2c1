"""The private APIs of `torch.distributed`, and the probes for what differs between versions.

Nothing here imports a part of it that the user has not: a build may lack it, and it loads slowly.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.compat import OpOverload, has_kernel

FAKE_BACKEND = "fake"


def _loaded(module: str, name: str) -> object:
    return getattr(sys.modules.get(f"torch.distributed.{module}"), name, None)


# Fake ranks


def start_fake_world(size: int) -> None:
    # Importing this module registers the back end.
    fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group(FAKE_BACKEND, rank=0, world_size=size, store=fake.FakeStore())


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


# Collectives


def process_group(boxed: object) -> dist.ProcessGroup:
    """Operators get their group as a TorchScript object."""
    return dist.ProcessGroup.unbox(boxed)  # type: ignore[arg-type]


def is_fake(group: dist.ProcessGroup) -> bool:
    """A group that was made outside `torch.distributed`'s functions is taken for a real one."""
    name, _ = dist.distributed_c10d._world.pg_map.get(group, ("", None))
    return all(part.endswith(FAKE_BACKEND) for part in name.split(","))  # "cpu:fake,cuda:fake"


def finished_work(results: list[torch.Tensor] | None = None) -> object:
    """With `results`, its future has them as its value, and it keeps them alive."""
    c10d = torch._C._distributed_c10d
    if results is None:
        return c10d.FakeWork().boxed()
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(results)
    return vars(c10d)["_create_work_from_future"](future).boxed()


def wait_for(boxed_work: object) -> None:
    dist.Work.unbox(boxed_work).wait()  # type: ignore[arg-type]


@functools.cache
def body_key(op: OpOverload) -> torch._C.DispatchKey | None:
    """Where an operator's kernel is registered. Calling one that is not there kills Python."""
    keys = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CPU"
    return next((getattr(torch._C.DispatchKey, key) for key in keys if has_kernel(op, key)), None)


def run_body(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Run the kernel of an operator that only calls others, so that a dispatch mode sees those."""
    key = body_key(op)
    return op(*args, **kwargs) if key is None else op._op_dk(key, *args, **kwargs)


def forget_work_on(tensor: torch.Tensor) -> None:
    """PyTorch lists each result of a functional collective until someone waits for it."""
    run_body(torch.ops._c10d_functional.wait_tensor.default, tensor)


# DTensor

_PLANNING = {
    ("tensor._sharding_prop", "ShardingPropagator"): (
        "propagate_op_sharding_non_cached",
        "_propagate_tensor_meta_non_cached",
    ),
    ("device_mesh", "DeviceMesh"): ("__init__", "__getitem__", "mesh", "_flatten", "_unflatten"),
    ("tensor", "_utils"): ("_compute_local_shape_and_global_offset",),
    ("tensor", "_redistribute"): ("_gen_transform_infos_non_cached",),
}


def planning_functions() -> Iterator[types.FunctionType]:
    """Those that work out meshes and shardings, on fake tensors or on tables of ranks."""
    for place, names in _PLANNING.items():
        for name in names:
            found = getattr(_loaded(*place), name, None)
            if isinstance(function := getattr(found, "fget", found), types.FunctionType):
                yield function


def shard_swap_function() -> types.FunctionType | None:
    """What DTensor calls to move a tensor's sharding from one dimension to another."""
    function = _loaded("tensor._collective_utils", "shard_dim_alltoall")
    return function if isinstance(function, types.FunctionType) else None


def all_to_all(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    ops, rows = torch.ops._c10d_functional, [len(tensor) // group.size()] * group.size()
    result: torch.Tensor = ops.wait_tensor(
        ops.all_to_all_single(tensor, rows, rows, group.group_name)
    )
    return result


# FSDP2

_FSDP_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"


def wrap_fsdp_transfers(patches: Patches, around: Callable[..., object]) -> bool:
    """Gathering and reducing go through `around(original, group, ...)`. False without FSDP."""
    classes = loaded_types(_FSDP_GROUP)
    for cls in classes:
        for name in ("unshard", "wait_for_unshard", "reshard", "post_backward"):
            patches.wrap(cls, name, around)
        # With replicas, older versions insist on an event, which a CPU's stream does not give.
        patches.set(torch.cpu.Stream, "record_event", lambda stream, event=None: torch.cpu.Event())
        patches.wrap(cls, "finalize_backward", _with_its_own_stream)
    return bool(classes)


def _with_its_own_stream(original: Callable[[object], None], group: Any) -> None:
    """After a prefetch that was not needed, FSDP asks for an accelerator's stream even on a CPU."""
    with Patches() as patches:
        patches.set(torch.accelerator, "current_stream", group.device_handle.current_stream)
        original(group)


class FsdpGroup:
    """Reads the weights that one call of `fully_shard` manages."""

    def __init__(self, group: Any) -> None:
        self.modules: Sequence[torch.nn.Module] = group.modules
        self._weights = group.fsdp_params

    def gathered(self) -> list[object]:
        """The copies of the weights that FSDP keeps beside their shards, at least for a while."""
        names = (
            "all_gather_outputs",
            "_unsharded_inner_tensors",
            "_unsharded_param",
            "_sharded_post_forward_param_data",
        )
        return [getattr(weight, name, None) for weight in self._weights for name in names]

    def gradients(self) -> list[torch.Tensor | None]:
        return [weight.sharded_param.grad for weight in self._weights]


# DDP


def wrap_ddp_forward(patches: Patches, around: Callable[..., object]) -> None:
    """What DDP does before its module's call goes through `around(original, ddp, ...)`."""
    patches.wrap(DistributedDataParallel, "_pre_forward", around)


def allow_sync_batch_norm(patches: Patches) -> None:
    """DDP's constructor refuses such a layer on a CPU."""
    patches.set(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *modules: None)


def replicated_weights(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    return [weight for weight in ddp._module_parameters if weight.requires_grad]


def communication_hook(ddp: DistributedDataParallel) -> object:
    return ddp._comm_hooks[0][0] if ddp._comm_hooks else None


def halves_gradients(hook: object) -> bool:
    hooks = "algorithms.ddp_comm_hooks.default_hooks"
    return hook is not None and any(
        hook is _loaded(hooks, f"{dtype}_compress_hook") for dtype in ("fp16", "bf16")
    )


def buckets(ddp: Any, weights: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """As DDP groups gradients that come in this order."""
    c10d: Any = dist  # its stubs lack these names
    if hasattr(ddp, "_bucket_config"):
        config = ddp._bucket_config
        limits = config.per_bucket_bytes_caps or (
            config.first_bucket_bytes_cap,
            config.bucket_bytes_cap,
        )
    elif ddp.bucket_bytes_cap_default:
        limits = c10d._DEFAULT_FIRST_BUCKET_BYTES, ddp.bucket_bytes_cap
    else:
        limits = (ddp.bucket_bytes_cap,)
    groups, _ = c10d._compute_bucket_assignment_by_size(weights, list(limits))
    return [[weights[index] for index in group] for group in groups]


def after_backward(callback: Callable[[], None]) -> None:
    """Call this inside a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)

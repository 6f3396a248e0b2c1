"""The private APIs of `torch.distributed`, and the probes for what differs between versions.

Nothing here imports a subpackage that the user has not imported, because a build may lack it and it
loads slowly.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.shared.patching import Patches, wrapped
from pytest_flops.engines.torch.compat import OpOverload, has_kernel

FAKE_BACKEND = "fake"
NEW_WORLD = "torch.distributed.distributed_c10d:_update_default_pg"  # It sets the default group.


def _loaded(module: str, name: str) -> object:
    return getattr(sys.modules.get(f"torch.distributed.{module}"), name, None)


# Fake ranks


def start_fake_world(size: int) -> None:
    # Importing this module registers the back end.
    fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group(FAKE_BACKEND, rank=0, world_size=size, store=fake.FakeStore())


def forget_meshes() -> None:
    """Clear the caches that would hand out an earlier, equal mesh whose groups are gone."""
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
    """Returns the group that an operator was given, which arrives as a TorchScript object."""
    return dist.ProcessGroup.unbox(boxed)  # type: ignore[arg-type]


def is_fake(group: Any) -> bool:
    """A group that was made outside `torch.distributed`'s functions is taken for a real one."""
    name, _ = dist.distributed_c10d._world.pg_map.get(group, ("", None))
    # It may be "cpu:fake,cuda:fake".
    return all(part.endswith(FAKE_BACKEND) for part in name.split(","))


def finished_work(results: list[torch.Tensor] | None = None) -> object:
    """Returns a work that is already done. Its future holds `results`, if there are any."""
    c10d = torch._C._distributed_c10d
    if results is None:
        return c10d.FakeWork().boxed()
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(results)
    return vars(c10d)["_create_work_from_future"](future).boxed()


def work_in(result: object) -> dist.Work:
    """Returns the work from an operator's result, as the object that the caller will be given."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return dist.Work.unbox(boxed)  # type: ignore[arg-type]


def wrap_waits(patches: Patches, around: Callable[..., Any]) -> None:
    """Sends `work.wait()` through `around`. `Patches.set` cannot change a class of pybind11's."""
    for cls in (dist.Work, torch._C._distributed_c10d.FakeWork):
        if (original := vars(cls).get("wait")) is not None:
            patches.callback(setattr, cls, "wait", original)
            cls.wait = wrapped(cls.wait, around)  # type: ignore[method-assign]


def rank_stride(group: dist.ProcessGroup) -> int:
    """Returns the distance between the first two ranks of a group, in the default group."""
    ranks = list(itertools.islice(dist.distributed_c10d._world.pg_group_ranks.get(group, ()), 2))
    return abs(ranks[1] - ranks[0]) if len(ranks) == 2 else 1


@functools.cache
def body_key(op: OpOverload) -> torch._C.DispatchKey | None:
    """Returns the key of an operator's kernel. Calling a missing kernel would kill Python."""
    keys = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CPU"
    return next((getattr(torch._C.DispatchKey, key) for key in keys if has_kernel(op, key)), None)


def run_body(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Run the kernel of an operator that only calls others, so that a dispatch mode sees those."""
    key = body_key(op)
    return op(*args, **kwargs) if key is None else op._op_dk(key, *args, **kwargs)


def forget_work_on(tensor: torch.Tensor) -> None:
    """Waits for a functional collective, whose result PyTorch keeps in a list until then."""
    run_body(torch.ops._c10d_functional.wait_tensor.default, tensor)


# DTensor

# These functions work out meshes and shardings, on fake tensors or on tables of ranks.
PLANNING = {
    "torch.distributed.tensor._sharding_prop": (
        "ShardingPropagator.propagate_op_sharding_non_cached",
        "ShardingPropagator._propagate_tensor_meta_non_cached",
    ),
    "torch.distributed.device_mesh": tuple(
        f"DeviceMesh.{name}"
        for name in ("__init__", "__getitem__", "mesh", "_flatten", "_unflatten")
    ),
    "torch.distributed.tensor._utils": ("_compute_local_shape_and_global_offset",),
    "torch.distributed.tensor._redistribute": ("_gen_transform_infos_non_cached",),
}
# DTensor calls this to move a tensor's sharding from one dimension to another.
SWAPS = {"torch.distributed.tensor._collective_utils": ("shard_dim_alltoall",)}


def functions_at(module: str, paths: Sequence[str]) -> Iterator[types.FunctionType]:
    """Yields those functions and property getters of a loaded module that this version has."""
    for path in paths:
        found: object = sys.modules[module]
        for name in path.split("."):
            found = getattr(found, name, None)
        if isinstance(function := getattr(found, "fget", found), types.FunctionType):
            yield function


def all_to_all(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    ops, rows = torch.ops._c10d_functional, [len(tensor) // group.size()] * group.size()
    result: torch.Tensor = ops.wait_tensor(
        ops.all_to_all_single(tensor, rows, rows, group.group_name)
    )
    return result


# FSDP2

FSDP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def wrap_fsdp_transfers(patches: PatchTable, around: Callable[..., object]) -> None:
    """Sends gathering and reducing through `around(original, group, ...)`."""
    for name in ("unshard", "wait_for_unshard", "reshard", "post_backward"):
        patches.apply(Patch(f"{FSDP_MODULE}:FSDPParamGroup.{name}", around))
    patches.apply(Patch(f"{FSDP_MODULE}:FSDPParamGroup.finalize_backward", _with_its_own_stream))
    # With replicas, older versions insist on an event, which a CPU's stream does not give.
    patches.set(torch.cpu.Stream, "record_event", lambda stream, event=None: torch.cpu.Event())


def skip_pinning(patches: Patches) -> None:
    """FSDP pins the shards that it offloads, which needs an accelerator and only copies them."""

    def around(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if not sys._getframe(2).f_globals["__name__"].startswith("torch.distributed.fsdp."):
            return original(*args, **kwargs)
        return original.__name__ == "is_pinned" or args[0]

    patches.wrap(torch.Tensor, "is_pinned", around)
    patches.wrap(torch.Tensor, "pin_memory", around)


def _with_its_own_stream(original: Callable[[object], None], group: Any) -> None:
    """After a prefetch that was not needed, FSDP asks for an accelerator's stream even on a CPU."""
    with Patches() as patches:
        patches.set(torch.accelerator, "current_stream", group.device_handle.current_stream)
        original(group)


class FsdpGroup:
    """Reads the weights that one call of `fully_shard` manages."""

    def __init__(self, group: Any) -> None:
        self.modules: Sequence[torch.nn.Module] = group.modules
        self.device: torch.device = group.device
        self._weights = group.fsdp_params
        self.is_offloaded = any(weight.offload_to_cpu for weight in self._weights)

    def gathered(self) -> list[object]:
        """Returns the copies of the weights that FSDP keeps beside their shards for a while."""
        names = (
            "all_gather_outputs",
            "_unsharded_inner_tensors",
            "_unsharded_param",
            "_sharded_post_forward_param_data",
        )
        return [getattr(weight, name, None) for weight in self._weights for name in names]

    def shards(self) -> list[torch.Tensor]:
        return [weight.sharded_param for weight in self._weights]

    def unreduced_gradients(self) -> list[object]:
        """Returns the whole gradients, which FSDP keeps while it is told not to reduce them."""
        return [
            (weight.unsharded_accumulated_grad, getattr(gathered, "grad", None))
            for weight in self._weights
            for gathered in [getattr(weight, "_unsharded_param", None)]
        ]


# DDP

DDP_FORWARD = "torch.nn.parallel:DistributedDataParallel._pre_forward"


def allow_sync_batch_norm(patches: Patches) -> None:
    """Lets DDP wrap a `SyncBatchNorm`, which its constructor refuses on a CPU."""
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


def bucket_limits(ddp: Any) -> Sequence[int]:
    """Returns the bytes at which each bucket is full. The last limit holds for all further ones."""
    c10d: Any = dist  # The stubs of `torch.distributed` lack its private names.
    if hasattr(ddp, "_bucket_config"):
        config = ddp._bucket_config
        usual = config.first_bucket_bytes_cap, config.bucket_bytes_cap
        return tuple(config.per_bucket_bytes_caps or usual)
    first = c10d._DEFAULT_FIRST_BUCKET_BYTES if ddp.bucket_bytes_cap_default else None
    return first or ddp.bucket_bytes_cap, ddp.bucket_bytes_cap


def buckets(ddp: Any, weights: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Returns the buckets that DDP's constructor makes for these weights."""
    assign = vars(dist)["_compute_bucket_assignment_by_size"]
    groups, _ = assign(weights, list(bucket_limits(ddp)))
    return [[weights[index] for index in group] for group in groups]


def after_backward(callback: Callable[[], None]) -> None:
    """Has autograd call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)

"""DDP under `count`, where its reducer cannot work: that is tied to the original weights."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.nn.parallel import DistributedDataParallel

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.distributed import compat
from pytest_flops.engines.torch.forms import bytes_of
from pytest_flops.engines.torch.recording.meters import Meters
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.spec import Spec, dtype_name


class Replicated:
    """Gives each DDP that is called a reducer that only counts."""

    def __init__(self, meters: Meters) -> None:
        self._meters = meters

    def install(self, patches: Patches) -> None:
        compat.wrap_ddp_forward(patches, functools.partial(self._before_forward, patches))

    def _before_forward(
        self,
        patches: Patches,
        original: Callable[..., object],
        ddp: DistributedDataParallel,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        __tracebackhide__ = True
        if self._meters.activity.is_on and not isinstance(ddp.reducer, _Reducer):
            patches.set(ddp, "reducer", _Reducer(ddp, self._meters, patches))
            patches.set(ddp, "logger", _Idle())
            patches.set(ddp, "require_forward_param_sync", True)  # whatever the last call was
        return original(ddp, *args, **kwargs)


class _Idle:
    """Takes the calls with which DDP keeps its statistics and rebuilds its buckets."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


class _Reducer(_Idle):
    """Counts the all-reduces of a step after the first, when DDP has settled on its buckets."""

    def __init__(self, ddp: DistributedDataParallel, meters: Meters, patches: Patches) -> None:
        self._ddp = ddp
        self._meters = meters
        self._owner = meters.ownership.here().node
        self._weights = compat.replicated_weights(ddp)
        self._ready: dict[int, torch.Tensor] = {}
        self._is_expecting = False
        nbytes = sum(map(bytes_of, self._weights))
        self._buckets = meters.storages.allocations.existing(nbytes, MemoryKind.GRADIENTS)
        for weight in self._weights:
            patches.callback(weight.register_post_accumulate_grad_hook(self._on_gradient).remove)

    def prepare_for_backward(self, outputs: object) -> None:
        """DDP calls this after a forward pass, except under `no_sync`."""
        self._is_expecting, self._ready = True, {}

    def _on_gradient(self, weight: torch.Tensor) -> None:
        if not self._is_expecting:
            return
        if not self._ready:
            compat.after_backward(self._reduce)
        self._ready[id(weight)] = weight
        if self._ddp.gradient_as_bucket_view:
            weight.grad = None  # its bucket holds it from now on

    def _reduce(self) -> None:
        ddp, order = self._ddp, self._weights
        if ddp.find_unused_parameters and not ddp.static_graph:
            self._all_reduce(Spec((len(order),), "int32"))  # which weights were used
        else:
            order = list((self._ready | {id(weight): weight for weight in order}).values())
        hook = compat.communication_hook(ddp)
        is_halved = compat.halves_gradients(hook)
        if hook is not None and not is_halved:
            self._meters.tree.remark(
                "The model has a DDP communication hook, which count does not run. Its gradients "
                "are counted as plain all-reduces. To count the hook, use watch."
            )
        for bucket in compat.buckets(ddp, order):
            dtype = "float16" if is_halved else dtype_name(bucket[0].dtype)
            self._all_reduce(Spec((sum(weight.numel() for weight in bucket),), dtype))
        self._is_expecting = False

    def _all_reduce(self, bucket: Spec) -> None:
        ranks = self._ddp.process_group.size()
        self._meters.collective(self._owner, "all_reduce", bucket, bucket, ranks)

"""DDP under `count`. Its own reducer is tied to the original weights, and so cannot work there."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable

import torch
from torch.nn.parallel import DistributedDataParallel

from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.torch import activity
from pytest_flops.engines.torch.abstract.weightless import weightless
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.distributed import compat
from pytest_flops.engines.torch.distributed.exchanges import operation_of, record, record_wait
from pytest_flops.engines.torch.forms import Form, bytes_of
from pytest_flops.engines.torch.memory.allocations import Storage
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.spec import Spec, dtype_name


class Replicated:
    """Gives each DDP that is called a reducer that only counts."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def install(self, patches: PatchTable) -> None:
        patches.apply(Patch(compat.DDP_FORWARD, functools.partial(self._before_forward, patches)))

    def _before_forward(
        self,
        patches: PatchTable,
        original: Callable[..., object],
        ddp: DistributedDataParallel,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        __tracebackhide__ = True
        if not isinstance(ddp.reducer, _Reducer):
            patches.set(ddp, "reducer", _Reducer(ddp, self._context, patches))
            patches.set(ddp, "logger", _Idle())
            # DDP leaves this off after a call under `no_sync`, which must not change the count.
            patches.set(ddp, "require_forward_param_sync", True)
        return original(ddp, *args, **kwargs)


class _Idle:
    """Accepts and ignores the calls with which DDP keeps statistics and rebuilds its buckets."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


class _Reducer(_Idle):
    """Counts the all-reduces of a step after the first, when DDP has settled on its buckets.

    A bucket is sent as soon as its last gradient is there, so it overlaps the rest of the pass.
    """

    def __init__(self, ddp: DistributedDataParallel, context: Context, patches: PatchTable) -> None:
        self._ddp = ddp
        self._context = context
        self._meters = meters = context.meters
        self._owner = meters.ownership.here().node
        self._weights = compat.replicated_weights(ddp)
        self._places = {  # Each weight's gradient has its place in a bucket for the whole run.
            weight: meters.storages.allocations.existing(bytes_of(weight), MemoryKind.GRADIENTS)
            for weight in self._weights
        }
        self._is_expecting = False
        # These are the bucket that is filling for each dtype, and the buckets that have been sent.
        self._filling: dict[torch.dtype, list[torch.Tensor]] = {}
        self._sent: list[list[torch.Tensor]] = []
        self._ready: set[torch.Tensor] = set()
        # DDP regroups its buckets in the order of the gradients, unless that order may change.
        self._is_regrouped = ddp.static_graph or not ddp.find_unused_parameters
        self._fixed = [] if self._is_regrouped else compat.buckets(ddp, self._weights)[::-1]
        for weight in self._weights:
            patches.callback(weight.register_post_accumulate_grad_hook(self._on_gradient).remove)

    def prepare_for_backward(self, outputs: object) -> None:
        """DDP calls this after a forward pass, except under `no_sync`."""
        self._is_expecting, self._ready, self._filling, self._sent = True, set(), {}, []

    def _on_gradient(self, weight: torch.Tensor) -> None:
        if self._ddp.gradient_as_bucket_view and weight.grad is not None:
            weight.grad = self._in_bucket(weight.grad, self._places[weight])
        if not self._is_expecting or weight in self._ready:
            return
        if not self._ready:
            compat.after_backward(self._finish)
        self._ready.add(weight)
        if self._is_regrouped:
            self._fill(weight)
        for bucket in itertools.takewhile(self._ready.issuperset, self._fixed[len(self._sent) :]):
            self._send(bucket)

    def _in_bucket(self, gradient: torch.Tensor, place: Storage) -> torch.Tensor:
        """Returns the gradient as a view of its bucket, so that its own memory is freed."""
        place.is_derived = True
        if not self._context.settings.executes:
            return weightless(Form.of(gradient), place)
        with activity.paused():
            view = gradient.clone()
        self._meters.storages.real.bind(view, place)
        return view

    def _fill(self, weight: torch.Tensor) -> None:
        bucket = self._filling.setdefault(weight.dtype, [])
        bucket.append(weight)
        limits = compat.bucket_limits(self._ddp)
        earlier = sum(sent[0].dtype == weight.dtype for sent in self._sent)
        if sum(self._places[one].nbytes for one in bucket) >= limits[min(earlier, len(limits) - 1)]:
            self._send(self._filling.pop(weight.dtype))

    def _send(self, bucket: list[torch.Tensor]) -> None:
        is_halved = compat.halves_gradients(compat.communication_hook(self._ddp))
        dtype = "float16" if is_halved else dtype_name(bucket[0].dtype)
        spec = Spec((sum(weight.numel() for weight in bucket),), dtype)
        self._sent.append(bucket)
        self._all_reduce(spec, [self._places[weight] for weight in bucket])

    def _all_reduce(self, spec: Spec, places: list[Storage]) -> None:
        frame = dataclasses.replace(self._meters.ownership.here(), node=self._owner)
        operation = operation_of("all_reduce", [spec], [spec], self._ddp.process_group)
        # A call without reads follows all that the main stream has done, such as filling a bucket.
        record(self._meters, operation, frame, (), places, is_async=True)

    def _finish(self) -> None:
        """Sends what is left when the backward pass ends, and waits for every bucket."""
        for weight in self._weights if self._is_regrouped else ():
            if weight not in self._ready:
                self._fill(weight)
        for bucket in [*self._filling.values(), *self._fixed[len(self._sent) :]]:
            self._send(bucket)
        if not self._is_regrouped:  # The ranks tell each other which weights they have used.
            self._all_reduce(Spec((len(self._weights),), "int32"), [])
        record_wait(self._meters, self._places.values())
        hook = compat.communication_hook(self._ddp)
        if hook is not None and not compat.halves_gradients(hook):
            self._meters.tree.remark(
                "The model has a DDP communication hook, which count does not run. Its gradients "
                "are counted as plain all-reduces. To count the hook, use watch."
            )
        self._is_expecting = False

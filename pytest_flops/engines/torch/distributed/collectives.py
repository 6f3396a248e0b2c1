"""Counting collectives, and deciding whether they really communicate."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from pytest_flops.common import nest
from pytest_flops.engines.shared import activity
from pytest_flops.engines.shared.patch_table import PatchTable
from pytest_flops.engines.torch.abstract.values import is_abstract
from pytest_flops.engines.torch.compat import is_accumulating, schema_of
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.distributed import compat, exchanges
from pytest_flops.engines.torch.distributed.exchanges import SIGNATURES, Exchange, Signature
from pytest_flops.engines.torch.forms import spec_of, tensors_in
from pytest_flops.engines.torch.intercept.mode import Args, CountingMode, Handler, Kwargs
from pytest_flops.engines.torch.memory.allocations import Storage
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.engines.torch.recording.operators import OperatorMeter, any_derived
from pytest_flops.engines.torch.rules.operators import Operator
from pytest_flops.model.peak import MemoryKind

# The operators of these namespaces only allocate, copy and call the operators of `c10d`.
_MADE_OF_OTHERS = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp")
_WITHOUT_DATA = ("c10d::barrier", "c10d::monitored_barrier_", "c10d::check_for_nan")
# In these collectives, one rank may know the values that it sends while another has only an empty
# buffer.
_ONE_SIDED = ("broadcast", "permute")


class Collectives:
    """Takes over the operators of `torch.distributed` from the dispatch mode."""

    def __init__(self, context: Context, mode: CountingMode) -> None:
        self._context = context
        self._mode = mode
        self._settings = context.settings
        self._storages = context.meters.storages
        self._meter = OperatorMeter(context.meters, context.masks)
        # These are the results of each asynchronous collective that nobody has waited for yet.
        self._under_way: dict[dist.Work | None, weakref.WeakSet[Storage]] = {}

    def install(self, patches: PatchTable) -> None:
        compat.wrap_waits(patches, patches.guarded(self._wait))

    def _wait(
        self, original: Callable[..., bool], work: dist.Work, /, *args: object, **kwargs: object
    ) -> bool:
        if results := self._under_way.pop(work if work in self._under_way else None, None):
            exchanges.record_wait(self._context.meters, list(results))
        return original(work, *args, **kwargs)

    def handler_of(self, operator: Operator) -> Handler | None:
        if operator.func.namespace in _MADE_OF_OTHERS and not operator.is_composite:
            return None if compat.body_key(operator.func) is None else self._take_apart
        if operator.qualified_name in _WITHOUT_DATA:
            return self._synchronize
        signature = SIGNATURES.get(operator.qualified_name)
        return None if signature is None else functools.partial(self._exchange, signature)

    def _take_apart(self, operator: Operator, frame: Frame, args: Args, kwargs: Kwargs) -> object:
        __tracebackhide__ = True
        if operator.qualified_name == "_c10d_functional::wait_tensor":
            exchanges.record_wait(self._context.meters, self._storages.under(args))
        with self._mode:
            result = compat.run_body(operator.func, *args, **kwargs)
        if not self._settings.executes and operator.func.namespace != "fsdp":
            # Weightless views share no storage, so a later wait could not find the work.
            for tensor in tensors_in(result):
                compat.forget_work_on(tensor)
        return result

    def _synchronize(self, operator: Operator, frame: Frame, args: Args, kwargs: Kwargs) -> object:
        __tracebackhide__ = True
        if self._settings.executes:
            return operator.func(*args, **kwargs)
        return _finished(operator, args)

    def _exchange(
        self, signature: Signature, operator: Operator, frame: Frame, args: Args, kwargs: Kwargs
    ) -> object:
        __tracebackhide__ = True
        group = compat.process_group(next(a for a in args if isinstance(a, torch.ScriptObject)))
        exchange, is_fake = Exchange.of(signature, args), compat.is_fake(group)
        # Older versions lack this argument, and wait at once for a collective that should block.
        is_async = operator.call(args, kwargs, None, self._context.masks)["async_op"] is not False
        self._record(exchange, group, frame, is_async)
        result = self._carry_out(signature, exchange, is_fake, operator, args, kwargs)
        if is_async and result is not None:
            # Holding a real rank's work would keep its tensors alive, so all such share one entry.
            work = compat.work_in(result) if is_fake and not self._settings.is_watching else None
            results = self._storages.under(exchange.results or exchange.operands)
            self._under_way.setdefault(work, weakref.WeakSet()).update(results)
        return result

    def _carry_out(
        self,
        signature: Signature,
        exchange: Exchange,
        is_fake: bool,
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        __tracebackhide__ = True
        if not self._can_run(exchange, is_fake):
            for tensor in exchange.results:
                if not is_abstract(tensor):
                    self._context.values.mark_stale(tensor, self._is_deferred(exchange, is_fake))
            return _finished(operator, args)
        for tensor in exchange.results:
            self._context.journal.before_write(tensor, self._storages)
        if is_fake and not any(map(is_abstract, exchange.operands + exchange.results)):
            exchange.echo()
        if is_fake and self._settings.is_watching and exchange.kind == "all_reduce":
            # DDP takes its gradients from the work's future, which fake ranks leave empty.
            return _finished(operator, args, exchange.results)
        if is_fake or self._settings.is_watching or exchange.kind == "permute":
            return operator.func(*args, **kwargs)
        _run_on_copies(operator, args, kwargs, signature)
        return _finished(operator, args)

    def _record(
        self, exchange: Exchange, group: dist.ProcessGroup, frame: Frame, is_async: bool
    ) -> None:
        reads = self._meter.read(exchange.operands, frame)
        writes = self._storages.under(exchange.results)
        for storage in writes:
            storage.is_derived |= any_derived(reads) or not reads
        if exchange.kind == "all_reduce" and is_accumulating():  # This is one of DDP's buckets.
            self._storages.classify(exchange.results, MemoryKind.GRADIENTS)
        operands, results = (
            list(map(spec_of, one)) for one in (exchange.operands, exchange.results)
        )
        operation = exchanges.operation_of(exchange.kind, operands, results, group)
        exchanges.record(self._context.meters, operation, frame, reads, writes, is_async)

    def _can_run(self, exchange: Exchange, is_fake: bool) -> bool:
        """Every real rank must decide this in the same way, or some would wait for ever."""
        planner = self._context.planner
        if planner is None:
            return True
        if not is_fake and exchange.kind in _ONE_SIDED:
            return False
        is_unknown = any(map(planner.unknown, exchange.operands))
        return not is_unknown and not any(map(is_abstract, exchange.results))

    def _is_deferred(self, exchange: Exchange, is_fake: bool) -> bool:
        """Returns whether the results would be known if larger tensors were computed."""
        forms = filter(None, map(self._context.values.form_of, exchange.operands))
        is_weight = any(isinstance(tensor, torch.nn.Parameter) for tensor in exchange.operands)
        is_possible = is_fake or exchange.kind not in _ONE_SIDED
        return is_possible and not is_weight and all(form.deferred for form in forms)


def _finished(operator: Operator, args: Args, results: list[torch.Tensor] | None = None) -> object:
    """Returns what the operator would: nothing, its work, or its results and its work."""
    count = len(schema_of(operator.func).returns)
    if not count:
        return None
    work = compat.finished_work(results)
    return work if count == 1 else (args[0], work)


def _run_on_copies(operator: Operator, args: Args, kwargs: Kwargs, signature: Signature) -> None:
    """A back end's thread releases its tensors at a random time, so it gets only copies."""
    __tracebackhide__ = True
    copies = [nest.mapped(torch.clone, arg, torch.Tensor) for arg in args[:2]]
    result = operator.func(*copies, *args[2:], **kwargs)
    with activity.running(None):
        compat.work_in(result).wait()
    if signature.writes is not None:
        written = tensors_in(args[signature.writes]), tensors_in(copies[signature.writes])
        for tensor, copy in zip(*written, strict=True):
            tensor.copy_(copy)

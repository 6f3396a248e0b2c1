"""Putting together the parts that follow one pass over a model."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

import torch

from pytest_flops.costs.registry import Rules
from pytest_flops.engines.shared.patch_table import PatchTable
from pytest_flops.engines.torch import activity, compiled, cuda, kernels
from pytest_flops.engines.torch.abstract.masks import Masks
from pytest_flops.engines.torch.abstract.planner import Planner
from pytest_flops.engines.torch.abstract.sampling import Sampler
from pytest_flops.engines.torch.abstract.stand_in import StandIns
from pytest_flops.engines.torch.abstract.values import Values
from pytest_flops.engines.torch.activity import Activity
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.declared.calls import Declared
from pytest_flops.engines.torch.declared.functions import DeclaredFunction
from pytest_flops.engines.torch.distributed import interceptor as distributed
from pytest_flops.engines.torch.intercept.backward import BackwardPasses
from pytest_flops.engines.torch.intercept.composites import Composites
from pytest_flops.engines.torch.intercept.mode import CountingMode
from pytest_flops.engines.torch.intercept.modules import ModuleCalls
from pytest_flops.engines.torch.intercept.optimizers import Optimizers
from pytest_flops.engines.torch.intercept.wiring import Wiring
from pytest_flops.engines.torch.isolation import process
from pytest_flops.engines.torch.isolation.caches import CachedTable
from pytest_flops.engines.torch.isolation.journal import Journal
from pytest_flops.engines.torch.isolation.substitutes import Substitutes
from pytest_flops.engines.torch.memory.allocations import Allocations
from pytest_flops.engines.torch.memory.storages import Storages
from pytest_flops.engines.torch.module_tree import ModuleTree
from pytest_flops.engines.torch.outside.escapes import Escapes
from pytest_flops.engines.torch.outside.logged_numbers import LoggedNumbers
from pytest_flops.engines.torch.outside.native import NativeCode
from pytest_flops.engines.torch.outside.readers import Readers
from pytest_flops.engines.torch.ownership import Ownership
from pytest_flops.engines.torch.recording.fused import FusedCalls
from pytest_flops.engines.torch.recording.meters import Meters
from pytest_flops.engines.torch.recording.recorder import Recorder
from pytest_flops.engines.torch.settings import Settings
from pytest_flops.meters.measure import measure
from pytest_flops.model.operation import Phase
from pytest_flops.model.trace import Trace
from pytest_flops.model.tree import Tree


class Run:
    """One pass over a model. It only wires the parts together, and none of them knows it."""

    def __init__(self, model: object, settings: Settings) -> None:
        self._model = model
        training = getattr(model, "training", None) if isinstance(model, torch.nn.Module) else None
        self.tree = Tree(
            "torch", settings.options.named_device, executed=settings.executes, training=training
        )
        self.trace = Trace(self.tree)
        self._leaves: list[torch.Tensor] = []
        self.cached_tables: list[CachedTable] = []  # The pass has used these function caches.
        self.context = self._context(settings)
        self.modules = ModuleTree(self.tree, self.context.meters.storages)
        self.escapes = Escapes(self.context, self.modules.modules)

    def _context(self, settings: Settings) -> Context:
        trace, journal, leaves = self.trace, Journal(not settings.is_watching), self._leaves

        def on_gradient(leaf: torch.Tensor) -> None:
            journal.before_gradient(leaf)
            leaves.append(leaf)

        phase = Phase.BACKWARD if settings.is_step else Phase.FORWARD
        ownership = Ownership(self.tree.root, phase, on_gradient)
        recorder = Recorder(trace)
        storages = Storages(Allocations(trace, ownership.here))
        fused = FusedCalls(ownership, recorder, storages)
        meters = Meters(self.tree, Activity(), ownership, recorder, storages, fused)
        values, limits = Values(settings, ownership, storages), settings.limits
        return Context(
            settings,
            Rules(settings.options.costs, self._model),
            meters,
            values,
            Masks(settings, meters, values),
            StandIns(meters, values),
            journal,
            Substitutes(settings, storages, values),
            None if limits is None else Planner(values, storages, limits, settings.options.device),
            Sampler(meters, values) if settings.samples else None,
        )

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """The meters see what the block does. The caller holds the lock on patches."""
        context = self.context
        declared = Declared(context)
        composites = Composites(context, declared)
        mode = CountingMode(context, declared, composites, self.escapes)
        functions = context.rules.classes(torch.autograd.Function)
        with PatchTable(context.meters.activity, activity.paused) as patches:
            process.run_eagerly(patches)
            Readers(context, self.escapes).install(patches)
            LoggedNumbers(context).install(patches)
            composites.install(patches)
            BackwardPasses(context, self._leaves).install(patches)
            Optimizers(context).install(patches)
            ModuleCalls(context, declared, self.modules, self._model).install(patches)
            declared.install(patches)
            for rule in functions:
                DeclaredFunction(context, declared, rule).install(patches)
            NativeCode(context, self.escapes, self.modules.modules, self._model).install(patches)
            wiring = Wiring(self._model, context, self.modules, declared, composites, mode, patches)
            for feature in (kernels, distributed, cuda, compiled):
                feature.install(wiring)
            with context.meters.activity.turned(on=True), mode:
                yield
        self.modules.record_lazy_weights()
        self._end_step()

    def _end_step(self) -> None:
        """Free what only garbage or a cache of PyTorch holds, so that it is not seen as a leak."""
        allocations = self.context.meters.storages.allocations
        if self.tree.device is not None and allocations.survivors:
            torch.clear_autocast_cache()
            gc.collect(1)  # The collector was off, so all that the step made is still young.
        allocations.close()

    def close(self) -> Tree:
        self.context.meters.storages.real.close()
        tree = measure(self.trace)
        # The parts of a run refer to each other, so only the slower collector would free these.
        self.trace.events.clear()
        return tree

"""Putting together the parts that follow one pass over a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from pytest_flops.costs.registry import Rules
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.abstract.masks import Masks
from pytest_flops.engines.torch.abstract.planner import Planner
from pytest_flops.engines.torch.abstract.sampling import Sampler
from pytest_flops.engines.torch.abstract.stand_in import StandIns
from pytest_flops.engines.torch.abstract.values import Values
from pytest_flops.engines.torch.activity import Activity
from pytest_flops.engines.torch.distributed.interceptor import Distributed
from pytest_flops.engines.torch.intercept.backward import BackwardPasses
from pytest_flops.engines.torch.intercept.checkpoint_policies import CheckpointPolicies
from pytest_flops.engines.torch.intercept.composites import Composites
from pytest_flops.engines.torch.intercept.context import Context
from pytest_flops.engines.torch.intercept.cuda import Cuda
from pytest_flops.engines.torch.intercept.declared_calls import Declared
from pytest_flops.engines.torch.intercept.escapes import Escapes
from pytest_flops.engines.torch.intercept.functions import DeclaredFunction
from pytest_flops.engines.torch.intercept.higher_order import HigherOrder
from pytest_flops.engines.torch.intercept.missing_gpu import MissingGpu
from pytest_flops.engines.torch.intercept.mode import CountingMode
from pytest_flops.engines.torch.intercept.modules import ModuleCalls
from pytest_flops.engines.torch.intercept.native import NativeCode
from pytest_flops.engines.torch.intercept.optimizers import Optimizers
from pytest_flops.engines.torch.intercept.readers import Readers
from pytest_flops.engines.torch.intercept.triton import Triton
from pytest_flops.engines.torch.isolation import process
from pytest_flops.engines.torch.isolation.journal import Journal
from pytest_flops.engines.torch.isolation.substitutes import Substitutes
from pytest_flops.engines.torch.meters.activations import Activations
from pytest_flops.engines.torch.meters.bundle import Meters
from pytest_flops.engines.torch.meters.fused import FusedCalls
from pytest_flops.engines.torch.meters.recorder import Recorder
from pytest_flops.engines.torch.meters.storages import Storages
from pytest_flops.engines.torch.module_tree import ModuleTree
from pytest_flops.engines.torch.ownership import Ownership
from pytest_flops.engines.torch.settings import Settings
from pytest_flops.meters.stream import Stream
from pytest_flops.model.operation import Phase
from pytest_flops.model.tree import Tree


class Run:
    """One pass over a model. It only wires the parts together, and none of them knows it."""

    def __init__(self, model: object, settings: Settings) -> None:
        self._model = model
        training = getattr(model, "training", None) if isinstance(model, torch.nn.Module) else None
        self.tree = Tree("torch", executed=settings.executes, training=training)
        self._stream = Stream(self.tree)
        self._leaves: list[torch.Tensor] = []
        self.found_cached_table = False  # so the pass has missed the work of building it
        self.context = self._context(settings)
        self.modules = ModuleTree(self.tree, self.context.meters.storages)
        self.escapes = Escapes(self.context, self.modules.modules)

    def _context(self, settings: Settings) -> Context:
        stream, journal, leaves = self._stream, Journal(not settings.is_watching), self._leaves

        def on_gradient(leaf: torch.Tensor) -> None:
            journal.before_gradient(leaf)
            leaves.append(leaf)

        phase = Phase.BACKWARD if settings.is_step else Phase.FORWARD
        ownership = Ownership(self.tree.root, phase, on_gradient)
        recorder, activations = Recorder(stream), Activations(stream)
        storages = Storages(stream.memory, ownership.here)
        fused = FusedCalls(ownership, recorder, storages, activations)
        meters = Meters(self.tree, Activity(), ownership, recorder, storages, activations, fused)
        values = Values(settings, ownership, storages)
        return Context(
            settings,
            Rules(settings.options.costs, self._model),
            meters,
            values,
            Masks(settings, meters, values),
            StandIns(meters, values),
            journal,
            Substitutes(settings, storages, values),
            None if settings.limits is None else Planner(values, storages, settings.limits),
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
        with Patches() as patches:
            process.run_eagerly(patches)
            for interceptor in (
                Readers(context, self.escapes),
                self.escapes,
                Triton(context, declared),
                composites,
                HigherOrder(context),
                CheckpointPolicies(context.meters.activity),
                BackwardPasses(context, self._leaves),
                Optimizers(context),
                ModuleCalls(context, declared, self.modules, self._model),
                Distributed(context, mode, self.modules),
                declared,
                *(DeclaredFunction(context, declared, rule) for rule in functions),
                NativeCode(context, self.escapes, self.modules.modules, self._model),
                Cuda(context) if context.settings.options.device == "cuda" else MissingGpu(context),
            ):
                interceptor.install(patches)
            with context.meters.activity.switched_on(), mode:
                yield
        self.modules.record_lazy_weights()

    def close(self) -> Tree:
        self.context.meters.activations.close()
        self.context.meters.storages.close()
        return self._stream.close()

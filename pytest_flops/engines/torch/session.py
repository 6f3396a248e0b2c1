"""One pass over a model: everything that is switched on for it, and off again."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from pytest_flops.costs.registry import Rules
from pytest_flops.engines.shared import patching, randomness
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import active, compat, composites, higher_order, values
from pytest_flops.engines.torch.declared import Declared
from pytest_flops.engines.torch.inputs import Inputs
from pytest_flops.engines.torch.journal import Journal
from pytest_flops.engines.torch.ledger import Ledger
from pytest_flops.engines.torch.mode import CountingMode
from pytest_flops.engines.torch.modules import Modules
from pytest_flops.engines.torch.planner import Planner
from pytest_flops.engines.torch.weightless import CPU, real_device
from pytest_flops.model.operation import Phase
from pytest_flops.model.options import Options
from pytest_flops.model.tree import Tree, Uncounted

# Bytes up to which a tensor that needs no weights is really computed. A count starts with the
# first, and moves on when the model reads a tensor that was skipped.
USUAL_LIMIT, RAISED_LIMIT, NO_LIMIT = 1 << 25, 1 << 31, math.inf

_sessions: list[Session] = []


class Session:
    def __init__(
        self,
        root: torch.nn.Module | None,
        options: Options,
        limit: float,
        is_watching: bool = False,
    ) -> None:
        self.options = options
        self.is_watching = is_watching
        self.executes = limit == NO_LIMIT
        self.can_hold_more = limit == USUAL_LIMIT
        self.padded_length = 0  # of the batch that the transformer fast path last unpadded
        self.is_aside = False
        self.counted_masks: collections.deque[Any] = collections.deque(maxlen=2)
        weight = next(root.parameters(), None) if root is not None else None
        self.device = CPU if weight is None else real_device(weight.device)

        tree = Tree(
            "torch", executed=self.executes, training=root.training if root is not None else None
        )
        self.journal = None if is_watching else Journal()
        self.ledger = Ledger(tree, self.journal, Phase.BACKWARD if is_watching else Phase.FORWARD)
        self.values = values.Values(self.ledger)
        self.inputs = Inputs(options, limit, self.device)
        self.declared = Declared(self, Rules(options.costs, root))
        self.modules = Modules(self, root)
        self.planner = None if self.executes else Planner(self.values, int(limit))
        self._mode = CountingMode(self, self.planner)

    @property
    def has_placeholders(self) -> bool:
        return self.inputs.has_specs or not self.executes

    def adopt(self, model: Any) -> None:
        if not self.is_watching:
            self.inputs.adopt(model)

    def on_second_derivative(self) -> None:
        """Of a call that was not run, and whose first derivative is therefore made up."""
        frame = self.ledger.here()
        if frame.region is not None and frame.region.if_unknown is None:
            self.values.require(f"a second derivative of {frame.region.op}")
        if frame.region is not None:
            reason = "its declared cost does not cover a second derivative"
            self.ledger.tree.cannot_count(Uncounted(frame.region.op, frame.node.path, reason))

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For `setup` and `loss`: as weightless as the model, but no part of its count."""
        self.is_aside = True
        try:
            with self.ledger.changed(muted=True):
                yield
        finally:
            self.is_aside = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with active.running(None), compat.modes_paused():
            yield

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Whatever the block does to the model, its arguments or the random state is undone."""
        assert self.journal is not None
        with patching.LOCK, self.paused(), Patches() as stack:
            if self.can_hold_more:  # so no real tensor is large
                stack.enter_context(patching.collector_paused())
            stack.enter_context(randomness.seeded())
            stack.enter_context(_seeded(self.device))
            stack.callback(self.inputs.restore)
            stack.callback(self.journal.undo)
            # The fast paths hide the children's calls, and only real tensors can take them.
            fast_path = torch.backends.mha
            stack.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
            fast_path.set_fastpath_enabled(False)
            if torch.get_default_device().type == "meta":
                stack.enter_context(CPU)
            stack.callback(torch.clear_autocast_cache)
            yield

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with patching.LOCK, Patches() as patches:
            if not _sessions:  # a cost rule's count shares these with the count that asked it
                patches.enter_context(torch.compiler.set_stance("force_eager"))
                values.guard_plain_tensors(patches)
                composites.install(patches)
                higher_order.install(patches)
                compat.wrap_recomputation(patches, _as_recomputation)
            _sessions.append(self)
            patches.callback(_sessions.pop)
            patches.enter_context(torch.autograd.set_multithreading_enabled(False))
            patches.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
            self.modules.install(patches)
            self.declared.install(patches)
            with active.running(self), self._mode:
                yield
            self.modules.record_weights()


def _as_recomputation(function: Any) -> Any:
    session = active.local.session
    return function if session is None else session.ledger.as_recomputation(function)


@contextlib.contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    # Not torch.manual_seed, which would also seed accelerators that we have not saved.
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.extend(torch.cuda.default_generators)
    with contextlib.ExitStack() as stack:
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(randomness.SEED)
        yield

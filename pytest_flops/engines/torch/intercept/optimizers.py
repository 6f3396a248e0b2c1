"""Following optimizers, wherever the counted code has them from."""

from __future__ import annotations

from collections.abc import Callable

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import activity
from pytest_flops.engines.torch.context import Context
from pytest_flops.model.peak import MemoryKind


class Optimizers:
    """Marks their state as such. In a count, they work on the substitutes of their weights."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._meters = context.meters

    def install(self, patches: Patches) -> None:
        patches.callback(register_optimizer_step_post_hook(self._after_step).remove)
        if not self._context.settings.is_watching:
            patches.callback(register_optimizer_step_pre_hook(self._adopt).remove)
            patches.wrap(Optimizer, "zero_grad", self._zero_grad)

    def _adopt(self, optimizer: Optimizer, *arguments: object) -> None:
        if self._meters.activity.is_on:
            with activity.paused():
                self._context.substitutes.adopt(optimizer, ())

    def _zero_grad(
        self, original: Callable[..., None], optimizer: Optimizer, /, *args: bool, **kwargs: bool
    ) -> None:
        self._adopt(optimizer)
        original(optimizer, *args, **kwargs)

    def _after_step(self, optimizer: Optimizer, *arguments: object) -> None:
        if self._meters.activity.is_on:
            state = list(optimizer.state.values())
            self._meters.storages.classify(state, MemoryKind.OPTIMIZER_STATE)
            settings = self._context.settings
            if settings.options.step and not settings.is_block:  # a step after the first
                self._meters.storages.allocations.predate(self._meters.storages.under(state))

"""Following optimizers, wherever the counted code has them from.

The model works on substitutes of its weights, so those get the gradients. An optimizer, a list or
a hook that still refers to the original weights would find no gradient, and silently do nothing.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Parameter
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.torch import activity, compat
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.model.operation import Phase
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.trace import Free

_ROW = "optimizer"
_GRAD: Any = torch.Tensor.grad
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Optimizers:
    """Gives optimizers the substitutes and a row of their own, and marks their state as such."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._meters = context.meters
        self._made_here: set[int] = set()  # These optimizers are the step's own, by identity.
        self._steps: list[contextlib.ExitStack] = []  # One optimizer may step another.
        # A step that is counted stands for any step of a training run, and so not for the first.
        self._is_steady = context.settings.options.step and not context.settings.is_block

    def install(self, patches: PatchTable) -> None:
        settings = self._context.settings
        patches.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.callback(register_optimizer_step_post_hook(self._after_step).remove)
        if not settings.is_watching:
            patches.set(Optimizer, "param_groups", property(self._groups, self._set_groups))
        if not settings.is_step:
            return
        scaler = "torch.amp.grad_scaler:GradScaler"
        for name in ("unscale_", "step", "update"):
            patches.apply(Patch(f"{scaler}.{name}", self._in_row))
        for clip in (torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_):
            patches.intercept(clip, patches.guarded(self._in_row))
        if not settings.is_watching:
            patches.apply(
                Patch(f"{scaler}.scale", self._adopting),
                Patch("torch.optim.lr_scheduler:LRScheduler.step", self._adopting),
            )
            patches.set(Parameter, "grad", property(self._grad, self._set_grad))
            self._context.substitutes.for_each_weight(self._copy_hooks)

    def _adopt(self, holder: object) -> None:
        context = self._context
        is_due = holder not in context.substitutes and id(holder) not in self._made_here
        if is_due and self._meters.activity.is_on and not context.settings.is_watching:
            with activity.paused():
                context.substitutes.adopt(holder, ())

    def _adopting(
        self, original: Callable[..., object], holder: object, /, *args: object, **kwargs: object
    ) -> object:
        """A scaler or a schedule that the step has from a closure must be put back too."""
        self._adopt(holder)
        return original(holder, *args, **kwargs)

    def _groups(self, optimizer: Optimizer) -> object:
        """Whatever uses an optimizer's weights reads this first, such as a `GradScaler`."""
        if "param_groups" not in vars(optimizer):
            raise AttributeError("param_groups")
        self._adopt(optimizer)
        return vars(optimizer)["param_groups"]

    def _set_groups(self, optimizer: Optimizer, groups: object) -> None:
        if not hasattr(optimizer, "param_groups"):
            self._made_here.add(id(optimizer))
        vars(optimizer)["param_groups"] = groups

    def _twin_of(self, weight: torch.Tensor) -> torch.Tensor:
        return self._context.substitutes.twin_of(weight) if self._meters.activity.is_on else weight

    def _grad(self, weight: torch.Tensor) -> object:
        """A step may clip or update weights from a list that was made before the count."""
        return _GRAD.__get__(self._twin_of(weight))

    def _set_grad(self, weight: torch.Tensor, gradient: object) -> None:
        _GRAD.__set__(self._twin_of(weight), gradient)

    def _copy_hooks(self, original: torch.Tensor, twin: torch.Tensor) -> None:
        for hook in compat.gradient_hooks(original):
            twin.register_post_accumulate_grad_hook(
                functools.partial(self._run_hook, hook, original)
            )

    def _run_hook(
        self, hook: Callable[[torch.Tensor], None], original: torch.Tensor, twin: torch.Tensor
    ) -> None:
        """A hook usually finds its optimizer in a table, by the weight or by the weight's id."""
        __tracebackhide__ = True
        tables = [getattr(hook, "__self__", None), *getattr(hook, "args", ())]
        if inspect.isfunction(hook):
            tables += [cell.cell_contents for cell in hook.__closure__ or ()]
            tables += map(hook.__globals__.get, hook.__code__.co_names)
        keys = (key for table in tables if type(table) is dict for key in table)
        is_key = any(key is original or (type(key) is int and key == id(original)) for key in keys)
        is_adopted = any(table in self._context.substitutes for table in tables)
        # Only an original that is a plain parameter hands out its substitute's gradient.
        is_swapped = not is_key and (is_adopted or type(original) is not Parameter)
        with self._row():
            hook(twin if is_swapped else original)

    def _in_row(
        self, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """Clipping and unscaling follow from the gradients, so they are the optimizer's work."""
        __tracebackhide__ = True
        with self._row():
            return original(*args, **kwargs)

    @contextlib.contextmanager
    def _row(self) -> Iterator[None]:
        ownership = self._meters.ownership
        frame = ownership.here()
        if frame.aside or frame.region is not None or not self._context.settings.is_step:
            yield
            return
        # A gradient hook runs where autograd's own work is muted, and in the backward pass.
        with ownership.changed(node=self._meters.tree.node(_ROW), phase=Phase.FORWARD, muted=False):
            yield

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        __tracebackhide__ = True
        if not self._meters.activity.is_on:
            return None
        outside, is_outermost = self._meters.ownership.here(), not self._steps
        self._steps.append(contextlib.ExitStack())
        self._steps[-1].enter_context(self._row())
        self._adopt(optimizer)
        self._mark_state(optimizer)
        if not is_outermost or outside.aside or not self._context.settings.is_step:
            return None
        row = self._meters.ownership.here().node
        if row is not outside.node or row.path == _ROW:
            row.kind, row.calls = row.kind or type(optimizer).__name__, row.calls + 1
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._on_gradients(optimizer, args, kwargs)
            return None

        def with_closure(new: Callable[[], object]) -> _Arguments:
            return (
                ((args[0], new, *args[2:]), kwargs)
                if args[1:]
                else (args, {**kwargs, "closure": new})
            )

        def followed() -> object:
            loss = self._outside_row(outside, closure)
            self._on_gradients(optimizer, *with_closure(lambda: loss))
            return loss

        return with_closure(followed)

    def _outside_row(self, frame: Frame, closure: Callable[[], object]) -> object:
        __tracebackhide__ = True
        with self._meters.ownership.changed(node=frame.node, phase=frame.phase):
            return closure()

    def _on_gradients(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """A first step fills its state and skips some arithmetic, so it is taken uncounted."""
        __tracebackhide__ = True
        meters = self._meters
        gradients = {one: one.grad for one in _weights_of(optimizer) if one.grad is not None}
        meters.storages.classify(list(gradients.values()), MemoryKind.GRADIENTS)
        if not gradients:
            meters.tree.remark(
                f"{type(optimizer).__name__}.step() found no gradient on any of its weights, so it "
                "did no work and has no state. Make the optimizer from the weights that the model "
                "trains, after any sharding, and step it after the backward pass."
            )
        if not self._is_steady or any(map(optimizer.state.get, gradients)) or not gradients:
            return
        meters.storages.allocations.end_fused_gradient(meters.ownership.here())
        trace = meters.recorder.trace
        known, start = len(trace.given), len(trace.events)
        with meters.ownership.changed(muted=True, hidden=True, aside=True):
            type(optimizer).step(*args, **kwargs)
        # A constant such as `torch.tensor(1.0)` is taken for memory that was there all along.
        freed = {event.block for event in trace.events[start:] if isinstance(event, Free)}
        for block in freed.intersection(trace.given[known:]):
            block.nbytes = 0
        meters.storages.allocations.reveal_as_inputs()
        self._mark_state(optimizer)
        for weight, gradient in gradients.items():
            weight.grad = gradient  # Some optimizers drop the gradients that they have used.

    def _after_step(self, optimizer: Optimizer, *arguments: object) -> None:
        if self._meters.activity.is_on:
            self._steps.pop().close()
            self._mark_state(optimizer)

    def _mark_state(self, optimizer: Optimizer) -> None:
        storages = self._meters.storages
        storages.classify(list(optimizer.state.values()), MemoryKind.OPTIMIZER_STATE)
        for weight, state in optimizer.state.items():
            if any(storage.is_on_host for storage in storages.under(weight)):
                for storage in storages.under(state):  # An offloaded weight's state lies beside it.
                    storage.is_on_host = True
                    if storage.block is not None:
                        storage.block.is_on_host = True


def _weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]

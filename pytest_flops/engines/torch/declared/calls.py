"""Calls of modules, operators and plain functions that have a declared cost."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from pytest_flops.common import nest
from pytest_flops.common.errors import FlopsError
from pytest_flops.costs.cost import Cost, saved_bytes
from pytest_flops.costs.registry import Rule
from pytest_flops.engines.shared.patch_table import PatchTable
from pytest_flops.engines.torch import activity
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.forms import Form, tensors_in
from pytest_flops.engines.torch.isolation.substitutes import dtype_of
from pytest_flops.engines.torch.ownership import makes_node
from pytest_flops.engines.torch.rules.registry import Fused, Saved
from pytest_flops.model.spec import Spec, describe


class Answer(NamedTuple):
    """What a rule said of one call."""

    cost: Cost
    forms: object  # These are the Forms of the outputs, or None if the call has to run.
    saved: Saved | None  # This is None if the call runs, and so shows what it saves.


class Declared:
    """Asks the user's rules, and charges what they say in place of the call."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._meters = context.meters
        self.operators = context.rules.operators()
        self._running: list[Rule] = []

    def install(self, patches: PatchTable) -> None:
        patches.enter_context(self._context.rules.in_force())
        for rule in self._context.rules.functions():
            patches.intercept(
                rule.target, patches.guarded(functools.partial(self._on_function, rule))
            )

    def for_operator(self, name: str) -> Rule | None:
        """Return an operator's rule, except while the operator's own code runs under it."""
        rule = self.operators.get(name)
        return None if rule in self._running else rule

    def _on_function(
        self, rule: Rule, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        return self.call(rule, original, args, kwargs)

    def ask(
        self,
        rule: Rule,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        module: torch.nn.Module | None = None,
        may_need_gradient: bool = False,
    ) -> Answer:
        __tracebackhide__ = True
        tensors: dict[int, tuple[Spec, torch.Tensor]] = {}

        def described(tensor: torch.Tensor) -> Spec:
            spec = describe(tensor)
            tensors[id(spec)] = spec, tensor
            return spec

        specs, keyword_specs = nest.mapped(described, (tuple(args), kwargs), torch.Tensor)
        path = self._meters.ownership.here().node.path
        with activity.paused(), torch.inference_mode(False), torch.enable_grad():
            specs = specs if module is None else (module, *specs)
            cost = rule.cost(specs, keyword_specs, self._meters.tree, path)
        operands = {key: tensor for key, (_, tensor) in tensors.items()}
        saved = _declared_saves(cost, operands)
        if cost.outputs is None or self._context.settings.is_watching:
            return Answer(cost, None, saved)
        if saved is None:
            saved = Saved(list(operands.values()))
            if may_need_gradient and self._context.settings.options.backward:
                self._meters.tree.remark(rule.assumed_saves())
        devices = (tensor.device for tensor in operands.values())
        to_form = functools.partial(_form, rule, next(devices, self._context.settings.device))
        return Answer(cost, nest.mapped(to_form, cost.outputs, Spec), saved)

    def call(
        self,
        rule: Rule,
        run: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        module: torch.nn.Module | None = None,
    ) -> object:
        """Charge what the rule declares, in place of `run(*args, **kwargs)`."""
        __tracebackhide__ = True
        operands = tensors_in([args, kwargs, [] if module is None else list(module.parameters())])
        cost, forms, saved = self.ask(rule, args, kwargs, module, makes_node(operands))
        backward = None if cost.backward is None else cost.backward.work
        if forms is None:
            action = functools.partial(run, *args, **kwargs)
        else:
            action = functools.partial(self._context.stand_ins.call, forms, operands)
        unknown = rule.missing_backward(self._meters.ownership.here().node.path)
        self._running.append(rule)
        try:
            fused = Fused(cost.work, operands, lambda *needs: backward, saved)
            return self._meters.fused.run(rule.op, fused, operands, action, unknown)
        finally:
            self._running.pop()


def _declared_saves(cost: Cost, operands: Mapping[int, torch.Tensor]) -> Saved | None:
    """A rule names an argument or an output by returning the very spec that stands for it."""
    items = cost.saved()
    if items is None:
        return None
    results = {id(spec): index for index, spec in enumerate(nest.leaves(cost.outputs, Spec))}
    return Saved(
        [operands[id(item)] for item in items if id(item) in operands],
        [results[id(item)] for item in items if id(item) in results.keys() - operands.keys()],
        sum(saved_bytes(item) for item in items if id(item) not in operands.keys() | results),
    )


def _form(rule: Rule, device: torch.device, output: Spec) -> Form:
    try:
        return Form.dense(output.shape, dtype_of(output), device)
    except FlopsError as error:
        raise FlopsError(f"{rule} returned outputs that cannot be used. {error}") from None

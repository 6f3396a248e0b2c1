"""Declared costs in PyTorch: of modules, operators, autograd Functions and plain functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from pytest_flops.common import nest
from pytest_flops.common.errors import FlopsError
from pytest_flops.costs.cost import Cost
from pytest_flops.costs.registry import Rule, Rules
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import active, compat, composites
from pytest_flops.engines.torch.functions import DeclaredFunction
from pytest_flops.engines.torch.inputs import dtype_of
from pytest_flops.engines.torch.rules.registry import Fused
from pytest_flops.engines.torch.stand_in import stand_in
from pytest_flops.engines.torch.weightless import Form
from pytest_flops.model.spec import Spec, describe

if TYPE_CHECKING:
    from pytest_flops.engines.torch.session import Session

_wrapped_operators: set[Any] = set()


class Declared:
    def __init__(self, session: Session, rules: Rules) -> None:
        self._session = session
        self.rules = rules
        self.operators = {name: rule for name, rule in rules.by_name().items() if "::" in name}
        self._running: list[Rule] = []

    def install(self, patches: Patches) -> None:
        patches.enter_context(self.rules.in_force())
        for rule in self.rules.classes(torch.autograd.Function):
            DeclaredFunction(self._session, rule).install(patches)
        for rule in self.rules.functions():
            patches.intercept(rule.target, functools.partial(self._on_function, rule))
        for name in self.operators:
            for op in _overloads(name):
                if op not in _wrapped_operators and not composites.handles(op):
                    _wrapped_operators.add(op)
                    patches.callback(_wrapped_operators.remove, op)
                    around = functools.partial(_on_operator, name)
                    patches.enter_context(compat.kernel_wrapped(op, around))

    def is_running(self, rule: Rule) -> bool:
        return rule in self._running

    def _on_function(self, rule: Rule, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if active.local.session is not self._session:
            return original(*args, **kwargs)
        return self.call(rule, original, args, kwargs)

    def ask(self, rule: Rule, args: Any, kwargs: Any, module: Any = None) -> tuple[Cost, Any]:
        """The declared cost, and the Forms of the outputs if the call is not to be run."""
        __tracebackhide__ = True
        session = self._session
        specs, keyword_specs = nest.mapped(describe, (tuple(args), kwargs), torch.Tensor)
        path = session.ledger.here().node.path
        with session.paused(), torch.inference_mode(False), torch.enable_grad():
            specs = specs if module is None else (module, *specs)
            cost = rule.cost(specs, keyword_specs, session.ledger.tree, path)
        if cost.outputs is None or session.is_watching:
            return cost, None
        devices = (tensor.device for tensor in nest.leaves((args, kwargs), torch.Tensor))
        to_form = functools.partial(_form, rule, next(devices, session.device))
        return cost, nest.mapped(to_form, cost.outputs, Spec)

    def call(
        self, rule: Rule, run: Callable[..., Any], args: Any, kwargs: Any, module: Any = None
    ) -> Any:
        """Charge what the rule declares, in place of `run(*args, **kwargs)`."""
        __tracebackhide__ = True
        ledger = self._session.ledger
        cost, forms = self.ask(rule, args, kwargs, module)
        backward = None if cost.backward is None else cost.backward.work
        if forms is None:
            action = functools.partial(run, *args, **kwargs)
        else:
            weights = [] if module is None else list(module.parameters())
            action = functools.partial(stand_in, forms, [args, kwargs, weights])
        unknown = rule.missing_backward(ledger.here().node.path)
        self._running.append(rule)
        try:
            fused = Fused(cost.work, (), lambda: backward)
            return ledger.run_fused(rule.op, fused, action, unknown)
        finally:
            self._running.pop()


def _form(rule: Rule, device: torch.device, output: Spec) -> Form:
    try:
        return Form.dense(output.shape, dtype_of(output), device)
    except FlopsError as error:
        raise FlopsError(f"{rule} returned outputs that cannot be used. {error}") from None


def _overloads(name: str) -> list[Any]:
    """None for an operator that is not loaded: the model cannot be using it."""
    namespace, _, rest = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), rest, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [op for op in overloads if compat.is_dispatched(op)]


def _on_operator(name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    session = active.local.session
    rule = session.declared.operators.get(name) if session else None
    if session is None or rule is None or session.declared.is_running(rule):
        return original(*args, **kwargs)
    return session.declared.call(rule, original, args, kwargs)

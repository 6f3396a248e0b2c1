"""Costs that users declare for code that cannot be seen into."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pytest_flops.common import nest
from pytest_flops.common.errors import ArgumentError, FlopsError
from pytest_flops.costs import targets
from pytest_flops.costs.cost import Cost, as_cost
from pytest_flops.model.spec import Spec
from pytest_flops.model.tree import Tree, Uncounted

_Function = TypeVar("_Function", bound=Callable[..., object])


@dataclass(frozen=True, eq=False)
class Rule:
    """A user's function from a call's arguments to its Cost, with the target that it is for."""

    target: Any  # This is a class, a name or another object, as `targets.normalized` returns it.
    function: Callable[..., object]

    @property
    def op(self) -> str:
        """The declared FLOPs have this name in a report's `ops`."""
        return targets.name_of(self.target)

    def __str__(self) -> str:
        code = getattr(self.function, "__code__", None)
        where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
        name = getattr(self.function, "__qualname__", repr(self.function))
        return f"The cost rule {name}{where} for {self.op}"

    def cost(
        self, args: Sequence[object], kwargs: Mapping[str, object], tree: Tree, module: str
    ) -> Cost:
        """Call the user's rule. If the rule counts its own target, that count ignores the rule."""
        question = _Question(self.target, args[0] if args else None, tree, module)
        token = _evaluating.set((*_evaluating.get(), question))
        try:
            result = self.function(*args, **kwargs)
        except Exception as error:
            raise FlopsError(f"{self} raised {type(error).__name__}: {error}") from error
        finally:
            _evaluating.reset(token)
        cost = as_cost(result)
        if cost is None:
            raise FlopsError(f"{self} returned {result!r}. It must return a Cost(matmul=...).")
        if cost.outputs is not None:
            self._check_outputs(cost.outputs)
        return cost

    def _check_outputs(self, outputs: object) -> None:
        specs = list(nest.leaves(outputs, Spec))
        is_nothing = isinstance(outputs, tuple | list) and not outputs
        has_named_dims = any(isinstance(dim, str) for spec in specs for dim in spec.shape)
        if has_named_dims or not (specs or is_nothing):
            raise FlopsError(
                f"{self} returned outputs={outputs!r}. Outputs are specs with numeric dims, "
                "nested as the call returns them: outputs=spec(*x.shape[:-1], 64). For a call "
                "that returns nothing, give outputs=()."
            )

    def missing_backward(self, module: str) -> Uncounted:
        reason = "a gradient flows through it, and its rule's Cost has no backward=Cost(...)"
        return Uncounted(self.op, module, reason)

    def assumed_saves(self) -> str:
        return (
            f"The cost of {self.op} does not say what the call saves for the backward pass, so "
            "activation_bytes assumes that it saves its array arguments. Declare it with "
            "Cost(saves=[...])."
        )


class _Question(NamedTuple):
    """A question records which rule is being evaluated, and for which module of which count."""

    target: object
    first_argument: object
    tree: Tree
    module: str


def hand_to_asker(uncounted: list[Uncounted]) -> bool:
    """Pass on what a count made by a rule has left out, to the count that asked the rule.

    The result is False if no rule is being evaluated.
    """
    questions = _evaluating.get()
    for item in uncounted if questions else ():
        questions[-1].tree.cannot_count(item._replace(module=questions[-1].module))
    return bool(questions)


_registered: dict[object, Rule] = {}
_in_force: contextvars.ContextVar[Mapping[object, Rule] | None] = contextvars.ContextVar(
    "flops_rules", default=None
)
_evaluating: contextvars.ContextVar[tuple[_Question, ...]] = contextvars.ContextVar(
    "flops_evaluating", default=()
)


def register_cost(target: object) -> Callable[[_Function], _Function]:
    """Declare a target's cost for every count, with a function from its arguments to a Cost.

    The target is a module class, a function or other callable, its dotted path, a torch op, an
    `autograd.Function`, a Triton kernel, a JAX primitive or a Pallas kernel's name.
    """
    target = targets.normalized(target)
    key = targets.key(target)

    def register(function: _Function) -> _Function:
        if not callable(function):
            raise ArgumentError(f"A cost rule is a function that returns a Cost, not {function!r}.")
        earlier = _registered.get(key)
        if earlier is not None and _source(earlier.function) != _source(function):
            raise ArgumentError(
                f"{earlier} is already registered. Remove one of the two, or override it for one "
                "count with .using(costs={target: rule})."
            )
        _registered[key] = Rule(target, function)
        return function

    return register


def _source(function: object) -> object:
    """Return a key that survives a redefinition, as in a notebook or a reloaded module."""
    code = getattr(function, "__code__", None)
    return (
        function if code is None else (function.__module__, code.co_qualname, code.co_firstlineno)
    )


class Rules:
    """The rules that hold for one count of `model`."""

    def __init__(self, costs: Mapping[Any, Callable[..., object]], model: object) -> None:
        # A count made by a rule inherits the rules of the count that asked it.
        self._given = dict(_in_force.get() or {})
        for target, function in costs.items():
            rule = Rule(targets.normalized(target), function)
            self._given[targets.key(rule.target)] = rule
        asking = _evaluating.get()
        self._root_is_asking = any(question.first_argument is model for question in asking)
        busy = {targets.key(asked.target) for asked in asking if not isinstance(asked.target, type)}
        self._rules = {
            key: rule for key, rule in {**_registered, **self._given}.items() if key not in busy
        }

    def __bool__(self) -> bool:
        return bool(self._rules)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        token = _in_force.set(self._given)
        try:
            yield
        finally:
            _in_force.reset(token)

    def for_module(self, cls: type, is_root: bool) -> Rule | None:
        """Return the rule of a module's class, or of the base class whose code it runs."""
        if not self._rules or (is_root and self._root_is_asking):
            return None
        for base in cls.__mro__:
            if base in self._rules:
                return self._rules[base]
            if "forward" in vars(base) or "__call__" in vars(base):
                return None
        return None

    def classes(self, base: type) -> list[Rule]:
        return [
            rule
            for target, rule in self._rules.items()
            if isinstance(target, type) and issubclass(target, base)
        ]

    def functions(self) -> list[Rule]:
        """Return the rules for callables, whose `target` can be given to `Patches.intercept`."""
        return [rule for called, rule in self._called.values() if not targets.is_kernel(called)]

    def has_rule(self, function: object) -> bool:
        return targets.key(function) in self._called

    def for_kernel(self, kernel: object) -> Rule | None:
        """Return the rule of a Triton kernel, whichever of its tuning wrappers is launched."""
        found = self._called.get(targets.key(targets.innermost_kernel(kernel)))
        return found[1] if found else None

    @functools.cached_property
    def _called(self) -> dict[object, tuple[object, Rule]]:
        """This maps each callable to its rule. If two names lead to it, the later rule holds."""
        found = {}
        for key, rule in sorted(self._rules.items(), key=lambda item: item[0] in self._given):
            if targets.is_dotted_path(key):
                if not targets.is_installed(rule.target):
                    continue  # No model can call it, and a shared conftest.py may well name it.
                called = targets.innermost_kernel(targets.resolve(rule.target))
            elif isinstance(key, type | str):
                continue
            else:
                called = rule.target
            found[targets.key(called)] = called, rule
        return found

    def primitives(self) -> dict[str, Rule]:
        """Return the rules for JAX primitives, Pallas kernels and foreign functions."""
        named = self.by_name().items()
        return {name: rule for name, rule in named if "." not in name and "::" not in name}

    def operators(self) -> dict[str, Rule]:
        """Return the rules for PyTorch's operators, by names such as "aten::mm"."""
        return {name: rule for name, rule in self.by_name().items() if "::" in name}

    def by_name(self) -> dict[str, Rule]:
        return {target: rule for target, rule in self._rules.items() if isinstance(target, str)}

"""Costs that users declare for code that cannot be seen into."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pytest_flops.common import nest
from pytest_flops.common.errors import ArgumentError, FlopsError
from pytest_flops.costs.cost import Cost, as_cost
from pytest_flops.model.spec import Spec
from pytest_flops.model.tree import Tree, Uncounted

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    target: Any
    function: Callable[..., Any]

    @property
    def op(self) -> str:
        """The name that the declared FLOPs have in `ops`."""
        return self.target.__name__ if isinstance(self.target, type) else str(self.target)

    def __str__(self) -> str:
        code = getattr(self.function, "__code__", None)
        where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
        name = getattr(self.function, "__qualname__", repr(self.function))
        return f"The cost rule {name}{where} for {self.op}"

    def cost(self, args: Any, kwargs: Mapping[str, Any], tree: Tree, module: str) -> Cost:
        """Ask the rule. It may count the target itself, which then does not come back here."""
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

    def _check_outputs(self, outputs: Any) -> None:
        specs = list(nest.leaves(outputs, Spec))
        if not specs or any(isinstance(dim, str) for spec in specs for dim in spec.shape):
            raise FlopsError(
                f"{self} returned outputs={outputs!r}. Outputs are specs with numeric dims, "
                "nested as the call returns them: outputs=spec(*x.shape[:-1], 64)."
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
    """A rule that is being asked, and where."""

    target: Any
    first_argument: Any
    tree: Tree
    module: str


def hand_to_asker(uncounted: list[Uncounted]) -> bool:
    """What a rule's own count leaves out, the count that asked the rule leaves out too."""
    questions = _evaluating.get()
    for item in uncounted if questions else ():
        questions[-1].tree.cannot_count(item._replace(module=questions[-1].module))
    return bool(questions)


_registered: dict[Any, Rule] = {}
_in_force: contextvars.ContextVar[Mapping[Any, Rule] | None] = contextvars.ContextVar(
    "flops_rules", default=None
)
_evaluating: contextvars.ContextVar[tuple[_Question, ...]] = contextvars.ContextVar(
    "flops_evaluating", default=()
)


def register_cost(target: Any) -> Callable[[_Function], _Function]:
    """Declare a target's cost for every count, with a function from its arguments to a Cost.

    The target is a module class, a torch op, an `autograd.Function`, a JAX primitive, a Pallas
    kernel's name or a function's dotted path.
    """
    key = _key(target)

    def register(function: _Function) -> _Function:
        if not callable(function):
            raise ArgumentError(f"A cost rule is a function that returns a Cost, not {function!r}.")
        earlier = _registered.get(key)
        if earlier is not None and _source(earlier.function) != _source(function):
            raise ArgumentError(
                f"{earlier} is already registered. Remove one of the two, or override it for one "
                "count with .using(costs={target: rule})."
            )
        _registered[key] = Rule(key, function)
        return function

    return register


def _source(function: Any) -> Any:
    """The same for a function that is defined again, as in a notebook or a reloaded module."""
    code = getattr(function, "__code__", None)
    return (
        function if code is None else (function.__module__, code.co_qualname, code.co_firstlineno)
    )


def _key(target: Any) -> Any:
    """Classes stand for themselves, and everything else becomes its name."""
    if isinstance(target, type) or (isinstance(target, str) and target):
        return target
    match type(target).__name__:
        case "OpOverload" | "TorchBindOpOverload" | "OpOverloadPacket":
            return "::".join(str(target).split(".")[:2])
        case "CustomOpDef":
            return repr(target).removeprefix("<CustomOpDef(").removesuffix(")>")
    if hasattr(target, "bind") and hasattr(target, "abstract_eval"):
        return target.name
    module, name = getattr(target, "__module__", ""), getattr(target, "__name__", "")
    if getattr(sys.modules.get(module), name, None) is target:
        return f"{module}.{name}"
    raise ArgumentError(
        f"A cost cannot be declared for {target!r}. The target is a module class, a torch op, an "
        "autograd.Function, a JAX primitive, a Pallas kernel's name or a function's dotted path."
    )


class Rules:
    """The rules that hold for one count of `model`."""

    def __init__(self, costs: Mapping[Any, Callable[..., Any]], model: Any) -> None:
        # A count made by a rule inherits the rules of the count that asked it.
        self._given = dict(_in_force.get() or {})
        for target, function in costs.items():
            self._given[_key(target)] = Rule(_key(target), function)
        asking = _evaluating.get()
        self._root_is_asking = any(question.first_argument is model for question in asking)
        busy = {question.target for question in asking if not isinstance(question.target, type)}
        self._rules: dict[Any, Rule] = {
            target: rule
            for target, rule in {**_registered, **self._given}.items()
            if target not in busy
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
        """The rule of a module's class, or of the base class whose code it runs."""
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
        """Rules for dotted paths."""
        return [rule for name, rule in self.by_name().items() if "." in name and "::" not in name]

    def by_name(self) -> dict[str, Rule]:
        return {target: rule for target, rule in self._rules.items() if isinstance(target, str)}

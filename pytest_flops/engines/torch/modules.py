"""Following the calls of `torch.nn.Module`s."""

from __future__ import annotations

import functools
import itertools
import threading
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from pytest_flops.common import nest
from pytest_flops.engines.shared.patching import Patches, own_methods, wrapped
from pytest_flops.engines.torch import active, compat
from pytest_flops.model.spec import Spec, describe
from pytest_flops.model.tree import Node, Uncounted, join_path

if TYPE_CHECKING:
    from pytest_flops.engines.torch.session import Session

_MOST_SPECS_KEPT = 4096


def specs_in(value: Any) -> tuple[Spec, ...]:
    tensors = nest.leaves(value, torch.Tensor)
    return tuple(map(_spec_of, itertools.islice(tensors, _MOST_SPECS_KEPT)))


def _spec_of(tensor: torch.Tensor) -> Spec:
    if tensor.is_nested:  # ragged, so only the number of sequences has a meaning
        return describe(types.SimpleNamespace(shape=(tensor.size(0),), dtype=tensor.dtype))
    return _interned(tensor.shape, tensor.dtype)


@functools.lru_cache(maxsize=1024)
def _interned(shape: torch.Size, dtype: torch.dtype) -> Spec:
    return describe(types.SimpleNamespace(shape=shape, dtype=dtype))


class _Entrance:
    """Stands in for a method, and shows only when it is looked up from outside its module.

    Models compare and inspect their own methods, and must find them unchanged.
    """

    def __init__(self, method: Any, followed: Any, is_inside: Callable[[Any], bool]) -> None:
        self._method, self._followed, self._is_inside = method, followed, is_inside

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        is_hidden = module is None or self._is_inside(module)
        return (self._method if is_hidden else self._followed).__get__(module, owner)


class Modules:
    def __init__(self, session: Session, root: torch.nn.Module | None) -> None:
        self._session = session
        self._root = root
        self._nodes: dict[int, Node] = {}
        self._weight_owners: list[tuple[Node, torch.nn.Module, bool]] = []
        self._classes: set[type] = set()
        self._thread = threading.get_ident()
        self._task = compat.graph_task()
        if root is not None:
            self._register(root, "")

    def _register(self, module: torch.nn.Module, path: str) -> None:
        node = self._nodes[id(module)] = self._session.ledger.tree.node(path)
        node.kind = _class_name(module)
        self._weight_owners.append((node, module, False))
        for name, child in compat.children_of(module):
            if id(child) in self._nodes:  # shared: it lives under its first path
                self._weight_owners.append((node, child, True))
            else:
                self._register(child, join_path(path, name) if name else path)

    def install(self, patches: Patches) -> None:
        """`__call__` is not the only way in: models also call `forward` and other methods."""
        patches.wrap(torch.nn.Module, "__call__", functools.partial(self._on_call, "__call__"))
        for _, module, _ in self._weight_owners:
            if type(module) not in self._classes and module is not self._root:
                self._session.ledger.tree.uses(type(module))
                self._follow_methods(patches, type(module))
        if self._root is not None:
            self._session.ledger.tree.uses(type(self._root))
            self._follow_methods(patches, type(self._root), only_forward=True)

    def _follow_methods(self, patches: Patches, cls: type, only_forward: bool = False) -> None:
        for base in cls.__mro__:
            if (
                base in self._classes
                or base is torch.nn.Module
                or not issubclass(base, torch.nn.Module)
            ):
                continue
            self._classes.add(base)
            only_main = only_forward or base.__module__.startswith(_FORWARD_ONLY)
            for name, method in own_methods(base, torch.nn.Module, "forward", only_main):
                if type(method) in (types.FunctionType, _Entrance):  # the latter of an outer count
                    method = getattr(base, name)
                    followed = wrapped(method, functools.partial(self._on_call, name))
                    patches.set(base, name, _Entrance(method, followed, self._is_inside))

    def _is_inside(self, module: Any) -> bool:
        return self._session.ledger.running_module is module

    def _on_call(self, name: str, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        session = self._session
        ledger = session.ledger
        node = self._nodes.get(id(module))
        if node is not None and threading.get_ident() != self._thread:
            ledger.tree.cannot_count(Uncounted("thread", node.path, "it runs in another thread"))
        if active.local.session is not session or (
            name != "__call__" and ledger.running_module is module
        ):
            return original(module, *args, **kwargs)
        if node is None:
            self._on_unregistered(module)
        is_main = name in ("__call__", "forward")
        is_first = node is not None and self._count_call(node, module, is_main, (args, kwargs))
        rule = session.declared.rules.for_module(type(module), module is self._root)
        ledger.enter_module(module, node)
        try:
            if rule is None or not is_main:
                result = original(module, *args, **kwargs)
            else:
                run = functools.partial(original, module)
                result = session.declared.call(rule, run, args, kwargs, module)
        finally:
            ledger.pop()
        if node is not None and is_first:
            node.outputs = specs_in(result)
        return result

    def _count_call(self, node: Node, module: Any, is_main: bool, arguments: Any) -> bool:
        """Returns whether this is the module's first call."""
        outer = self._session.ledger.here()
        if self._session.is_aside or compat.graph_task() != self._task:
            return False
        if node is outer.node and outer.module is not None and outer.module is not module:
            return False  # `torch.compile`'s wrapper and the module inside it make one call
        inputs = () if is_main and node.calls else specs_in(arguments)
        if not is_main and not inputs:
            return False  # a getter
        node.calls += 1
        if node.calls == 1:
            node.inputs = inputs
        return node.calls == 1

    def _on_unregistered(self, module: torch.nn.Module) -> None:
        self._session.adopt(module)
        if self._root is None:  # a plain function's parameters are those of the modules it calls
            self._weight_owners.append((self._session.ledger.tree.root, module, False))

    def record_weights(self) -> None:
        """After the call, when lazy modules have made theirs."""
        for node, module, with_children in self._weight_owners:
            for weight in module.parameters() if with_children else compat.own_parameters(module):
                if not torch.nn.parameter.is_lazy(weight):
                    node.hold(id(weight), weight.numel(), 0, weight.requires_grad)


# Their other methods load, save and configure, and there are hundreds of them.
_FORWARD_ONLY = ("torch.", "transformers.modeling_utils", "diffusers.models.modeling_utils")


def _class_name(module: torch.nn.Module) -> str:
    """As the user wrote it, not as scripting or a parametrization renamed it."""
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", type(module).__name__))
    if torch.nn.utils.parametrize.is_parametrized(module):
        return torch.nn.utils.parametrize.type_before_parametrizations(module).__name__
    return type(module).__name__

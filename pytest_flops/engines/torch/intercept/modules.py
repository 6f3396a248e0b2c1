"""Following the calls of `torch.nn.Module`s."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from pytest_flops.engines.shared.patching import Patches, own_methods, wrapped
from pytest_flops.engines.torch import activity, compat
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.declared.calls import Declared
from pytest_flops.engines.torch.forms import specs_in
from pytest_flops.engines.torch.module_tree import ModuleTree
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.model.tree import Node, Uncounted

# Only `forward` is followed in the classes of these modules. Their other methods load, save and
# configure, and there are hundreds of them.
_FORWARD_ONLY = (
    "torch.",
    "keras.",
    "transformers.modeling_utils",
    "diffusers.models.modeling_utils",
)


class _Entrance:
    """An entrance stands in for a method, but only when it is looked up from outside its module.

    Models compare and inspect their own methods, and must find them unchanged.
    """

    def __init__(self, method: Any, followed: Any, is_inside: Callable[[object], bool]) -> None:
        self._method, self._followed, self._is_inside = method, followed, is_inside

    def __get__(self, module: object, owner: type | None = None) -> object:
        is_hidden = module is None or self._is_inside(module)
        return (self._method if is_hidden else self._followed).__get__(module, owner)


class ModuleCalls:
    """Keeps the stack of running modules, and applies the costs declared for them."""

    def __init__(
        self, context: Context, declared: Declared, tree: ModuleTree, model: object
    ) -> None:
        self._context = context
        self._meters = context.meters
        self._ownership = context.meters.ownership
        self._declared = declared
        self._tree = tree
        self._model = model
        self._classes: set[type] = set()
        self._unlisted: dict[int, torch.nn.Module] = {}
        self._thread = threading.get_ident()
        self._task = compat.graph_task()

    def install(self, patches: Patches) -> None:
        """Patch `__call__`, and also `forward` and the other methods that models call directly."""
        patches.wrap(torch.nn.Module, "__call__", functools.partial(self._on_call, "__call__"))
        others = (type(module) for module in self._tree.modules if module is not self._model)
        for cls in dict.fromkeys(others):
            self._meters.tree.uses(cls)
            self._follow_methods(patches, cls)
        if isinstance(self._model, torch.nn.Module):
            self._meters.tree.uses(type(self._model))
            self._follow_methods(patches, type(self._model), only_forward=True)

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
                # An outer count leaves entrances.
                if type(method) in (types.FunctionType, _Entrance):
                    method = getattr(base, name)
                    followed = wrapped(method, functools.partial(self._on_call, name))
                    patches.set(base, name, _Entrance(method, followed, self._is_inside))

    def _is_inside(self, module: object) -> bool:
        return self._ownership.running_module is module

    def _on_call(
        self,
        name: str,
        original: Callable[..., object],
        module: torch.nn.Module,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        __tracebackhide__ = True
        ownership, node = self._ownership, self._tree.nodes.get(id(module))
        if not self._meters.activity.is_on:
            is_stray = threading.get_ident() != self._thread and not activity.is_counting()
            if node is not None and is_stray:
                item = Uncounted("thread", node.path, "it runs in another thread")
                self._meters.tree.cannot_count(item)
            return original(module, *args, **kwargs)
        if name != "__call__" and ownership.running_module is module:
            return original(module, *args, **kwargs)
        if node is None:
            self._on_unlisted(module)
        outer, is_main = ownership.here(), name in ("__call__", "forward")
        is_first = node is not None and self._count_call(
            outer, node, module, is_main, (args, kwargs)
        )
        if is_first and outer.module is None and self._context.settings.is_step:
            self._take_inputs((args, kwargs))
        rule = self._context.rules.for_module(type(module), module is self._model)
        ownership.enter_module(outer, module, node)
        try:
            if rule is None or not is_main:
                result = original(module, *args, **kwargs)
            else:
                run = functools.partial(original, module)
                result = self._declared.call(rule, run, args, kwargs, module)
        finally:
            ownership.pop()
        if node is not None and is_first:
            node.outputs = specs_in(result)
        return result

    def _take_inputs(self, arguments: object) -> None:
        for storage in self._meters.storages.under(arguments):
            storage.is_derived = True

    def _count_call(
        self, outer: Frame, node: Node, module: object, is_main: bool, arguments: object
    ) -> bool:
        """Count a call in the module's row, and return whether it is the first one."""
        if outer.aside or compat.graph_task() != self._task:
            return False
        if node is outer.node and outer.module is not None and outer.module is not module:
            return False  # A wrapper and the module inside it make one call together.
        inputs = () if is_main and node.calls else specs_in(arguments)
        if not is_main and not inputs:
            return False  # A method that takes no tensor is only a getter.
        node.calls += 1
        if node.calls == 1:
            node.inputs = inputs
        return node.calls == 1

    def _on_unlisted(self, module: torch.nn.Module) -> None:
        if id(module) in self._unlisted:
            return
        self._unlisted[id(module)] = module
        with activity.paused():
            if not isinstance(self._model, torch.nn.Module):
                self._tree.add_unlisted(module)
            if not self._context.settings.is_watching:
                self._context.substitutes.adopt(module, module.modules())

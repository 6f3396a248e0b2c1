"""Giving each module its node in the tree, and each node its weights."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import torch
from torch.nn.parameter import is_lazy

from pytest_flops.common import nest
from pytest_flops.engines.torch.adapters.catalogue import Catalogue
from pytest_flops.engines.torch.adapters.protocol import Adapter, Weight
from pytest_flops.engines.torch.forms import bytes_of
from pytest_flops.engines.torch.memory.storages import Storages
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.tree import Node, Tree, join_path

_HOLDER_DEPTH = 2


class ModuleTree:
    """The modules that a count knows. A shared one lives under its first path."""

    def __init__(self, tree: Tree, storages: Storages) -> None:
        self._tree = tree
        self._storages = storages
        self._catalogue = Catalogue()
        self.nodes: dict[int, Node] = {}
        self.modules: list[torch.nn.Module] = []  # These modules have a node.
        self.is_built = True
        self._roots: list[tuple[torch.nn.Module, str]] = []
        self._unlisted: set[int] = set()
        # Weights are known by their ids, so they are kept alive here and no id is used again.
        self._held: list[object] = []
        self._lazy: list[tuple[Node, torch.nn.Module]] = []

    def add(self, root: torch.nn.Module, path: str) -> None:
        self._roots.append((root, path))
        pending: list[tuple[torch.nn.Module, str, str, Node]] = [
            (root, path, path, self._tree.root)
        ]
        while pending:
            module, path, spelling, parent = pending.pop()
            if id(module) in self.nodes:
                parent.shared.append(self.nodes[id(module)])
                continue
            adapter = self._catalogue.adapter_of(module)
            node = self.nodes[id(module)] = self._tree.node(path)
            node.kind = adapter.kind(module)
            self.modules.append(module)
            self.is_built &= adapter.is_built(module)
            self._record_weights(node, module, adapter)
            if spelling != path:
                self._tree.aliases[spelling] = path
            for name, child, old_name in reversed(list(adapter.children(module))):
                spelt = join_path(spelling, old_name or name)
                pending.append((child, join_path(path, name) if name else path, spelt, node))

    def read_again(self) -> None:
        """Read the modules and their weights anew, after a first call has built them."""
        for node in self.nodes.values():
            node.weights.clear()
            node.shared.clear()
        roots, self._roots = self._roots, []
        self.nodes.clear()
        self.modules.clear()
        for root, path in roots:
            self.add(root, path)
        self.is_built = True  # A layer that is still not built is unused, and never will be.

    def add_unlisted(self, root: torch.nn.Module) -> list[torch.nn.Module]:
        """Charge the weights of a module that a plain function calls to that function."""
        found, pending = [], [root]
        while pending:
            module = pending.pop()
            if id(module) not in self._unlisted and id(module) not in self.nodes:
                self._unlisted.add(id(module))
                found.append(module)
                adapter = self._catalogue.adapter_of(module)
                self._record_weights(self._tree.root, module, adapter)
                pending += [child.module for child in adapter.children(module)]
        self._held += found
        return found

    def _record_weights(self, node: Node, module: torch.nn.Module, adapter: Adapter) -> None:
        for weight in adapter.weights(module):
            if is_lazy(weight.tensor):
                self._lazy.append((node, module))
                continue
            tensor = weight.tensor
            self._held.append(tensor)
            for storage in self._storages.under(tensor):
                storage.classify(MemoryKind.WEIGHTS)
                storage.is_held = True
            params = tensor.numel() if weight.is_parameter else 0
            node.hold(_identity(weight), params, bytes_of(tensor), tensor.requires_grad)

    def record_lazy_weights(self) -> None:
        """Record the weights that lazy modules have made during the call."""
        lazy, self._lazy = self._lazy, []
        for node, module in lazy:
            if self.nodes.get(id(module)) is node:
                node.weights.clear()
            self._record_weights(node, module, self._catalogue.adapter_of(module))


def _identity(weight: Weight) -> Hashable:
    return id(weight.tensor) if weight.identity is None else weight.identity


def modules_in(holder: object) -> dict[str, torch.nn.Module]:
    """Return the modules of an object such as a pipeline, by path."""
    return dict(_modules_in(holder, "", _HOLDER_DEPTH))


def _modules_in(holder: object, path: str, depth: int) -> Iterator[tuple[str, torch.nn.Module]]:
    if isinstance(holder, torch.nn.Module):
        yield path, holder
        return
    if not depth or type(holder) in nest.ATOMS or isinstance(holder, torch.Tensor):
        return
    items: list[tuple[object, object]] = []
    if isinstance(holder, dict):
        items = list(holder.items())
    elif isinstance(holder, list | tuple):
        items = list(enumerate(holder))
    elif not nest.is_opaque(type(holder)) and not isinstance(holder, torch.optim.Optimizer):
        items = list(nest.attributes(holder).items())
    for name, item in items:
        if type(item) not in nest.ATOMS:
            yield from _modules_in(item, join_path(path, name), depth - 1)

"""Putting a graph of Python objects back as it was."""

from __future__ import annotations

import collections
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from pytest_flops.common import nest
from pytest_flops.engines.shared import randomness

_CONTAINERS = (dict, list, set, collections.deque)
_PLAIN_CONTAINERS = frozenset({*_CONTAINERS, collections.OrderedDict})
_LARGEST_ARRAY_COPIED = 1 << 20


class Snapshot:
    """Remembers every container and attribute that can be reached from the given objects.

    Instances of `kind` are replaced in place by `swap(instance)`, until `restore`.
    """

    def __init__(self, kind: Any = (), swap: Callable[[Any], Any] = lambda leaf: leaf) -> None:
        self._kind = kind
        self._swap = swap
        self._seen: dict[int, Any] = {}
        self._pending: list[Any] = []
        self._empty: list[Any] = []
        # container, what it held, what it held after the swaps
        self._contents: list[tuple[Any, list[Any], list[Any]]] = []
        self._classes: list[tuple[Any, type]] = []
        self._undo: list[Callable[[], object]] = []

    def __contains__(self, item: object) -> bool:
        return id(item) in self._seen

    def add(self, value: Any) -> Any:
        """Remember `value` and all that it holds. Returns what to use in its place."""
        result = self._visit(value)
        while self._pending:
            self._remember(self._pending.pop())
        return result

    def watcher(self, value: Any) -> tuple[Any, Callable[[], bool]]:
        """Like `add`, with a function that tells whether `value` has changed since."""
        first_empty, first_full = len(self._empty), len(self._contents)
        result = self.add(value)
        empty, full = self._empty[first_empty:], self._contents[first_full:]
        return result, lambda: any(empty) or any(not _holds(box, now) for box, _, now in full)

    def restore(self) -> None:
        for undo in reversed(self._undo):
            undo()
        for container in filter(None, self._empty):
            _fill(container, [])
        for container, before, _ in self._contents:
            if not _holds(container, before):
                _fill(container, before)
        for item, cls in self._classes:
            if type(item) is not cls:
                object.__setattr__(item, "__class__", cls)

    def _visit(self, item: Any) -> Any:
        cls = type(item)
        if cls in nest.ATOMS:
            return item
        if cls in _PLAIN_CONTAINERS and not item:  # most of what a PyTorch module holds
            self._empty.append(item)
        elif issubclass(cls, self._kind):
            return self._swap(item)
        elif issubclass(cls, tuple):
            items = [self._visit(part) for part in item]
            return item if _same(items, item) else nest.rebuild_tuple(item, items)
        elif id(item) not in self._seen:
            self._seen[id(item)] = item
            self._pending.append(item)
        return item

    def _remember(self, item: Any) -> None:
        cls = type(item)
        if issubclass(cls, _CONTAINERS):
            before = _read(item)
            now = [part if type(part) in nest.ATOMS else self._visit(part) for part in before]
            self._contents.append((item, before, now))
            if not _same(before, now):
                _fill(item, now)
        if cls in _PLAIN_CONTAINERS:
            return
        if undo := randomness.generator_restorer(item) or _array_restorer(item):
            self._undo.append(undo)
        elif not nest.is_opaque(cls):
            self._remember_attributes(item)

    def _remember_attributes(self, item: Any) -> None:
        cls = type(item)
        self._classes.append((item, cls))
        if cls.__dictoffset__:
            self._visit(object.__getattribute__(item, "__dict__"))
        if hasattr(cls, "__slots__"):
            for name, value in nest.slot_values(item).items():
                self._undo.append(functools.partial(object.__setattr__, item, name, value))
                object.__setattr__(item, name, self._visit(value))


def _array_restorer(item: Any) -> Callable[[], object] | None:
    numpy = sys.modules.get("numpy")
    if numpy is None or type(item) is not numpy.ndarray:
        return None
    if not item.flags.writeable or item.nbytes > _LARGEST_ARRAY_COPIED:
        return None
    return functools.partial(numpy.copyto, item, item.copy())


def _read(container: Any) -> list[Any]:
    """A container's contents; a dict's keys come first, then its values."""
    if isinstance(container, dict):
        base = _base_of(container)
        return [*base.keys(container), *base.values(container)]
    return list(container)


def _fill(container: Any, contents: list[Any]) -> None:
    # The base class's methods: subclasses refuse changes, or act on them.
    base = _base_of(container)
    base.clear(container)
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)


def _base_of(container: Any) -> Any:
    if type(container) in _PLAIN_CONTAINERS:
        return type(container)
    return next(cls for cls in type(container).__mro__ if cls in _PLAIN_CONTAINERS)


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _holds(container: Any, contents: list[Any]) -> bool:
    return _same(_read(container), contents)

"""Putting a graph of Python objects back as it was."""

from __future__ import annotations

import array
import collections
import enum
import functools
import gc
import math
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterator, MappingView, Sequence
from typing import Any

from pytest_flops.common import nest
from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.shared import randomness, saved_state

# This many items of data are followed under one attribute of a module.
MOST_ITEMS = 10_000
# This many bytes of NumPy arrays are copied in all. Changes to further arrays are only noticed.
MOST_BYTES_COPIED = 1 << 26

_CONTAINERS = (dict, list, set, collections.deque)
_PLAIN_CONTAINERS = frozenset({*_CONTAINERS, collections.OrderedDict})


class _Role(enum.Enum):
    """What a snapshot does with the instances of a class."""

    IGNORED = enum.auto()
    SWAPPED = enum.auto()
    IMMUTABLE = enum.auto()  # Such a collection is rebuilt if one of its items is swapped.
    MODULE = enum.auto()  # Anything callable counts as a module.
    DATA = enum.auto()


class Snapshot:
    """Remembers the containers and attributes that can be reached from the given objects.

    Instances of `kind` are replaced in place by `swap(instance)`, until `restore`. A model may
    hold a whole data set, so under each attribute of a module only the nearest `MOST_ITEMS` items
    are followed. Of a collection that has more, only the modules and the instances of `weights`
    are, which by default are all of `kind`. The collection itself is still put back. Anything
    callable counts as a module, and so do the instances of `like_modules`.
    """

    def __init__(
        self,
        kind: nest.Kind = (),
        swap: Callable[[Any], object] = lambda leaf: leaf,
        weights: nest.Kind | None = None,
        like_modules: tuple[type, ...] = (),
    ) -> None:
        self._kind = kind
        self._swap = swap
        self._like_modules = like_modules
        self._weights = kind if weights is None else weights
        self._roles: dict[type, _Role] = dict.fromkeys(nest.ATOMS, _Role.IGNORED)
        self._savers: dict[type, Callable[[Any], None] | None] = {}
        self._seen: dict[int, object] = {}
        self._modules: list[object] = []
        self._data: collections.deque[object] = collections.deque()
        self._items_left: float = 0
        self._bytes_left = MOST_BYTES_COPIED
        self._empty: list[Collection[object]] = []
        # Each entry has a container, what it held at first, and what it held after the swaps.
        self._contents: list[tuple[Collection[object], list[object], list[object]]] = []
        self._classes: list[tuple[object, type]] = []
        self._saved: list[saved_state.SavedState] = []
        self._undo: list[Callable[[], object]] = []
        self.notes: list[str] = []  # `restore` lists here the changes that it could not undo.

    def __contains__(self, item: object) -> bool:
        return id(item) in self._seen

    def add(self, value: object) -> Any:
        """Remember `value` and what it holds, and return what to use in its place."""
        return self._add(value, MOST_ITEMS)

    def watcher(self, value: object) -> tuple[Any, Callable[[], bool]]:
        """Remember all of an argument. Return its replacement, and a test of whether it changed."""
        starts = len(self._empty), len(self._contents), len(self._saved)
        result = self._add(value, math.inf)
        empty, full = self._empty[starts[0] :], self._contents[starts[1] :]
        undoable = [saved for saved in self._saved[starts[2] :] if saved.restore]
        return (
            result,
            lambda: (
                any(empty)
                or any(not _holds(container, now) for container, _, now in full)
                or any(saved.has_changed() for saved in undoable)
            ),
        )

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
        for saved in reversed(self._saved):
            if saved.restore and saved.has_changed():
                saved.restore()
        self.notes[:] = dict.fromkeys(
            f"The model changed {saved.description}, and the count could not undo that. "
            "Count a model that is made for the test, or give it a copy."
            for saved in self._saved
            if not saved.restore and saved.has_changed()
        )

    def _add(self, value: object, most_items: float) -> object:
        self._items_left = most_items
        result = self._visit(value)
        self._follow_data()
        while self._modules:
            self._remember_module(self._modules.pop())
        return result

    def _follow_data(self) -> None:
        while self._data:
            self._remember(self._data.popleft())

    def _visit(self, item: Any) -> object:
        """Return what to use in place of `item`, and queue it so that its contents are
        remembered.
        """
        cls = type(item)
        if cls in _PLAIN_CONTAINERS and not item:
            self._empty.append(item)
            return item
        role = self._roles.get(cls) or self._role_of(cls)
        if role is _Role.SWAPPED:
            return self._swap(item)
        if role is _Role.IMMUTABLE:
            before = list(item)
            now = self._visit_all(before)
            if now is not before:
                return nest.rebuild_tuple(item, now) if isinstance(item, tuple) else cls(now)
        elif role is not _Role.IGNORED and id(item) not in self._seen:
            self._seen[id(item)] = item
            (self._modules if role is _Role.MODULE else self._data).append(item)
        return item

    def _visit_all(self, items: list[object]) -> list[object]:
        """Visit each item. Return the same list, unless something in it is swapped."""
        classes = set(map(type, items)) - nest.ATOMS
        if len(items) > self._items_left:
            classes = set(filter(self._is_always_followed, classes))
        elif classes:
            self._items_left -= len(items)
        if not classes:
            return items
        now = []
        # A comprehension would add a stack frame for each level of nested tuples.
        for item in items:
            now.append(self._visit(item) if type(item) in classes else item)
        return items if _same(items, now) else now

    def _is_always_followed(self, cls: type) -> bool:
        return issubclass(cls, self._weights) or self._role_of(cls) is _Role.MODULE

    def _role_of(self, cls: type) -> _Role:
        if cls not in self._roles:
            if issubclass(cls, self._kind):
                self._roles[cls] = _Role.SWAPPED
            elif issubclass(cls, tuple | frozenset):
                self._roles[cls] = _Role.IMMUTABLE
            elif self._saver_of(cls):
                self._roles[cls] = _Role.DATA
            elif nest.is_opaque(cls):
                self._roles[cls] = _Role.IGNORED
            else:
                is_callable = any("__call__" in vars(base) for base in cls.__mro__)
                is_module = is_callable or issubclass(cls, self._like_modules)
                self._roles[cls] = _Role.MODULE if is_module else _Role.DATA
        return self._roles[cls]

    def _saver_of(self, cls: type) -> Callable[[Any], None] | None:
        """Return the method that remembers the state which instances keep outside their
        attributes.
        """
        saver: Callable[[Any], None] | None = None
        if issubclass(cls, _CONTAINERS):
            saver = self._remember_contents
        elif issubclass(cls, loaded_types("numpy:ndarray")):
            saver = self._remember_array
        elif issubclass(cls, bytearray | array.array):
            saver = self._remember_buffer
        elif randomness.is_generator_class(cls):
            saver = self._remember_generator
        elif cls.__module__ in ("builtins", "itertools", "collections.abc"):
            if issubclass(cls, MappingView | types.MappingProxyType):
                saver = self._remember_viewed
            elif issubclass(cls, Iterator):
                saver = self._remember_iterator
        self._savers[cls] = saver
        return saver

    def _remember_module(self, module: object) -> None:
        """Remember a module. Each attribute has its own limit, so a data set cannot use
        it all up.
        """
        cls = type(module)
        self._classes.append((module, cls))
        if hasattr(cls, "__slots__"):
            self._items_left = MOST_ITEMS
            self._remember_slots(module)
            self._follow_data()
        if not cls.__dictoffset__:
            return
        attributes = object.__getattribute__(module, "__dict__")
        if id(attributes) in self._seen:
            return
        self._seen[id(attributes)] = attributes
        before = _read(attributes)
        now = before.copy()
        self._contents.append((attributes, before, now))
        for index, (name, value) in enumerate(list(attributes.items()), len(attributes)):
            # Most attributes of a PyTorch module are empty tables of hooks.
            if type(value) in _PLAIN_CONTAINERS and not value:
                self._empty.append(value)
            elif type(value) not in nest.ATOMS:
                self._items_left = MOST_ITEMS
                attributes[name] = now[index] = self._visit(value)
                self._follow_data()

    def _remember(self, item: object) -> None:
        cls = type(item)
        if saver := self._savers[cls]:
            saver(item)
        if cls in _PLAIN_CONTAINERS or nest.is_opaque(cls):
            return
        self._classes.append((item, cls))
        if cls.__dictoffset__:
            self._visit(object.__getattribute__(item, "__dict__"))
        if hasattr(cls, "__slots__"):
            self._remember_slots(item)

    def _remember_contents(self, container: Collection[object]) -> None:
        before = _read(container)
        now = self._visit_all(before)
        self._contents.append((container, before, now))
        if now is not before:
            _fill(container, now)

    def _remember_slots(self, item: object) -> None:
        before = nest.slot_values(item)
        self._undo.append(functools.partial(_set_slots, item, before))
        for name, value in before.items():
            object.__setattr__(item, name, self._visit(value))

    def _remember_viewed(self, view: object) -> None:
        # Only the garbage collector can tell which mapping a built-in view shows.
        self._visit_all(gc.get_referents(view))

    def _remember_array(self, item: object) -> None:
        values = sys.modules["numpy"].asarray(item)
        if not values.flags.writeable:
            return
        if values.nbytes <= self._bytes_left or values.dtype.hasobject:
            self._bytes_left -= values.nbytes
            self._saved.append(saved_state.copied_array(values))
        else:
            self._saved.append(saved_state.checked_array(values))

    def _remember_buffer(self, buffer: bytearray | array.array[int]) -> None:
        self._saved.append(saved_state.copied_buffer(buffer))

    def _remember_iterator(self, iterator: Iterator[object]) -> None:
        self._saved.append(saved_state.checked_iterator(iterator))

    def _remember_generator(self, generator: object) -> None:
        self._undo.append(randomness.generator_restorer(generator))


def _set_slots(item: object, values: dict[str, object]) -> None:
    for name in nest.slot_values(item).keys() - values.keys():
        object.__delattr__(item, name)
    for name, value in values.items():
        object.__setattr__(item, name, value)


def _read(container: Collection[object]) -> list[object]:
    """Return a container's contents as a list. A dict's keys come first, and then its values."""
    if type(container) is dict:
        return [*container, *container.values()]
    if isinstance(container, dict):
        base = _base_of(container)
        return [*base.keys(container), *base.values(container)]
    return list(container)


def _fill(container: Collection[object], contents: list[object]) -> None:
    # A subclass may refuse changes or act on them, so the base class's methods are used.
    base = _base_of(container)
    base.clear(container)
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            base.__setitem__(container, key, value)
    else:
        getattr(base, "update" if base is set else "extend")(container, contents)


def _base_of(container: Collection[object]) -> Any:
    if type(container) in _PLAIN_CONTAINERS:
        return type(container)
    return next(cls for cls in type(container).__mro__ if cls in _PLAIN_CONTAINERS)


def _same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _holds(container: Collection[object], contents: list[object]) -> bool:
    return _same(_read(container), contents)

"""The patches of one count, as rows of a table that are installed only when they are needed.

A feature lists its rows, and `PatchTable.apply` does the rest:

    patches.apply(Patch("torch:Tensor.tolist", self._on_list, is_needed=not executes))

No row imports anything. If its module is not loaded, the row waits until the model imports it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
import types
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import NamedTuple, Self

from pytest_flops.engines.shared.activity import Activity
from pytest_flops.engines.shared.patching import Function, Patches, collect_import_garbage

_Pause = Callable[[], contextlib.AbstractContextManager[object]]


class Patch(NamedTuple):
    """A function or method whose calls go to `handler(original, *args, **kwargs)` in a count."""

    target: str  # The target is a module and a path inside it, such as "torch:Tensor.tolist".
    handler: Function
    is_needed: bool = True


class PatchTable(Patches):
    """Installs rows, and is the one place that checks whether a call belongs to the count."""

    def __init__(self, activity: Activity, paused: _Pause = contextlib.nullcontext) -> None:
        """`paused` hides a block from the count, since an import's work is not the model's."""
        super().__init__()
        self.activity = activity
        self.paused = paused
        self.waiting: list[tuple[str, Callable[[], object]]] = []
        self.replacements: list[tuple[object, str, object]] = []

    def __enter__(self) -> Self:
        self.enter_context(_IMPORTS.watching(self))
        return self

    def apply(self, *rows: Patch) -> None:
        for row in rows:
            if row.is_needed:
                module, _, path = row.target.partition(":")
                self.when_imported(module, functools.partial(self._install, module, path, row))

    def when_imported(self, module: str, install: Callable[[], object]) -> None:
        """Call `install` now if the module is loaded, and otherwise as soon as it is."""
        if module in sys.modules:
            install()
        else:
            self.waiting.append((module, install))

    def guarded(self, handler: Function) -> Function:
        """Return a handler that passes on the calls which do not belong to the count."""
        activity = self.activity

        def if_counting(original: Function, /, *args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            if activity.is_on:
                return handler(original, *args, **kwargs)
            return original(*args, **kwargs)

        return if_counting

    def set(self, owner: object, name: str, value: object) -> None:
        self.replacements.append((owner, name, vars(owner).get(name, self.ABSENT)))
        super().set(owner, name, value)

    @contextlib.contextmanager
    def lifted(self, keep: Callable[[object, str], bool] | None = None) -> Iterator[None]:
        """Put the original attributes back for a block, except where `keep(owner, name)`."""
        with Patches() as originals:
            for owner, name, original in reversed(self.replacements):
                if keep is None or not keep(owner, name):
                    originals.set(owner, name, original)
            yield

    def _install(self, module: str, path: str, row: Patch) -> None:
        *holders, name = path.split(".")
        owner = functools.reduce(getattr, holders, sys.modules[module])
        self.wrap(owner, name, self.guarded(row.handler))


class _Imports:
    """A finder on `sys.meta_path` that notices the imports for which some row waits."""

    def __init__(self) -> None:
        self._tables: list[PatchTable] = []
        self._is_busy = False

    @contextlib.contextmanager
    def watching(self, table: PatchTable) -> Iterator[None]:
        if not self._tables:
            sys.meta_path.insert(0, self)
        self._tables.append(table)
        try:
            yield
        finally:
            self._tables.remove(table)
            if not self._tables and self in sys.meta_path:
                sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        awaited = {module for table in self._tables for module, _ in table.waiting}
        if self._is_busy or name not in awaited:
            return None
        with Patches() as busy:
            busy.set(self, "_is_busy", True)
            spec = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            load = functools.partial(self._load, spec.loader.exec_module)
            spec.loader.exec_module = load  # type: ignore[method-assign]
        return spec

    def _load(self, execute: Callable[[types.ModuleType], None], module: types.ModuleType) -> None:
        # A library may keep what it finds while it loads, as Dynamo keeps `Module.__call__`. So
        # the originals are put back for that time, or our patches would outlive the count.
        with Patches() as lifted:
            lifted.set(self, "_is_busy", True)
            for table in reversed(self._tables):
                lifted.enter_context(table.paused())
                lifted.enter_context(table.lifted())
            execute(module)
        collect_import_garbage()
        for table in self._tables:
            waiting, table.waiting = table.waiting, []
            with table.paused():
                for name, install in waiting:
                    table.when_imported(name, install)


_IMPORTS = _Imports()

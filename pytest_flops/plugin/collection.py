"""What collection shows: which tests have budgets, and which tests a file has in all."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_flops.baseline.paths import baseline_of, function_of, orphans
from pytest_flops.plugin.naming import key_of
from pytest_flops.plugin.options import Settings

if TYPE_CHECKING:
    from pytest_flops.baseline.store import Cache
    from pytest_flops.plugin.checker import Checker

MARKER = "flops_budget"
WORKER_OUTPUT = "flops_inventory"
# On a test whose outcome matters: it may measure, or its file has a baseline.
IS_FOLLOWED = pytest.StashKey[bool]()


class Collection:
    def __init__(self, config: pytest.Config, settings: Settings, fixture: object) -> None:
        self._config = config
        self._settings = settings
        self._fixture = fixture
        self._checker: Checker | None = None
        self._has_baseline: dict[Path, bool] = {}
        self._children: dict[pytest.Collector, list[Any]] = {}
        self._modules: dict[Path, list[pytest.Module]] = defaultdict(list)
        self._folders: set[Path] = set()
        # Plain data, since a worker sends it: all the tests of each fully collected file that has
        # a baseline, and the baselines whose test file is gone.
        self.inventory: dict[str, Any] = {"tests": {}, "orphans": []}

    @functools.cached_property
    def baselines(self) -> Cache:
        from pytest_flops.baseline.store import Cache

        return Cache()

    def checker(self) -> Checker:
        """Its hooks run around every test, so it is registered only once a test needs it."""
        if self._checker is None:
            from pytest_flops.plugin.checker import Checker

            self._checker = Checker(self._settings, self.baselines)
            self._config.pluginmanager.register(self._checker, "flops-checker")
        return self._checker

    def _is_recorded(self, test_file: Path) -> bool:
        if test_file not in self._has_baseline:
            try:
                self._has_baseline[test_file] = baseline_of(test_file).exists()
            except OSError:
                self._has_baseline[test_file] = True  # its tests will say what is wrong
        return self._has_baseline[test_file]

    # The innermost wrapper, which sees a collector's result before --lf filters it.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Directory):
            self._folders.add(collector.path)
        elif not isinstance(collector, pytest.Session) and self._is_recorded(collector.path):
            if isinstance(collector, pytest.Module):
                self._modules[collector.path].append(collector)
            if report.passed:
                self._children[collector] = list(report.result)
        return report

    # The outermost wrapper, which sees the items before any are deselected.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        for item in items:
            is_marked = item.get_closest_marker(MARKER) is not None
            if not is_marked and self._uses_fixture(item):
                item.add_marker(MARKER)
                is_marked = True
            if is_marked or self._is_recorded(item.path):
                item.stash[IS_FOLLOWED] = True
                self.checker()
        self._take_inventory(items)
        yield

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:  # a conftest.py may have marked more
            if IS_FOLLOWED not in item.stash and item.get_closest_marker(MARKER):
                item.stash[IS_FOLLOWED] = True
                self.checker()

    def _uses_fixture(self, item: pytest.Item) -> bool:
        """Ours, and not a parameter or another fixture that is also called `flops`."""
        if "flops" not in getattr(item, "fixturenames", ()):
            return False
        known = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
        for definition in reversed(known.get("flops", ())):
            if definition.func is self._fixture:
                return True
            if "flops" not in definition.argnames:
                break
        return False

    def _take_inventory(self, items: list[pytest.Item]) -> None:
        selected = set(items) if self._modules else set()
        for path, modules in self._modules.items():
            found = self._items_below(modules)
            python_modules = [item for item in modules if type(item).__name__ != "DoctestModule"]
            if python_modules and found is not None and selected.issuperset(found):
                tests = set(map(key_of, found))
                tests |= self._defined_but_not_collected(python_modules[0], tests)
                self.inventory["tests"][str(path)] = sorted(tests)
        start = self._config.invocation_params.dir
        asked_for = [(start / argument).resolve() for argument in self._config.args]
        folders = {path.parent for path in self._has_baseline}
        folders |= {
            folder
            for folder in self._folders
            if any(map(folder.resolve().is_relative_to, asked_for))
        }
        self.inventory["orphans"] = [str(path) for folder in folders for path in orphans(folder)]
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[WORKER_OUTPUT] = json.dumps(self.inventory)

    def _items_below(self, nodes: list[Any]) -> list[pytest.Item] | None:
        """None if a collector among them failed, was skipped or was never asked."""
        found, pending = [], list(nodes)
        while pending:
            node = pending.pop()
            if isinstance(node, pytest.Item):
                found.append(node)
            elif node in self._children:
                pending.extend(self._children[node])
            else:
                return None
        return found

    def _defined_but_not_collected(self, module: pytest.Module, tests: set[str]) -> set[str]:
        """Recorded tests that this run's configuration hides, as `python_functions` can."""
        baseline = self.baselines.get(baseline_of(module.path))
        if isinstance(baseline, Exception):
            return set()
        collected = set(map(function_of, tests))

        def is_hidden(function: str) -> bool:
            return function not in collected and callable(
                functools.reduce(
                    lambda owner, name: getattr(owner, name, None), function.split("::"), module.obj
                )
            )

        return {key.test for key in baseline.keys() if is_hidden(function_of(key.test))}  # noqa: SIM118

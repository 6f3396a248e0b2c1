"""What collection shows: which tests have budgets or baselines."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_flops.baseline.paths import FOLDER, baseline_of
from pytest_flops.plugin import messages
from pytest_flops.plugin.naming import MARKER, Node, number_repeats
from pytest_flops.plugin.options import RunSettings

if TYPE_CHECKING:
    from pytest_flops.baseline.store import Cache
    from pytest_flops.plugin.worker import Worker


class Collection:
    """Watches pytest collect, and loads the rest of the plugin once a test needs it."""

    def __init__(self, config: pytest.Config, settings: RunSettings, fixture: object) -> None:
        self._config = config
        self._settings = settings
        self._fixture = fixture
        self._has_baseline: dict[Path, bool] = {}
        self._children: dict[pytest.Collector, list[Node]] = {}
        self.inventory = messages.Inventory(root=str(config.rootpath), files=[], folders=[])

    @functools.cached_property
    def baselines(self) -> Cache:
        from pytest_flops.baseline.store import Cache

        return Cache()

    @functools.cached_property
    def worker(self) -> Worker:
        from pytest_flops.plugin.worker import Worker

        worker = Worker(self._settings, self.baselines)
        self._config.pluginmanager.register(worker, "flops-worker")
        return worker

    # As the innermost wrapper, this sees a collector's result before --lf filters it.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed or isinstance(collector, pytest.Session):
            return report
        is_folder = isinstance(collector, pytest.Directory)
        if is_folder or self._is_recorded(collector.path):
            self._children[collector] = list(report.result)
        if not is_folder:
            number_repeats(report.result)
        return report

    # As the outermost wrapper, this sees the items before any are deselected.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        for item in items:
            if item.get_closest_marker(MARKER) is None and self._uses_fixture(item):
                item.add_marker(MARKER)
        self._take_inventory(items)
        yield

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if item.get_closest_marker(MARKER) or self._is_recorded(item.path):
                self.worker.follow(item)

    # The worker cannot have this hook, since it may be made only when a running test asks for the
    # fixture.
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            yield
        finally:
            if has_worker := "worker" in vars(self):
                self.worker.end_call(item)
        if has_worker:
            self.worker.enforce(item)

    def _is_recorded(self, test_file: Path) -> bool:
        if test_file not in self._has_baseline:
            try:
                self._has_baseline[test_file] = baseline_of(test_file).exists()
            except OSError:
                self._has_baseline[test_file] = True  # The file's tests will say what is wrong.
        return self._has_baseline[test_file]

    def _uses_fixture(self, item: pytest.Item) -> bool:
        """Tell whether the test takes our fixture, and not something else named `flops`."""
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
        if recorded := [path for path, is_recorded in self._has_baseline.items() if is_recorded]:
            from pytest_flops.plugin.inventory import collected_files

            found = collected_files(recorded, self._children, items, self.baselines)
            self.inventory["files"] = list(found)
        self.inventory["folders"] = [
            str(folder) for folder in self._searched_folders() if os.path.isdir(folder / FOLDER)
        ]
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[messages.INVENTORY] = json.dumps(self.inventory)

    def _searched_folders(self) -> set[Path]:
        """Return the folders of the collected files, and those within the run's arguments."""
        start = self._config.invocation_params.dir
        asked_for = [(start / argument).resolve() for argument in self._config.args]
        return {path.parent for path in self._has_baseline} | {
            collector.path
            for collector in self._children
            if isinstance(collector, pytest.Directory)
            and any(map(collector.path.resolve().is_relative_to, asked_for))
        }

"""Following every test's reports, in the one process that writes."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import pytest

from pytest_flops.plugin import messages
from pytest_flops.plugin.collection import Collection
from pytest_flops.plugin.options import RunSettings
from pytest_flops.plugin.outcomes import Outcomes, SourceFiles

if TYPE_CHECKING:
    from pytest_flops.plugin.summary import Summary


class Controller:
    """Gathers what the workers send, and at the end writes baselines, reports and a summary."""

    def __init__(
        self, config: pytest.Config, settings: RunSettings, collection: Collection
    ) -> None:
        self._config = config
        self._settings = settings
        self._collection = collection
        self._inventories = [collection.inventory]
        self._files = SourceFiles(config.rootpath)
        self._outcomes = Outcomes(self._files)
        self._is_clean = True
        self._summary: Summary | None = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._outcomes.add(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._is_clean &= not report.failed

    def pytest_keyboard_interrupt(self) -> None:
        self._is_clean = False  # `pytest.exit` ends up here too, and it can claim any exit status.

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object, error: object) -> None:
        sent = getattr(node, "workeroutput", {}).get(messages.INVENTORY)
        self._is_clean &= not error
        if sent is not None:
            self._inventories.append(json.loads(sent))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        settings = self._settings
        has_baselines = any(inventory["folders"] for inventory in self._inventories)
        if not (self._outcomes or has_baselines or settings.outputs or settings.prune):
            return
        from pytest_flops.plugin.baselines import BaselineUpdater
        from pytest_flops.plugin.summary import Summary

        ended_well = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        is_stopped = bool(session.shouldstop or session.shouldfail)
        is_clean = self._is_clean and ended_well and not (is_stopped or self._outcomes.has_failure)
        outcomes = self._outcomes.final()
        summary = self._summary = Summary(self._config, settings)
        summary.tell_findings(outcomes)
        if not (self._config.option.collectonly or self._config.getoption("setuponly", False)):
            updater = BaselineUpdater(self._config, settings, self._collection.baselines, summary)
            updater.add_inventories(self._inventories, self._files)
            updater.add_outcomes(outcomes)
            updater.finish(is_clean)
        summary.write_reports(outcomes)
        if summary.has_error and ended_well:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._summary is not None:
            self._summary.write(terminalreporter)

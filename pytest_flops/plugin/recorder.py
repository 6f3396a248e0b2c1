"""Following every test's reports, in the one process that writes."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_flops.plugin.collection import WORKER_OUTPUT, Collection
from pytest_flops.plugin.options import Settings

if TYPE_CHECKING:
    from pytest_flops.plugin.closing import Closing


class Outcome:
    """What the reports say of one test, over all its phases, subtests and workers."""

    def __init__(self) -> None:
        self.measurements: list[dict[str, Any]] = []  # as Checker sends them
        self.has_passed = False
        self.has_failed = False
        self.has_skipped = False

    @property
    def is_recordable(self) -> bool:
        return self.has_passed and not self.has_failed


class _Attempt:
    def __init__(self) -> None:
        self.measured = "[]"
        self.call_passed = False  # the last call report is the test's own; subtests' come before
        self.is_dropped = False


class Recorder:
    def __init__(self, config: pytest.Config, settings: Settings, collection: Collection) -> None:
        self._config = config
        self._settings = settings
        self._collection = collection
        self._inventories = [collection.inventory]
        self._attempts: dict[tuple[Any, str], _Attempt] = {}
        self._outcomes: dict[tuple[Path, str], Outcome] = {}
        self._by_nodeid: dict[str, Outcome] = {}
        self._is_clean = True
        self._closing: Closing | None = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = getattr(report, "flops_test", None)
        if test is not None:
            self._follow(test, report)
        if report.failed:
            self._is_clean = False
            if report.nodeid in self._by_nodeid and test is None:  # its worker crashed
                self._by_nodeid[report.nodeid].has_failed = True

    def _follow(self, test: str, report: pytest.TestReport) -> None:
        path, key = json.loads(test)
        outcome = self._by_nodeid[report.nodeid] = self._outcomes.setdefault(
            (Path(path), key), Outcome()
        )
        runner = getattr(report, "node", None), test
        if report.when == "setup" or runner not in self._attempts:
            self._attempts[runner] = _Attempt()
        attempt = self._attempts[runner]
        outcome.has_failed |= report.failed
        outcome.has_skipped |= report.skipped
        attempt.is_dropped |= str(report.outcome) == "rerun"
        if report.when == "call":
            attempt.measured = getattr(report, "flops_measured", "[]")
            attempt.call_passed = report.passed
        elif report.when == "teardown":
            del self._attempts[runner]
            if not attempt.is_dropped:
                outcome.has_passed |= attempt.call_passed and report.passed
                outcome.measurements = _merged(outcome.measurements, json.loads(attempt.measured))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._is_clean &= not report.failed

    def pytest_keyboard_interrupt(self) -> None:
        self._is_clean = False  # also for pytest.exit, which can claim any exit status

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        sent = getattr(node, "workeroutput", {}).get(WORKER_OUTPUT)
        self._is_clean &= not error
        if sent is not None:
            self._inventories.append(json.loads(sent))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        has_files = any(any(inventory.values()) for inventory in self._inventories)
        if not (self._outcomes or has_files or self._settings.outputs or self._settings.prune):
            return
        from pytest_flops.plugin.closing import Closing

        ended_well = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        is_clean = self._is_clean and ended_well and not (session.shouldstop or session.shouldfail)
        self._closing = Closing(self._config, self._settings, self._collection.baselines)
        self._closing.close(self._outcomes, self._inventories, is_clean)
        if self._closing.has_failed and ended_well:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._closing is not None:
            self._closing.write_summary(terminalreporter)


def _merged(earlier: list[dict[str, Any]], later: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A test runs more than once under `--dist each`, or when it is given twice."""
    return list({measurement["name"]: measurement for measurement in (*earlier, *later)}.values())

"""How each test ended, over all its phases, subtests, reruns and workers."""

from __future__ import annotations

import functools
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_flops.plugin import messages


class SourceFiles:
    """Finds the controller's own files, for workers that run in another copy of the tree."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._checksum = functools.cache(messages.checksum)

    def local(self, path: str, root: str) -> Path:
        if root == str(self._root):
            return Path(path)
        return Path(os.path.normpath(self._root / os.path.relpath(path, root)))

    def is_same(self, file: messages.SourceFile) -> bool:
        local = self._checksum(self.local(file["path"], file["root"]))
        return local is not None and local == file["checksum"]

    def is_foreign(self, file: messages.SourceFile) -> bool:
        """Tell whether a worker ran in another copy of the tree, whose file differs from ours."""
        return file["root"] != str(self._root) and not self.is_same(file)


class Outcome(NamedTuple):
    """The end of one test."""

    path: Path
    key: str
    measurements: list[messages.MeasurementMessage]
    has_passed: bool  # The test passed on some worker, and failed on none.
    has_failed: bool
    has_skipped: bool  # The test, or one of its subtests, was skipped.
    is_expected_to_fail: bool
    is_foreign: bool  # The worker's test file differs from the controller's.


class _Attempt:
    """What the reports say of one run of a test."""

    def __init__(self, test: messages.Test) -> None:
        self.test = test
        self.measurements = "[]"
        # Subtests report first, so the last report of the call phase is the test's own.
        self.call_passed = False
        self.outcomes: set[str] = set()
        self.is_expected_to_fail = False
        self.is_over = False

    def add(self, report: pytest.TestReport) -> None:
        self.outcomes.add(report.outcome)
        self.is_expected_to_fail |= hasattr(report, "wasxfail")
        self.measurements = getattr(report, messages.MEASUREMENTS, self.measurements)
        if report.when == "call":
            self.call_passed = report.passed
        elif report.when == "teardown":
            self.is_over = True
            self.call_passed &= report.passed


class Outcomes:
    """Sorts the reports of a run into attempts. Only a test's last attempt counts."""

    def __init__(self, files: SourceFiles) -> None:
        self._files = files
        # The keys are node ids and workers. A test runs more than once under `--dist each`, or if
        # it is given twice.
        self._attempts: dict[tuple[str, object], list[_Attempt]] = {}
        self._failed_elsewhere: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._attempts)

    @property
    def has_failure(self) -> bool:
        attempts = (attempt for runs in self._attempts.values() for attempt in runs)
        return bool(self._failed_elsewhere) or any("failed" in one.outcomes for one in attempts)

    def add(self, report: pytest.TestReport) -> None:
        sent = getattr(report, messages.TEST, None)
        if sent is None:
            if report.failed:
                # This comes from a test that is not followed, or from a worker that crashed.
                self._failed_elsewhere.add(report.nodeid)
            return
        test: messages.Test = json.loads(sent)
        runs = self._attempts.setdefault((report.nodeid, getattr(report, "node", None)), [])
        last = runs[-1].test if runs else None
        is_same_test = last and (last["file"], last["key"]) == (test["file"], test["key"])
        if last and is_same_test and last["attempt"] < test["attempt"]:
            runs[-1] = _Attempt(test)
        elif not is_same_test or runs[-1].is_over:
            runs.append(_Attempt(test))
        runs[-1].add(report)

    def final(self) -> list[Outcome]:
        """Return the outcomes by file, and then in the order that the baseline has them."""
        from pytest_flops.common.text import natural

        tests: dict[tuple[Path, str], list[_Attempt]] = defaultdict(list)
        for (nodeid, _), runs in self._attempts.items():
            for attempt in runs:
                if nodeid in self._failed_elsewhere:
                    attempt.outcomes.add("failed")
                if "rerun" not in attempt.outcomes:
                    file = attempt.test["file"]
                    path = self._files.local(file["path"], file["root"])
                    tests[path, attempt.test["key"]].append(attempt)
        in_order = sorted(tests, key=lambda test: (test[0], natural(test[1])))
        return [self._outcome(*test, tests[test]) for test in in_order]

    def _outcome(self, path: Path, key: str, attempts: list[_Attempt]) -> Outcome:
        # An attempt that passed comes last, so it overrides one that skipped on another worker.
        ended = sorted((one for one in attempts if one.is_over), key=lambda one: one.call_passed)
        sent = [measurement for one in ended for measurement in json.loads(one.measurements)]
        has_failed = any("failed" in one.outcomes for one in attempts)
        return Outcome(
            path,
            key,
            measurements=list({measurement["name"]: measurement for measurement in sent}.values()),
            has_passed=not has_failed and any(one.call_passed for one in ended),
            has_failed=has_failed,
            has_skipped=any("skipped" in one.outcomes for one in attempts),
            is_expected_to_fail=any(one.is_expected_to_fail for one in attempts),
            is_foreign=any(self._files.is_foreign(one.test["file"]) for one in attempts),
        )

"""Judging each test where it runs, and sending what it measured along with its reports."""

from __future__ import annotations

import functools
import json
import unittest
from collections.abc import Generator, Iterator
from typing import NamedTuple

import pytest
from _pytest.skipping import xfailed_key

from pytest_flops.baseline import schema, store
from pytest_flops.baseline.codec import UnreadableBaseline
from pytest_flops.baseline.entry import Entry, Key
from pytest_flops.baseline.paths import baseline_of
from pytest_flops.baseline.released import in_current_terms
from pytest_flops.common.errors import ArgumentError, did_you_mean
from pytest_flops.common.text import printable
from pytest_flops.gate import comparison
from pytest_flops.gate.findings import Finding
from pytest_flops.gate.opening import opening
from pytest_flops.model.options import Options
from pytest_flops.plugin import messages
from pytest_flops.plugin.fixture import Attempt, GatedCounter, Measurement
from pytest_flops.plugin.marker import Budgets
from pytest_flops.plugin.naming import key_of, short_key_of, shown, update_command
from pytest_flops.plugin.options import RunSettings
from pytest_flops.render.document import document
from pytest_flops.render.reports import properties

# This counts a test's setups. Only a test whose outcome matters to a baseline has it.
_SETUPS = pytest.StashKey[int]()
_ATTEMPT = pytest.StashKey[Attempt]()
_MEASUREMENTS = pytest.StashKey[str]()
_PROPERTY_PREFIX = "flops."


class _Verdict(NamedTuple):
    """What the gate makes of one measurement."""

    entry: Entry
    before: Entry | None
    findings: list[Finding]
    opening: str  # With a named device, a failure opens with these estimates.


class Worker:
    """The part of the plugin that runs with the tests, in each worker under pytest-xdist."""

    def __init__(self, settings: RunSettings, baselines: store.Cache) -> None:
        self._settings = settings
        self._baselines = baselines
        self._source_file = functools.cache(messages.source_file)

    def follow(self, item: pytest.Item) -> None:
        """Tell the controller how this test ends."""
        item.stash.setdefault(_SETUPS, 0)

    def counter_for(self, request: pytest.FixtureRequest) -> GatedCounter:
        self.follow(request.node)
        counter = GatedCounter(self._attempt(request.node), self._settings.device)
        if isinstance(request.instance, unittest.TestCase):
            request.instance.flops = counter  # type: ignore[attr-defined]
        return counter

    def _attempt(self, item: pytest.Item) -> Attempt:
        if _ATTEMPT not in item.stash:
            try:
                item.stash[_ATTEMPT] = Attempt(Budgets(item, self._settings.defaults))
            except ArgumentError as error:
                raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None
        return item.stash[_ATTEMPT]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if _SETUPS not in item.stash:
            return (yield)
        item.stash[_SETUPS] += 1
        _forget(item)  # pytest-rerunfailures runs the same item again.
        yield
        self._attempt(item)

    def end_call(self, item: pytest.Item) -> None:
        if _ATTEMPT in item.stash:
            item.stash[_ATTEMPT].is_over = True

    def enforce(self, item: pytest.Item) -> None:
        """Fail a test whose body has returned, if the gate has found a reason to."""
        attempt = item.stash.get(_ATTEMPT, None)
        if attempt is None:
            return
        verdicts = self._judge(item, attempt, is_cut_short=False)
        lines = [line for finding in _not_measured(attempt) for line in finding.lines()]
        for name, verdict in verdicts.items():
            lines += self._failure(name, verdict, self._settings.strict)
        if any(
            finding.asks_for_update and finding.fails(self._settings.strict)
            for verdict in verdicts.values()
            for finding in verdict.findings
        ):
            lines.append(f"If this is intended: {update_command(item)}")
        if lines:
            attempt.failure = "\n".join(lines)
            pytest.fail(attempt.failure, pytrace=False)

    # As the outermost wrapper, this sees a report after `xfail` has changed its outcome.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _SETUPS not in item.stash:
            return report
        file = self._source_file(item.path, item.config.rootpath)
        test = messages.Test(file=file, key=key_of(item), attempt=item.stash[_SETUPS])
        setattr(report, messages.TEST, json.dumps(test))
        if call.when == "teardown":
            _forget(item)
        elif attempt := item.stash.get(_ATTEMPT, None):
            attempt.is_partial |= call.excinfo is not None
            is_subtest = call.when == "call" and not attempt.is_over
            if report.skipped and not is_subtest:
                self._judge_skipped(item, attempt, report)
            elif report.failed and not is_subtest:
                self._add_to_other_failure(item, attempt, call, report)
            if _MEASUREMENTS in item.stash:
                setattr(report, messages.MEASUREMENTS, item.stash[_MEASUREMENTS])
        return report

    def _judge_skipped(
        self, item: pytest.Item, attempt: Attempt, report: pytest.TestReport
    ) -> None:
        """A skip does not excuse a ceiling that the test has broken before it."""
        lines: list[str] = []
        for name, verdict in self._judge(item, attempt, is_cut_short=True).items():
            of_ceilings = verdict._replace(findings=attempt.measurements[name].findings)
            lines += self._failure(name, of_ceilings, strict=False)
        if lines and not hasattr(report, "wasxfail"):
            lines.append("The test skipped itself after it had measured this, so it still fails.")
            report.outcome, report.longrepr = "failed", "\n".join(lines)

    def _add_to_other_failure(
        self,
        item: pytest.Item,
        attempt: Attempt,
        call: pytest.CallInfo[None],
        report: pytest.TestReport,
    ) -> None:
        """A test that failed by itself still shows what the gate found, which may be the cause."""
        error = call.excinfo and call.excinfo.value
        if isinstance(error, pytest.fail.Exception) and error.msg == attempt.failure:
            return
        lines: list[str] = []
        for name, measurement in attempt.measurements.items():
            verdict = self._verdict(item, name, measurement, is_cut_short=True)
            lines += self._failure(name, verdict, strict=False)
        if lines:
            report.sections.append(("flops also found", "\n".join(lines)))

    def _judge(
        self, item: pytest.Item, attempt: Attempt, is_cut_short: bool
    ) -> dict[str, _Verdict]:
        """Return each measurement's verdict, and keep the results for the test's report."""
        verdicts = {
            name: self._verdict(item, name, measurement, is_cut_short)
            for name, measurement in attempt.measurements.items()
        }
        item.stash[_MEASUREMENTS] = json.dumps(
            [self._message(name, attempt.measurements[name], verdicts[name]) for name in verdicts]
        )
        if self._settings.junit_properties:
            _set_properties(item, attempt, verdicts)
        return verdicts

    def _verdict(
        self, item: pytest.Item, name: str, measurement: Measurement, is_cut_short: bool
    ) -> _Verdict:
        tree, budget = measurement.tree, measurement.budget
        entry = Entry.of(tree, budget.track, budget.depth)
        if not budget.baseline:
            return _Verdict(entry, None, measurement.findings, opening(tree))
        path = baseline_of(item.path)
        baseline = self._baselines.get(path)
        before, findings = None, []
        if isinstance(baseline, UnreadableBaseline):
            findings = [Finding(f"{shown(path, item.config)} cannot be read: {baseline}")]
        elif baseline.needs_repair and not self._settings.update:
            repair = f"To repair it: {update_command(item, whole_file=True)}"
            findings = [Finding(f"{shown(path, item.config)} {baseline.problem}", [repair])]
        else:
            before = baseline.entries.get(Key(key_of(item), name))
            if before is None and (short_key := short_key_of(item)):
                before = baseline.entries.get(Key(short_key, name))
            before = before and in_current_terms(before, tree)
            if is_cut_short or _is_expected_to_fail(item):
                # No update records such a test, so it is compared even in a run that updates.
                is_compared = before is not None
            else:
                is_compared = not self._settings.update
            if is_compared:
                findings = comparison.compare(before, entry, budget, tree)
        # Growth over the baseline has the cause, so it comes before any ceiling that it broke.
        growth = [one for one in findings[:1] if one.details and not one.is_note]
        findings = [*growth, *measurement.findings, *findings[len(growth) :]]
        return _Verdict(entry, before, findings, opening(tree, before, entry))

    def _message(
        self, name: str, measurement: Measurement, verdict: _Verdict
    ) -> messages.MeasurementMessage:
        entry, before, findings, _ = verdict
        for_reports = bool(self._settings.outputs)
        return messages.MeasurementMessage(
            name=name,
            has_baseline=measurement.budget.baseline,
            findings=findings,
            lacking=comparison.unrecorded(before, entry) if before else [],
            entry=schema.entry_data(entry) if for_reports or self._settings.update else None,
            before=schema.entry_data(before) if for_reports and before else None,
            count=document(measurement.tree, verdict.opening) if for_reports else None,
        )

    def _failure(self, name: str, verdict: _Verdict, strict: bool) -> Iterator[str]:
        """Yield a failure's lines, with the notes after them. Yield nothing if no finding fails."""
        if not any(finding.fails(strict) for finding in verdict.findings):
            return
        estimates = verdict.opening and f"{verdict.opening}: "
        for finding in sorted(verdict.findings, key=lambda finding: finding.is_note):
            headline, *details = finding.lines()
            note = "note (--flops-strict): " if finding.fails(strict) else "note: "
            subject = "" if name == Options.name else f"{printable(name)}: "
            yield estimates + note * finding.is_note + subject + headline
            yield from details
            estimates = ""


def _is_expected_to_fail(item: pytest.Item) -> bool:
    return bool(item.stash.get(xfailed_key, None)) and not item.config.option.runxfail


def _forget(item: pytest.Item) -> None:
    if _ATTEMPT in item.stash:
        item.stash[_ATTEMPT].is_over = True
        item.stash[_ATTEMPT].measurements.clear()
        del item.stash[_ATTEMPT]
    if _MEASUREMENTS in item.stash:
        del item.stash[_MEASUREMENTS]


def _not_measured(attempt: Attempt) -> Iterator[Finding]:
    if attempt.is_partial:
        return
    if attempt.budgets.is_marked and not attempt.measurements:
        yield Finding(
            "this test has a flops_budget or the flops fixture, but measured nothing",
            ["Call flops(model, *inputs) in it, or remove the marker and the fixture."],
        )
    for name in attempt.budgets.names:
        if name not in attempt.measurements:
            yield Finding(
                f"flops_budget(name={name!r}) names a measurement that was never taken."
                f"{did_you_mean(name, attempt.measurements)}",
                [f"Take it with flops.using(name={name!r})(model, *inputs), or correct the name."],
            )


def _set_properties(item: pytest.Item, attempt: Attempt, verdicts: dict[str, _Verdict]) -> None:
    """Give the test its figures as properties, which JUnit XML lists with it."""
    others = [
        pair for pair in item.user_properties if not str(pair[0]).startswith(_PROPERTY_PREFIX)
    ]
    item.user_properties[:] = others + [
        (f"{_PROPERTY_PREFIX}{printable(name)}.{figure}", amount)
        for name, verdict in verdicts.items()
        for figure, amount in properties(
            verdict.entry, attempt.measurements[name].tree, verdict.opening
        ).items()
    ]

"""Judging each test where it runs, and sending what it measured along with its reports."""

from __future__ import annotations

import json
import unittest
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from pytest_flops.baseline import schema, store
from pytest_flops.baseline.codec import UnreadableBaseline
from pytest_flops.baseline.entry import Entry, Key
from pytest_flops.baseline.paths import baseline_of
from pytest_flops.baseline.released import in_current_terms
from pytest_flops.common.errors import ArgumentError, did_you_mean
from pytest_flops.common.text import printable
from pytest_flops.gate import comparison
from pytest_flops.gate.findings import Finding
from pytest_flops.model.options import Options
from pytest_flops.plugin.collection import IS_FOLLOWED
from pytest_flops.plugin.fixture import Attempt, Measurement, Meter
from pytest_flops.plugin.marker import Budgets
from pytest_flops.plugin.naming import key_of, shown, update_command
from pytest_flops.plugin.options import Settings
from pytest_flops.render.document import document
from pytest_flops.render.reports import properties

_ATTEMPT = pytest.StashKey[Attempt]()
_MEASURED = pytest.StashKey[str]()
_PROPERTY_PREFIX = "flops."


class Checker:
    def __init__(self, settings: Settings, baselines: store.Cache) -> None:
        self._settings = settings
        self._baselines = baselines

    def meter_for(self, request: pytest.FixtureRequest) -> Meter:
        request.node.stash[IS_FOLLOWED] = True
        meter = Meter(self._attempt(request.node))
        if isinstance(request.instance, unittest.TestCase):
            request.instance.flops = meter  # type: ignore[attr-defined]
        return meter

    def _attempt(self, item: pytest.Item) -> Attempt:
        if _ATTEMPT not in item.stash:
            try:
                item.stash[_ATTEMPT] = Attempt(Budgets(item, self._settings.defaults))
            except ArgumentError as error:
                raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None
        return item.stash[_ATTEMPT]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if IS_FOLLOWED not in item.stash:
            return (yield)
        _forget(item)  # pytest-rerunfailures runs the same item again
        yield
        self._attempt(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        finally:
            if attempt := item.stash.get(_ATTEMPT, None):
                attempt.is_over = True
        if attempt is not None and (message := self._verdict(item, attempt)):
            pytest.fail(message, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if IS_FOLLOWED in item.stash:
            # Text alone, in ASCII: it may cross to another process, and other plugins log it.
            report.flops_test = json.dumps([str(item.path), key_of(item)])  # type: ignore[attr-defined]
            if call.when == "call" and _MEASURED in item.stash:
                report.flops_measured = item.stash[_MEASURED]  # type: ignore[attr-defined]
            if call.excinfo is not None and _ATTEMPT in item.stash:
                item.stash[_ATTEMPT].is_partial = True
            if call.when == "teardown":
                _forget(item)
        return report

    def _verdict(self, item: pytest.Item, attempt: Attempt) -> str:
        """The failure message, if the test has earned one."""
        lines = [line for finding in _not_measured(attempt) for line in finding.lines()]
        can_be_accepted = False
        payloads = []
        properties: list[tuple[str, Any]] = []
        for name, measurement in attempt.measurements.items():
            entry = Entry.of(measurement.tree, measurement.budget.track, measurement.budget.depth)
            before, findings = self._against_baseline(item, name, entry, measurement)
            findings = [*measurement.findings, *findings]
            failures = [found for found in findings if found.fails(self._settings.strict)]
            if failures:  # then notes are told here, with the rest
                lines.extend(self._told(name, findings))
                can_be_accepted |= any(found.asks_for_update for found in failures)
            properties.extend(_properties(name, entry))
            wants_reports = bool(self._settings.outputs)
            payloads.append(
                {
                    "name": name,
                    "has_baseline": measurement.budget.baseline,
                    "entry": schema.entry_data(entry)
                    if wants_reports or self._settings.update
                    else None,
                    "before": schema.entry_data(before) if wants_reports and before else None,
                    "count": document(measurement.tree) if wants_reports else None,
                    "findings": findings,
                }
            )
        item.stash[_MEASURED] = json.dumps(payloads)
        others = [
            pair for pair in item.user_properties if not str(pair[0]).startswith(_PROPERTY_PREFIX)
        ]
        item.user_properties[:] = [*others, *properties]
        if can_be_accepted:
            command = update_command(item.path, key_of(item), item.config)
            lines.append(f"If this is intended: {command}")
        return "\n".join(lines)

    def _told(self, name: str, findings: list[Finding]) -> Iterator[str]:
        for finding in sorted(findings, key=lambda finding: finding.is_note):
            headline, *details = finding.lines()
            note = (
                "note (--flops-strict): " if self._settings.strict else "note: "
            ) * finding.is_note
            yield note + (headline if name == Options.name else f"{printable(name)}: {headline}")
            yield from details

    def _against_baseline(
        self, item: pytest.Item, name: str, entry: Entry, measurement: Measurement
    ) -> tuple[Entry | None, list[Finding]]:
        if not measurement.budget.baseline:
            return None, []
        path = baseline_of(item.path)
        baseline = self._baselines.get(path)
        if isinstance(baseline, UnreadableBaseline):
            return None, [Finding(f"{shown(path, item.config)} cannot be read: {baseline}")]
        before = baseline.entries.get(Key(key_of(item), name))
        before = before and in_current_terms(before, measurement.tree)
        if self._settings.update:
            return before, []
        if baseline.needs_repair:
            repair = f"To repair it: {update_command(item.path, None, item.config)}"
            return None, [Finding(f"{shown(path, item.config)} {baseline.problem}", [repair])]
        return before, comparison.compare(before, entry, measurement.budget, measurement.tree)


def _forget(item: pytest.Item) -> None:
    if _ATTEMPT in item.stash:
        item.stash[_ATTEMPT].is_over = True
        item.stash[_ATTEMPT].measurements.clear()
        del item.stash[_ATTEMPT]
    if _MEASURED in item.stash:
        del item.stash[_MEASURED]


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


def _properties(name: str, entry: Entry) -> Iterator[tuple[str, Any]]:
    """JUnit XML lists these with the test."""
    prefix = f"{_PROPERTY_PREFIX}{printable(name)}."
    for which, figure in properties(entry).items():
        yield prefix + which, figure

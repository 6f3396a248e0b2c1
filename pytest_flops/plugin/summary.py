"""What the plugin says at the end of a run: its terminal section and its reports."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import pytest

from pytest_flops.baseline import schema
from pytest_flops.common.text import first_few, plural, printable
from pytest_flops.gate.change import Change, title
from pytest_flops.gate.findings import Finding
from pytest_flops.plugin import messages
from pytest_flops.plugin.naming import UPDATE_FLAG, shown
from pytest_flops.plugin.options import RunSettings
from pytest_flops.plugin.outcomes import Outcome
from pytest_flops.render.changes import Result
from pytest_flops.render.reports import render, tables

Level = Literal["error", "note", "info"]
_COLOURS: dict[Level, dict[str, bool]] = {
    "error": {"red": True},
    "note": {"yellow": True},
    "info": {},
}
_MOST_REMARKS = 10
_Item = TypeVar("_Item")


class _Measured(NamedTuple):
    """A measurement, with the test that took it."""

    test: str
    outcome: Outcome
    sent: messages.MeasurementMessage
    findings: list[Finding]
    fails: bool

    @property
    def title(self) -> str:
        return title(self.test, self.sent["name"])


class Summary:
    """Gathers the lines of the `flops` section, and writes the reports that were asked for."""

    def __init__(self, config: pytest.Config, settings: RunSettings) -> None:
        self._config = config
        self._settings = settings
        self._lines: list[tuple[Level, str]] = []
        self._results: list[Result] = []

    @property
    def has_error(self) -> bool:
        return any(level == "error" for level, _ in self._lines)

    def say(self, level: Level, text: str) -> None:
        self._lines.append((level, printable(text)))

    def first(self, items: Sequence[_Item], most: int) -> Iterator[_Item]:
        """Yield the items to show. If some are left out, add a line that says how many."""
        told = items if self._config.get_verbosity() > 0 else items[:most]
        yield from told
        if len(told) < len(items):
            self.say("info", f"  and {len(items) - len(told)} more, which -v lists")

    def tell_findings(self, outcomes: list[Outcome]) -> None:
        measured = list(self._measured(outcomes))
        if not measured:
            return
        self.say("info", _tally(measured))
        for one in measured:
            if one.fails and not one.outcome.has_failed:
                # pytest shows no message for a test that was skipped or is expected to fail.
                ending = "is expected to fail" if one.outcome.is_expected_to_fail else "was skipped"
                self._tell_notes(f"{one.title} {ending}", one.findings)
            elif not one.fails:
                self._tell_notes(one.title, one.findings)
        passed = [one for one in measured if one.outcome.has_passed and not one.fails]
        self._tell_remarks(passed)
        if any(finding.asks_for_update for one in passed for finding in one.findings):
            self.say("note", f"To bring these baselines up to date: pytest {UPDATE_FLAG}")
        if not self._settings.update:
            self._tell_lacking([one.sent["lacking"] for one in measured if one.sent["lacking"]])

    def _measured(self, outcomes: list[Outcome]) -> Iterator[_Measured]:
        for outcome in outcomes:
            test = f"{shown(outcome.path, self._config)}::{outcome.key}"
            for sent in outcome.measurements:
                findings = [Finding(*finding) for finding in sent["findings"]]
                fails = any(finding.fails(self._settings.strict) for finding in findings)
                yield _Measured(test, outcome, sent, findings, fails)

    def _tell_notes(self, subject: str, findings: list[Finding]) -> None:
        for finding in findings:
            if finding.level != "remark":
                self._tell("note", subject, finding)

    def _tell(self, level: Level, subject: str, finding: Finding) -> None:
        self.say(level, f"note: {subject}: {finding.headline}")
        for line in finding.details:
            self.say("info", line if line.startswith(" ") else f"  {line}")

    def _tell_lacking(self, lacking: list[list[str]]) -> None:
        if lacking:
            names = list(dict.fromkeys(name for names in lacking for name in names))
            entries = plural(len(lacking), "baseline entry lacks", "baseline entries lack")
            self.say(
                "info",
                f"{entries} quantities, which were not compared: {', '.join(names)}. "
                f"An update would record them: pytest {UPDATE_FLAG}",
            )

    def _tell_remarks(self, measured: list[_Measured]) -> None:
        """Print each remark once, however many tests it holds for."""
        titles = defaultdict(list)
        for one in measured:
            for finding in one.findings:
                if finding.level == "remark":
                    titles[finding._replace(details=tuple(finding.details))].append(one.title)
        # Those that ask for an update come first, so that a long list does not hide them.
        ranked = sorted(titles, key=lambda finding: not finding.asks_for_update)
        for finding in self.first(ranked, _MOST_REMARKS):
            self._tell("info", first_few(titles[finding], 1), finding)

    def write_reports(self, outcomes: list[Outcome]) -> None:
        if self._settings.outputs:
            self._results = list(map(_result, self._measured(outcomes)))
        for kind, path in self._settings.outputs:
            if path is not None:
                self._write_report(kind, path)

    def _write_report(self, kind: str, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            text = render(kind, self._results)
            path.write_text(text, "utf-8", errors="backslashreplace", newline="\n")
        except OSError as error:
            self.say("error", f"The {kind} report could not be written: {error}")
        else:
            self.say("info", f"Wrote the {kind} report to {shown(path, self._config)}")

    def write(self, terminal: pytest.TerminalReporter) -> None:
        wants_tables = self._results and ("term", None) in self._settings.outputs
        if self._lines or wants_tables:
            terminal.section("flops")
        if wants_tables:
            width = self._config.get_terminal_writer().fullwidth
            for line in tables(self._results, width).split("\n"):
                terminal.line(line)
        for level, text in self._lines:
            terminal.line(text, **_COLOURS[level])


def _tally(measured: list[_Measured]) -> str:
    failed = sum(one.fails and one.outcome.has_failed for one in measured)
    excused = sum(one.fails for one in measured) - failed
    parts = [f"{failed} failed"] * bool(failed)
    parts += [f"{excused} over budget but skipped or expected to fail"] * bool(excused)
    return f"{plural(len(measured), 'measurement')}, {', '.join(parts) or 'all within budget'}"


def _result(one: _Measured) -> Result:
    sent = one.sent
    before, after = (
        None if data is None else schema.read_entry(data)
        for data in (sent["before"], sent["entry"])
    )
    change = Change(one.test, sent["name"], before, after, sent["has_baseline"])
    assert sent["count"] is not None, "it is sent whenever a report is asked for"
    return Result(change, sent["count"], one.findings, one.fails or one.outcome.has_failed)

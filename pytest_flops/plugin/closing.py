"""The end of a run: baselines, reports and the terminal summary."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_flops.baseline import schema, store
from pytest_flops.common.text import natural, plural, printable
from pytest_flops.gate.change import Change, title
from pytest_flops.gate.findings import Finding
from pytest_flops.plugin.maintenance import Maintenance
from pytest_flops.plugin.naming import UPDATE_FLAG, shown
from pytest_flops.plugin.options import Settings
from pytest_flops.plugin.recorder import Outcome
from pytest_flops.render.changes import Result
from pytest_flops.render.reports import render, tables

_COLOURS = {"error": {"red": True}, "note": {"yellow": True}, "info": {}}


class Closing:
    def __init__(self, config: pytest.Config, settings: Settings, baselines: store.Cache) -> None:
        self._config = config
        self._settings = settings
        self._baselines = baselines
        self._lines: list[tuple[str, str]] = []  # (level, text)
        self._results: list[Result] = []

    @property
    def has_failed(self) -> bool:
        return any(level == "error" for level, _ in self._lines)

    def _say(self, level: str, text: str) -> None:
        self._lines.append((level, printable(text)))

    def close(
        self, outcomes: dict[tuple[Path, str], Outcome], inventories: list[Any], is_clean: bool
    ) -> None:
        in_order = sorted(outcomes, key=lambda test: (test[0], natural(test[1])))
        outcomes = {test: outcomes[test] for test in in_order}
        self._summarise(outcomes)
        maintenance = Maintenance(self._config, self._settings, self._baselines, self._say)
        maintenance.run(outcomes, inventories, is_clean)
        if self._settings.outputs:
            self._results = list(self._full_results(outcomes))
        for kind, path in self._settings.outputs:
            if path is not None:
                self._write_report(kind, path)

    def _measured(
        self, outcomes: dict[tuple[Path, str], Outcome]
    ) -> Iterator[tuple[str, Outcome, dict[str, Any], list[Finding]]]:
        for (path, key), outcome in outcomes.items():
            for measurement in outcome.measurements:
                findings = [Finding(*finding) for finding in measurement["findings"]]
                yield f"{shown(path, self._config)}::{key}", outcome, measurement, findings

    def _fails(self, findings: list[Finding]) -> bool:
        return any(finding.fails(self._settings.strict) for finding in findings)

    def _summarise(self, outcomes: dict[tuple[Path, str], Outcome]) -> None:
        measured = list(self._measured(outcomes))
        if not measured:
            return
        failed = sum(self._fails(findings) for *_, findings in measured)
        verdict = f"{failed} failed" if failed else "all within budget"
        self._say("info", f"{plural(len(measured), 'measurement')}, {verdict}")
        is_outdated = False
        for test, _, measurement, findings in measured:
            for finding in () if self._fails(findings) else findings:
                self._say("note", f"note: {title(test, measurement['name'])}: {finding.headline}")
                for line in finding.details:
                    self._say("info", line if line.startswith(" ") else f"  {line}")
                is_outdated |= finding.asks_for_update
        if is_outdated:
            self._say("note", f"To bring these baselines up to date: pytest {UPDATE_FLAG}")

    def _full_results(self, outcomes: dict[tuple[Path, str], Outcome]) -> Iterator[Result]:
        for test, outcome, sent, findings in self._measured(outcomes):
            before = sent["before"] and schema.read_entry(sent["before"])
            change = Change(
                test, sent["name"], before, schema.read_entry(sent["entry"]), sent["has_baseline"]
            )
            failed = self._fails(findings) or outcome.has_failed
            yield Result(change, sent["count"], findings, failed)

    def _write_report(self, kind: str, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            text = render(kind, self._results)
            path.write_text(text, "utf-8", errors="backslashreplace", newline="\n")
        except OSError as error:
            self._say("error", f"The {kind} report could not be written: {error}")
        else:
            self._say("info", f"Wrote the {kind} report to {shown(path, self._config)}")

    def write_summary(self, terminal: pytest.TerminalReporter) -> None:
        wants_tables = self._results and ("term", None) in self._settings.outputs
        if self._lines or wants_tables:
            terminal.section("flops")
        if wants_tables:
            width = self._config.get_terminal_writer().fullwidth
            for line in tables(self._results, width).split("\n"):
                terminal.line(line)
        for level, text in self._lines:
            terminal.line(text, **_COLOURS[level])

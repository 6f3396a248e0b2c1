"""Bringing baseline files in line with a finished run, as far as its flags allow."""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path

import pytest

from pytest_flops.baseline import codec, pruning, schema, store, update
from pytest_flops.baseline.codec import UnreadableBaseline
from pytest_flops.baseline.entry import Entries, Key
from pytest_flops.baseline.links import Links
from pytest_flops.baseline.paths import baseline_of, orphans
from pytest_flops.common.errors import FlopsError
from pytest_flops.common.text import first_few, plural
from pytest_flops.gate.change import Change, title
from pytest_flops.plugin import messages
from pytest_flops.plugin.naming import UPDATE_FLAG, shown
from pytest_flops.plugin.options import RunSettings
from pytest_flops.plugin.outcomes import Outcome, SourceFiles
from pytest_flops.plugin.summary import Level, Summary

_MOST_STALE_NAMED = 20


class BaselineUpdater:
    """Records and prunes entries, and names the stale ones that it may not delete."""

    def __init__(
        self, config: pytest.Config, settings: RunSettings, baselines: store.Cache, summary: Summary
    ) -> None:
        self._config = config
        self._settings = settings
        self._baselines = baselines
        self._summary = summary
        self._links = Links(config.rootpath)
        self._evidence: dict[Path, pruning.Evidence] = defaultdict(pruning.Evidence)
        self._recorded: dict[Path, Entries] = defaultdict(dict)
        self._stale: list[str] = []
        self._has_written = False

    def add_inventories(self, inventories: list[messages.Inventory], files: SourceFiles) -> None:
        folders = set()
        for inventory in inventories:
            folders |= {files.local(folder, inventory["root"]) for folder in inventory["folders"]}
            for collected in inventory["files"]:
                if files.is_same(file := collected["file"]):
                    evidence = self._evidence[baseline_of(files.local(file["path"], file["root"]))]
                    evidence.tests = {*(evidence.tests or ()), *collected["tests"]}
                    evidence.short_keys |= collected["short_keys"]
        for folder in folders:
            for path in orphans(folder):
                self._evidence[path].is_gone = True

    def add_outcomes(self, outcomes: list[Outcome]) -> None:
        passed = [outcome for outcome in outcomes if outcome.has_passed]
        for outcome in passed:
            if outcome.is_foreign or outcome.is_expected_to_fail:
                continue
            path = baseline_of(outcome.path)
            evidence = self._evidence[path]
            # A skipped subtest may be the one that takes a measurement, so its entry must stay.
            if not outcome.has_skipped:
                names = evidence.measured.setdefault(outcome.key, set())
                names.update(sent["name"] for sent in outcome.measurements)
        if self._settings.update:
            self._gather_entries(outcomes)

    def _gather_entries(self, outcomes: list[Outcome]) -> None:
        by_entry: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
        refused: dict[tuple[Level, str], list[str]] = defaultdict(list)
        for outcome in outcomes:
            if any(sent["has_baseline"] for sent in outcome.measurements):
                by_entry[os.path.realpath(baseline_of(outcome.path)), outcome.key].append(outcome)
        for rivals in by_entry.values():
            is_shared = len({os.path.realpath(outcome.path) for outcome in rivals}) > 1
            for outcome in rivals:
                if reason := _refusal(outcome, is_shared):
                    refused[reason].append(f"{shown(outcome.path, self._config)}::{outcome.key}")
                elif outcome.has_passed:
                    self._recorded[baseline_of(outcome.path)] |= _entries(outcome)
        for (level, why), tests in refused.items():
            self._summary.say(level, f"Not recorded: {first_few(tests, 5)}. {why}")

    def finish(self, is_clean: bool) -> None:
        may_prune = self._settings.prune and is_clean
        for path in sorted(self._evidence):
            self._update(path, may_prune)
        if self._settings.prune and not is_clean:
            self._summary.say("note", "Nothing was pruned, since the run failed or did not finish.")
        elif (self._settings.update or self._settings.prune) and not self._has_written:
            self._summary.say("info", "No baseline file was changed.")
        self._name_stale_entries()

    def _update(self, path: Path, may_prune: bool) -> None:
        baseline, file = self._baselines.get(path), shown(path, self._config)
        recorded = self._recorded[path]
        if isinstance(baseline, UnreadableBaseline) and not recorded:
            if may_prune or self._evidence[path].is_gone:
                text = f"{file} was left as it is, since it cannot be read: {baseline}"
                self._summary.say("note", text)
            return
        known = set() if isinstance(baseline, UnreadableBaseline) else baseline.keys()
        stale = self._stale_entries(path, known | recorded.keys(), may_prune)
        # An entry that is recorded anew under its full key has only moved.
        moved = {key for key, why in stale.items() if why == pruning.MOVED and recorded}
        dead = set(stale) if may_prune else moved
        pruned = self._rewrite(path, recorded, dead) if recorded or dead else set()
        for key in codec.in_order(stale):
            if key in pruned:
                self._summary.say("info", f"Pruned {file}: {title(*key)} ({stale[key]})")
            else:
                self._stale.append(f"  {file}: {title(*key)} ({stale[key]})")

    def _stale_entries(self, path: Path, keys: set[Key], may_prune: bool) -> dict[Key, str]:
        evidence, file = self._evidence[path], shown(path, self._config)
        stale = pruning.stale(keys, evidence)
        if stale and self._links.may_serve_another_file(path, evidence.is_gone):
            return {}
        if may_prune and self._settings.prune_params:
            return stale
        missing_ids = {key for key, why in stale.items() if why == pruning.ID_GONE}
        for key in codec.in_order(missing_ids) if may_prune else ():
            text = f"Kept {file}: {title(*key)} (--flops-prune-params deletes it)"
            self._summary.say("info", text)
        return {key: why for key, why in stale.items() if key not in missing_ids}

    def _rewrite(self, path: Path, recorded: Entries, dead: set[Key]) -> set[Key]:
        file, say = shown(path, self._config), self._summary.say
        try:
            done = update.apply(path, recorded, dead)
        except (FlopsError, OSError) as error:
            say("error", f"{file} was left as it is, and not updated: {error}")
            return set()
        if done.unsettled:
            tests = ", ".join(title(*key) for key in codec.in_order(done.unsettled))
            say(
                "error",
                f"{file} still has its merge conflict: the sides disagree on {tests}, which this "
                f"run did not record. Include that in a run with {UPDATE_FLAG}; if the test is "
                "gone, add --flops-prune.",
            )
        self._has_written |= done.is_written
        parts = [f"{done.added} added"] * bool(done.added)
        parts += [f"{len(done.changed)} changed"] * bool(done.changed)
        parts += ["merge conflict repaired"] * done.repaired
        if parts:
            say("info", f"Updated {file}: {', '.join(parts)}")
        for key in codec.in_order(done.changed):
            change = Change(*key, done.changed[key], recorded[key])
            if percentages := change.summary():
                say("info", f"  {change.title}: {percentages}")
        return done.pruned

    def _name_stale_entries(self) -> None:
        if not self._stale:
            return
        # An update never deletes, so it must be able to pass without doing so.
        fails = self._settings.strict and not self._settings.update
        count = plural(len(self._stale), "stale baseline entry", "stale baseline entries")
        strictly = " (a failure under --flops-strict)" * fails
        text = f"{count}{strictly}. To delete: pytest --flops-prune"
        self._summary.say("error" if fails else "note", text)
        for line in self._summary.first(self._stale, _MOST_STALE_NAMED):
            self._summary.say("info", line)


def _refusal(outcome: Outcome, is_shared: bool) -> tuple[Level, str] | None:
    if outcome.is_expected_to_fail:
        return "note", "A test that is expected to fail is never recorded. Remove its xfail mark."
    if not outcome.has_passed:
        return None
    if outcome.is_foreign:
        return "error", (
            "The worker ran in another copy of the tree, whose test file is not the one here. "
            "Bring that copy up to date, or update without remote workers."
        )
    if is_shared:
        return "error", (
            "These tests have one name, and their files have one baseline file. "
            "Rename one of the tests or one of the files."
        )
    return None


def _entries(outcome: Outcome) -> Entries:
    return {
        Key(outcome.key, sent["name"]): schema.read_entry(sent["entry"])
        for sent in outcome.measurements
        if sent["has_baseline"]
    }

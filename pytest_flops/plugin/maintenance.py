"""Bringing baseline files in line with a finished run, as far as its flags allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from pytest_flops.baseline import codec, pruning, schema, store, update
from pytest_flops.baseline.codec import UnreadableBaseline
from pytest_flops.baseline.entry import Entries, Key
from pytest_flops.baseline.paths import baseline_of
from pytest_flops.common.errors import FlopsError
from pytest_flops.common.text import plural
from pytest_flops.gate.change import title
from pytest_flops.plugin.naming import UPDATE_FLAG, shown
from pytest_flops.plugin.options import Settings
from pytest_flops.plugin.recorder import Outcome

_MOST_STALE_NAMED = 20


class Maintenance:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        baselines: store.Cache,
        say: Callable[[str, str], None],
    ) -> None:
        self._config = config
        self._settings = settings
        self._baselines = baselines
        self._say = say
        self._evidence: dict[Path, pruning.Evidence] = defaultdict(pruning.Evidence)
        self._recorded: dict[Path, Entries] = defaultdict(dict)
        self._stale: list[str] = []
        self._has_written = False

    def run(
        self, outcomes: dict[tuple[Path, str], Outcome], inventories: list[Any], is_clean: bool
    ) -> None:
        option = self._config.option
        if option.collectonly or getattr(option, "setuponly", False):
            return
        self._gather(outcomes, inventories)
        may_prune = self._settings.prune and is_clean
        for path in sorted(self._evidence):
            self._maintain(path, may_prune)
        if self._settings.prune and not is_clean:
            self._say("note", "Nothing was pruned, since the run failed or did not finish.")
        elif (self._settings.update or self._settings.prune) and not self._has_written:
            self._say("info", "No baseline file was changed.")
        self._name_stale_entries()

    def _gather(self, outcomes: dict[tuple[Path, str], Outcome], inventories: list[Any]) -> None:
        for inventory in inventories:
            for path in inventory["orphans"]:
                self._evidence[Path(path)].is_gone = True
            for file, tests in inventory["tests"].items():
                evidence = self._evidence[baseline_of(Path(file))]
                evidence.tests = {*(evidence.tests or ()), *tests}
        for (file, test), outcome in outcomes.items():
            if not outcome.is_recordable:
                continue
            path = baseline_of(file)
            evidence = self._evidence[path]
            if not outcome.has_skipped:  # a skipped subtest may be the one that measures
                evidence.measured[test] = {sent["name"] for sent in outcome.measurements}
            for sent in outcome.measurements if self._settings.update else ():
                if sent["has_baseline"]:
                    self._recorded[path][Key(test, sent["name"])] = schema.read_entry(sent["entry"])

    def _maintain(self, path: Path, may_prune: bool) -> None:
        baseline, file = self._baselines.get(path), shown(path, self._config)
        evidence, recorded = self._evidence[path], self._recorded[path]
        if isinstance(baseline, UnreadableBaseline) and not recorded:
            if may_prune or evidence.is_gone:
                self._say("note", f"{file} was left as it is, since it cannot be read: {baseline}")
            return
        known = set() if isinstance(baseline, UnreadableBaseline) else baseline.keys()
        stale = pruning.stale(known, evidence)
        missing_ids = {key for key, why in stale.items() if why == pruning.ID_GONE}
        if not (may_prune and self._settings.prune_params):
            stale = {key: why for key, why in stale.items() if key not in missing_ids}
            for key in codec.in_order(missing_ids) if may_prune else ():
                self._say("info", f"Kept {file}: {title(*key)} (--flops-prune-params deletes it)")
        dead = stale if may_prune else {}
        pruned = self._rewrite(path, recorded, dead) if recorded or dead else set()
        for key in codec.in_order(stale):
            if key in pruned:
                self._say("info", f"Pruned {file}: {title(*key)} ({stale[key]})")
            else:
                self._stale.append(f"{file}: {title(*key)} ({stale[key]})")

    def _rewrite(self, path: Path, recorded: Entries, dead: dict[Key, str]) -> set[Key]:
        file = shown(path, self._config)
        try:
            done = update.apply(path, recorded, dead.keys())
        except (FlopsError, OSError) as error:
            self._say("error", f"{file} was left as it is, and not updated: {error}")
            return set()
        if done.unsettled:
            tests = ", ".join(title(*key) for key in codec.in_order(done.unsettled))
            self._say(
                "error",
                f"{file} still has its merge conflict: the sides disagree on {tests}, which this "
                f"run did not record. Include that in a run with {UPDATE_FLAG}; if the test is "
                "gone, add --flops-prune.",
            )
        self._has_written |= done.is_written
        parts = [f"{done.added} added"] * bool(done.added)
        parts += [f"{done.changed} changed"] * bool(done.changed)
        parts += ["merge conflict repaired"] * done.repaired
        if parts:
            self._say("info", f"Updated {file}: {', '.join(parts)}")
        return done.pruned

    def _name_stale_entries(self) -> None:
        if not self._stale:
            return
        # An update never deletes, so it must be able to pass without doing so.
        level = "error" if self._settings.strict and not self._settings.update else "note"
        count = plural(len(self._stale), "stale baseline entry", "stale baseline entries")
        strictly = " (a failure under --flops-strict)" if level == "error" else ""
        self._say(level, f"{count}{strictly}. To delete: pytest --flops-prune")
        is_verbose = self._config.get_verbosity() > 0
        named = self._stale if is_verbose else self._stale[:_MOST_STALE_NAMED]
        for line in named:
            self._say("info", f"  {line}")
        if len(named) < len(self._stale):
            self._say("info", f"  and {len(self._stale) - len(named)} more, which -v lists")

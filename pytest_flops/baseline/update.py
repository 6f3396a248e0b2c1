"""Recording and pruning the entries of one baseline file."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_flops.baseline import store
from pytest_flops.baseline.entry import Entries, Entry, Key


@dataclass
class Update:
    """What `apply` did to a file."""

    added: int = 0
    # This gives each changed entry's earlier version, or None if a merge had left two.
    changed: dict[Key, Entry | None] = field(default_factory=dict)
    pruned: set[Key] = field(default_factory=set)
    repaired: bool = False
    # A merge left these entries disputed and the run did not record them, so nothing was written.
    unsettled: set[Key] = field(default_factory=set)

    @property
    def is_written(self) -> bool:
        return bool(self.added or self.changed or self.pruned or self.repaired)


def apply(path: Path, recorded: Entries, dead: Collection[Key]) -> Update:
    """Merge entries into the file as it is now, since another process may have changed it."""
    with store.locked(path):
        baseline = store.read(path)
        if unsettled := baseline.disputed - recorded.keys() - set(dead):
            return Update(unsettled=set(unsettled))
        known = baseline.keys()
        # New counting rules that moved no figure are no reason to rewrite a user's file.
        recorded = recorded | {
            key: entry
            for key, entry in baseline.entries.items()
            if key in recorded and replace(recorded[key], rules=entry.rules) == entry
        }
        update = Update(
            added=len(recorded.keys() - known),
            changed={
                key: baseline.entries.get(key)
                for key in known & recorded.keys()
                if baseline.entries.get(key) != recorded[key]
            },
            pruned=known.intersection(dead),
            repaired=baseline.needs_repair,
        )
        if update.is_written:
            kept = {key: entry for key, entry in baseline.entries.items() if key not in dead}
            store.replace(path, kept | recorded)
        return update

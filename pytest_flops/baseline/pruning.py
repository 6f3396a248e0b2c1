"""Which entries are certainly dead. Any doubt keeps an entry."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from pytest_flops.baseline.entry import Key
from pytest_flops.baseline.paths import function_of

FILE_GONE = "its test file is gone"
FUNCTION_GONE = "its test is gone"
NOT_MEASURED = "its test passed without taking this measurement"
ID_GONE = "its test has no such parameter id"
MOVED = "its test is now recorded under its full name"


@dataclass
class Evidence:
    """What a run learnt about one test file."""

    is_gone: bool = False
    # These are all the file's tests, or None unless it was fully collected.
    tests: set[str] | None = None
    # This gives each nested test the key that format 1 may have recorded it under.
    short_keys: dict[str, str] = field(default_factory=dict)
    # This gives each test that wholly passed the names of its measurements.
    measured: dict[str, set[str]] = field(default_factory=dict)


def stale(keys: Collection[Key], evidence: Evidence) -> dict[Key, str]:
    """Return each entry that no longer has a test, with the reason."""
    heirs = defaultdict(list)
    for test, short_key in evidence.short_keys.items():
        heirs[short_key].append(test)
    functions = set(map(function_of, [*(evidence.tests or ()), *heirs]))

    def is_not_measured(key: Key) -> bool:
        return key.test in evidence.measured and key.name not in evidence.measured[key.test]

    def reason(key: Key) -> str | None:
        if evidence.is_gone:
            return FILE_GONE
        if key.test in evidence.measured:
            return NOT_MEASURED if is_not_measured(key) else None
        if evidence.tests is None or key.test in evidence.tests:
            return None
        if key.test in heirs:
            full_keys = [Key(test, key.name) for test in heirs[key.test]]
            if all(map(is_not_measured, full_keys)):
                return NOT_MEASURED
            return (
                MOVED if all(full in keys or is_not_measured(full) for full in full_keys) else None
            )
        return ID_GONE if function_of(key.test) in functions else FUNCTION_GONE

    return {key: why for key in keys if (why := reason(key))}

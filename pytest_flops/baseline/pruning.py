"""Which entries are certainly dead. Any doubt keeps an entry."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_flops.baseline.entry import Key
from pytest_flops.baseline.paths import function_of

FILE_GONE = "its test file is gone"
FUNCTION_GONE = "its test is gone"
NOT_MEASURED = "its test passed without taking this measurement"
ID_GONE = "its test has no such parameter id"


@dataclass
class Evidence:
    """What a run learnt about one test file."""

    is_gone: bool = False
    tests: set[str] | None = None  # all that the file has, if it was fully collected
    measured: dict[str, set[str]] = field(default_factory=dict)  # by each test that wholly passed


def stale(keys: Iterable[Key], evidence: Evidence) -> dict[Key, str]:
    """Each entry that has no test, with the reason."""
    functions = set(map(function_of, evidence.tests or ()))

    def reason(key: Key) -> str | None:
        if evidence.is_gone:
            return FILE_GONE
        if key.test in evidence.measured:
            return None if key.name in evidence.measured[key.test] else NOT_MEASURED
        if evidence.tests is None or key.test in evidence.tests:
            return None
        return ID_GONE if function_of(key.test) in functions else FUNCTION_GONE

    return {key: why for key in keys if (why := reason(key))}

"""A baseline file's bytes, and the entries that they hold."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pytest_flops.baseline import conflicts, schema
from pytest_flops.baseline.entry import Entries, Key
from pytest_flops.common.errors import FlopsError
from pytest_flops.common.text import natural

FORMAT = 1
LARGEST_FILE = 64 << 20
RESTORE = (
    "Restore it from version control, or delete it and record it anew with "
    "pytest --flops-update-baseline."
)


class UnreadableBaseline(FlopsError):
    def __init__(self, problem: str, remedy: str = RESTORE) -> None:
        super().__init__(f"{problem}. {remedy}")


@dataclass(frozen=True)
class Baseline:
    entries: Entries = field(default_factory=dict)
    has_markers: bool = False  # git's, from a merge conflict
    disputed: frozenset[Key] = frozenset()  # the sides of the conflict disagree on these

    def keys(self) -> set[Key]:
        return {*self.entries, *self.disputed}


def too_large() -> UnreadableBaseline:
    return UnreadableBaseline(
        f"it is over the limit of {LARGEST_FILE >> 20} MiB",
        f"Record fewer modules with flops_budget(depth=...), or split the test file. {RESTORE}",
    )


def decode(content: bytes) -> Baseline:
    if len(content) > LARGEST_FILE:
        raise too_large()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise UnreadableBaseline(f"byte {error.start} is not valid text") from None
    try:
        sides = conflicts.sides(text)
    except ValueError as error:
        raise UnreadableBaseline(str(error)) from None
    if sides is None:
        return Baseline(_entries(text))
    try:
        ours, theirs = map(_entries, sides)
    except UnreadableBaseline as error:
        error.args = (f"on one side of its merge conflict, {error}",)
        raise
    disputed = frozenset(key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key])
    agreed = {key: entry for key, entry in (ours | theirs).items() if key not in disputed}
    return Baseline(agreed, has_markers=True, disputed=disputed)


def _entries(text: str) -> Entries:
    try:
        return _read(json.loads(text, object_pairs_hook=_without_repeats))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise UnreadableBaseline(f"it is not valid JSON at {place} ({error.msg})") from None
    except RecursionError:
        raise UnreadableBaseline("it is nested too deeply") from None
    except schema.Misshapen as error:
        raise UnreadableBaseline(str(error)) from None
    except ValueError:
        raise UnreadableBaseline("it holds a number of thousands of digits") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    if len(data) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise schema.Misshapen(f"the key {key!r:.200} stands twice in one object")
    return data


def _read(data: Any) -> Entries:
    version = schema.as_object(data, "the top level").get("format")
    if type(version) is int and version > FORMAT:
        raise UnreadableBaseline(
            f"it has the newer format {version}, and this pytest-flops reads up to format {FORMAT}",
            "Upgrade pytest-flops.",
        )
    known = (lambda value: type(value) is int and value == FORMAT, "a known format number")
    tests = schema.checked(data, {"format": known, "tests": schema.OBJECT}, "the top level")[
        "tests"
    ]
    return {
        Key(test, name): schema.read_entry(entry, f"tests > {test!r:.200} > {name!r:.200}")
        for test, measurements in tests.items()
        for name, entry in schema.as_object(measurements, f"tests > {test!r:.200}").items()
    }


def encode(entries: Entries) -> bytes:
    tests: dict[str, dict[str, Any]] = {}
    for key in in_order(entries):
        tests.setdefault(key.test, {})[key.name] = schema.entry_data(entries[key])
    text = _indented({"format": FORMAT, "tests": tests}, level=0) + "\n"
    return text.encode("utf-8", "backslashreplace")  # a lone surrogate becomes its JSON escape


def in_order(keys: Any) -> list[Key]:
    return sorted(keys, key=lambda key: (natural(key.test), natural(key.name)))


_ENTRY_LEVEL = 3
_one_line = json.JSONEncoder(ensure_ascii=False).encode


def _indented(data: dict[str, Any], level: int) -> str:
    """A line for each of an entry's fields, and one for each module."""

    def value(key: str, item: Any) -> str:
        is_open = level < _ENTRY_LEVEL or (level == _ENTRY_LEVEL and key == "modules")
        is_object = isinstance(item, dict) and item
        return _indented(item, level + 1) if is_open and is_object else _one_line(item)

    margin = "  " * level
    lines = [f"{margin}  {_one_line(key)}: {value(key, item)}" for key, item in data.items()]
    return "{\n" + ",\n".join(lines) + f"\n{margin}}}"

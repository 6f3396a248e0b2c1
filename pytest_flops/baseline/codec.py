"""A baseline file's bytes, and the entries that they hold."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from pytest_flops.baseline import conflicts, schema
from pytest_flops.baseline.entry import Entries, Entry, Key
from pytest_flops.baseline.schema import FORMAT
from pytest_flops.common.checks import Check
from pytest_flops.common.errors import FlopsError
from pytest_flops.common.text import natural

LARGEST_FILE = 64 << 20
# A short label such as `layers.{0..999999}` stands for many modules, and each takes memory.
LARGEST_UNFOLDED = 256 << 20
RESTORE = (
    "Restore it from version control, or delete it and record it anew with "
    "pytest --flops-update-baseline."
)


class UnreadableBaseline(FlopsError):
    """A file that is damaged, too large or too new, and so must not be overwritten."""

    def __init__(self, problem: str, remedy: str = RESTORE) -> None:
        super().__init__(f"{problem}. {remedy}")


@dataclass(frozen=True)
class Baseline:
    """The content of one file, which a merge may have left with two versions of an entry."""

    entries: Entries = field(default_factory=dict)
    # This says what a merge did to the file, and follows the file's name in a sentence.
    problem: str = ""
    # The sides of a merge disagree on these entries, so only a new count can settle them.
    disputed: frozenset[Key] = frozenset()
    size: int = field(default=0, compare=False)  # The unfolded entries take about so many bytes.

    @property
    def needs_repair(self) -> bool:
        return bool(self.problem)

    def keys(self) -> set[Key]:
        return {*self.entries, *self.disputed}


def _too_large(problem: str) -> UnreadableBaseline:
    return UnreadableBaseline(
        problem,
        f"Record fewer modules with flops_budget(depth=...), or split the test file. {RESTORE}",
    )


def decode(content: bytes, taken: int = 0) -> Baseline:
    """Read a file's bytes. Other files that are held with it have `taken` bytes of the limit."""
    if len(content) > LARGEST_FILE:
        raise _too_large(f"it is over the limit of {LARGEST_FILE >> 20} MiB")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise UnreadableBaseline(f"byte {error.start} is not valid text") from None
    try:
        sides = conflicts.sides(text)
    except ValueError as error:
        raise UnreadableBaseline(str(error)) from None
    try:
        found = [_read(side, taken, is_merged=sides is not None) for side in sides or [text]]
    except UnreadableBaseline as error:
        if sides is not None:
            error.args = (f"on one side of its merge conflict, {error}",)
        raise
    versions = defaultdict(list)
    for key, entry in (pair for side in found for pair in side.entries):
        versions[key].append(entry)
    agreed = {key: entry for key, seen in versions.items() if (entry := _agreed(seen))}
    problem = "repeats a key, as a merge can leave it" if found[0].has_repeats else ""
    disputed, size = frozenset(versions.keys() - agreed), sum(side.size for side in found)
    return Baseline(agreed, "has a merge conflict" if sides else problem, disputed, size)


def _agreed(versions: list[Entry | None]) -> Entry | None:
    return versions[0] if all(entry == versions[0] for entry in versions) else None


class _Repeating(dict[str, object]):
    """A JSON object in which some key stands twice."""

    def __init__(self, pairs: list[tuple[str, object]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


@dataclass
class _Side:
    """The entries of one JSON text, repeats included. One that a merge has garbled is None."""

    entries: list[tuple[Key, Entry | None]] = field(default_factory=list)
    has_repeats: bool = False
    size: int = 0

    def as_object(self, pairs: list[tuple[str, object]]) -> dict[str, object]:
        members = dict(pairs)
        if len(members) == len(pairs):
            return members
        self.has_repeats = True
        return _Repeating(pairs)


def _read(text: str, taken: int, is_merged: bool) -> _Side:
    side = _Side()
    try:
        data = json.loads(text, object_pairs_hook=side.as_object)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise UnreadableBaseline(f"it is not valid JSON at {place} ({error.msg})") from None
    except RecursionError:
        raise UnreadableBaseline("it is nested too deeply") from None
    except ValueError:
        raise UnreadableBaseline("it holds a number of thousands of digits") from None
    try:
        version = _format_of(data)
        measurements = list(_measurements(data["tests"]))
        side.size = sum(schema.size_of(entry_data, version) for _, entry_data, _ in measurements)
        if taken + side.size > LARGEST_UNFOLDED:
            others = ", with those of the files before it," if side.size <= LARGEST_UNFOLDED else ""
            raise _too_large(
                f"its labels{others} stand for too many modules, which would unfold past the "
                f"limit of {LARGEST_UNFOLDED >> 20} MiB"
            )
        for key, entry_data, place in measurements:
            try:
                entry = schema.read_entry(entry_data, place, version)
            except schema.Misshapen as error:
                side.has_repeats |= isinstance(error, schema.RepeatedModule)
                if not (is_merged or side.has_repeats):
                    raise
                side.entries.append((key, None))
            else:
                is_garbled = side.has_repeats and _repeats_a_key(entry_data)
                side.entries.append((key, None if is_garbled else entry))
    except schema.Misshapen as error:
        raise UnreadableBaseline(str(error)) from None
    return side


def _format_of(data: object) -> int:
    version = schema.as_object(data, "the top level").get("format")
    if type(version) is int and version > FORMAT:
        raise UnreadableBaseline(
            f"it has the newer format {version}, and this pytest-flops reads up to format {FORMAT}",
            "Upgrade pytest-flops.",
        )
    if isinstance(data, _Repeating):
        raise schema.Misshapen("a key stands twice at the top level")
    known = Check(lambda value: type(value) is int and value >= 1, "a known format number")
    members = schema.checked(data, {"format": known, "tests": schema.OBJECT}, "the top level")
    return int(members["format"])


def _measurements(tests: object) -> Iterator[tuple[Key, object, str]]:
    for test, measurements in _members(tests, "tests"):
        place = f"tests > {test!r:.200}"
        for name, data in _members(measurements, place):
            yield Key(test, name), data, f"{place} > {name!r:.200}"


def _members(data: object, place: str) -> Iterable[tuple[str, object]]:
    return data.pairs if isinstance(data, _Repeating) else schema.as_object(data, place).items()


def _repeats_a_key(data: object) -> bool:
    if not isinstance(data, dict):
        return False
    return isinstance(data, _Repeating) or any(map(_repeats_a_key, data.values()))


def encode(entries: Entries) -> bytes:
    tests: dict[str, dict[str, object]] = {}
    for key in in_order(entries):
        tests.setdefault(key.test, {})[key.name] = schema.entry_data(entries[key])
    text = (
        _indented({"format": schema.format_for(entries.values()), "tests": tests}, level=0) + "\n"
    )
    # A lone surrogate cannot be encoded, and this error handler writes its JSON escape.
    return text.encode("utf-8", "backslashreplace")


def in_order(keys: Iterable[Key]) -> list[Key]:
    return sorted(keys, key=lambda key: (natural(key.test), natural(key.name)))


_ENTRY_LEVEL = 3
_one_line = json.JSONEncoder(ensure_ascii=False).encode


def _indented(data: Mapping[str, object], level: int) -> str:
    """Write JSON with a line for each of an entry's fields, and a line for each module."""

    def value(key: str, item: object) -> str:
        is_open = level < _ENTRY_LEVEL or (level == _ENTRY_LEVEL and key == "modules")
        if is_open and isinstance(item, dict) and item:
            return _indented(item, level + 1)
        return _one_line(item)

    margin = "  " * level
    lines = [f"{margin}  {_one_line(key)}: {value(key, item)}" for key, item in data.items()]
    return "{\n" + ",\n".join(lines) + f"\n{margin}}}"

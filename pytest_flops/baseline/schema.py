"""An entry as JSON data, and back. Reading accepts nothing that writing would lose."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pytest_flops.baseline.entry import Entry, Line
from pytest_flops.common.text import natural

_LARGEST = 10**60
_LINE_KEYS = ("class", *Line._fields[1:])


class Misshapen(ValueError):
    """Data that is valid JSON and no baseline. The message gives the place."""


def entry_data(entry: Entry) -> dict[str, Any]:
    return {
        "inputs": [list(shape) for shape in entry.inputs],
        "training": entry.training,
        "params": entry.params,
        "rules": entry.rules,
        "libraries": dict(sorted(entry.libraries.items())),
        "reads_values": entry.reads_values,
        "depth": entry.depth,
        "modules": {
            path: dict(zip(_LINE_KEYS, entry.modules[path], strict=True))
            for path in sorted(entry.modules, key=natural)
        },
    }


def read_entry(data: Any, place: str = "the entry") -> Entry:
    fields = checked(data, _ENTRY, place)
    modules = {
        path: Line(*checked(line, _LINE, f"{place} > modules > {path!r:.200}").values())
        for path, line in fields["modules"].items()
    }
    if "" not in modules:
        raise Misshapen(f'{place} > modules lacks the whole model\'s line, whose key is ""')
    if len({figure is None for line in modules.values() for figure in line[2::2]}) > 1:
        raise Misshapen(f"{place} > modules has some backward figures and lacks others")
    fields.update(inputs=tuple(map(tuple, fields["inputs"])), modules=modules)
    return Entry(**fields)


Check = tuple[Callable[[Any], bool], str]


def checked(data: Any, checks: Mapping[str, Check], place: str) -> dict[str, Any]:
    """An object with exactly these keys, in their order."""
    as_object(data, place)
    for key, (is_valid, expected) in checks.items():
        if key not in data:
            raise Misshapen(f"{place} lacks {key!r}")
        if not is_valid(data[key]):
            raise Misshapen(f"{place} > {key} is not {expected}")
    if len(data) > len(checks):
        raise Misshapen(f"{place} has the unknown key {min(data.keys() - checks.keys())!r:.200}")
    return {key: data[key] for key in checks}


def as_object(data: Any, place: str) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise Misshapen(f"{place} is not an object")
    return data


def _is_whole(value: Any) -> bool:
    return type(value) is int and 0 <= value < _LARGEST


def _are_shapes(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(shape, list) and all(map(_is_whole, shape)) for shape in value
    )


WHOLE: Check = (_is_whole, "a whole number of 0 or more")
OBJECT: Check = (lambda value: isinstance(value, dict), "an object")
_WHOLE_OR_NULL: Check = (lambda value: value is None or _is_whole(value), "a whole number or null")
_LINE: dict[str, Check] = {
    "class": (lambda value: isinstance(value, str), "a string"),
    "forward": WHOLE,
    "backward": _WHOLE_OR_NULL,
    "matmul_forward": WHOLE,
    "matmul_backward": _WHOLE_OR_NULL,
}
_ENTRY: dict[str, Check] = {
    "inputs": (_are_shapes, "a list of shapes"),
    "training": (lambda value: isinstance(value, bool | None), "true, false or null"),
    "params": WHOLE,
    "rules": WHOLE,
    "libraries": (
        lambda value: isinstance(value, dict) and all(isinstance(v, str) for v in value.values()),
        "an object of version strings",
    ),
    "reads_values": (lambda value: isinstance(value, bool), "true or false"),
    "depth": _WHOLE_OR_NULL,
    "modules": OBJECT,
}

"""An entry as JSON data, and back. Reading accepts nothing that writing would lose."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pytest_flops.baseline.entry import Entry, Line, folded_lines
from pytest_flops.baseline.figures import (
    ALWAYS_RECORDED,
    PASS_FIGURES,
    PROGRAM_OF,
    RECORDED,
    UNCOUNTED,
)
from pytest_flops.baseline.routing import Routing
from pytest_flops.common.checks import FLAG, Check, is_count, is_mapping_of, optional
from pytest_flops.common.folding import unfolded, unfolded_size
from pytest_flops.common.text import natural
from pytest_flops.model.quantities import QUANTITIES, quantity_of

FORMAT = 3
_LARGEST = 10**60
_MODULE_BYTES = 100  # Python takes about this much for each module of an entry, beside its path.
_FLAT = [name for name in RECORDED if name not in PASS_FIGURES]
# An entry lists its figures with the flat ones first, and those that have parts after them.
_WHOLE_MODEL = sorted(_FLAT, key=lambda name: "." in name or QUANTITIES[name].is_split)
_IN_MODULES = [name for name in _WHOLE_MODEL if name not in ALWAYS_RECORDED]


class Misshapen(ValueError):
    """Data that is valid JSON and no baseline. The message gives the place."""


class RepeatedModule(Misshapen):
    """Two lines of an entry stand for one module, as a merge can leave them."""


def format_for(entries: Iterable[Entry]) -> int:
    """Return the oldest format that can hold these entries, so that older releases read it too."""
    for entry in entries:
        has_device = (entry.device, entry.estimate) != (None, None)
        if has_device or not (entry.known | entry.unknown).isdisjoint(_FIGURES_SINCE_3):
            return 3
    return 2


def entry_data(entry: Entry, fold: bool = True) -> dict[str, object]:
    lines = folded_lines(entry.modules) if fold else entry.modules
    tracked = [name for name in _WHOLE_MODEL if name in entry.known or name in entry.unknown]
    dtypes, routing = entry.input_dtypes, entry.routing
    return {
        "inputs": [list(shape) for shape in entry.inputs],
        **({} if dtypes is None else {"input_dtypes": list(dtypes)}),
        "training": entry.training,
        **({} if entry.device is None else {"device": entry.device}),
        **_nested(entry, entry.root, tracked),
        "rules": entry.rules,
        **({} if entry.estimate is None else {"estimate": entry.estimate}),
        "libraries": dict(sorted(entry.libraries.items())),
        "reads_values": entry.reads_values,
        **({} if routing is None else {"routing": routing._asdict()}),
        "depth": entry.depth,
        "modules": {
            label: _line_data(entry, lines[label], is_root=not label)
            for label in sorted(lines, key=_by_first_path)
        },
    }


def _by_first_path(label: str) -> tuple[object, str]:
    return natural(re.sub(r"\{([0-9]+)[0-9.,]*\}", r"\1", label)), label


def _line_data(entry: Entry, line: Line, is_root: bool) -> dict[str, object]:
    """Lay out a module's line. The whole model's omits the figures that stand above it."""
    others = (name for name in _IN_MODULES if line[name] != _default(line, name, entry.known))
    return {
        "class": line.kind,
        **({"sum_of": line.sum_of} if line.sum_of else {}),
        **_nested(entry, line, [*PASS_FIGURES, *(() if is_root else others)]),
    }


def _default(line: Line, name: str, known: Collection[str]) -> int:
    """Return what a line means by omitting a figure: 0, or that one device does all the work."""
    return line[PROGRAM_OF[name]] if name in PROGRAM_OF and name in known else 0


def _nested(entry: Entry, line: Line, names: Iterable[str]) -> dict[str, object]:
    """Lay out figures by name, with an object for each quantity that has parts."""
    data: dict[str, object] = {}
    parts: dict[str, dict[str, int | None]] = defaultdict(dict)
    for name in names:
        family, _, part = name.partition(".")
        figure = None if name in entry.unknown and not line[name] else line[name]
        if part:
            parts[family][part] = figure
            data[family] = parts[family]
        elif QUANTITIES[name].is_split and figure is not None:
            data[name] = line.parts(name)
        else:
            data[name] = figure
    return data


def size_of(data: object, version: int) -> int:
    """Estimate the bytes that an entry takes once its labels are unfolded, without doing so."""
    labels = data.get("modules") if isinstance(data, dict) else None
    if version == 1 or not isinstance(labels, dict):
        return 0
    return sum(paths * (_MODULE_BYTES + length) for paths, length in map(unfolded_size, labels))


def read_entry(data: object, place: str = "the entry", version: int = FORMAT) -> Entry:
    fields = checked(data, _ENTRY, place, _OPTIONAL_IN_ENTRY[version])
    if "" not in fields["modules"]:
        raise Misshapen(f'{place} > modules lacks the whole model\'s line, whose key is ""')
    root = checked(fields["modules"][""], _LINE, f"{place} > modules > ''")
    whole = dict(_flattened(root | fields))
    known = frozenset(name for name in RECORDED if whole.get(name) is not None)
    modules = {"": Line(root["class"], {name: n for name, n in whole.items() if n})}
    counted = set()
    for label, line_data in fields["modules"].items():
        where = f"{place} > modules > {label!r:.200}"
        line = checked(line_data, _LINE, where, _OPTIONAL_IN_LINE[version])
        counted |= {line[name] is None for name in PASS_FIGURES if QUANTITIES[name].needs_backward}
        if label:
            paths = _paths(label, where) if version > 1 else [label]
            expected = len(modules) + len(paths)
            modules.update(zip(paths, itertools.repeat(_line(line, known))))
            if len(modules) < expected:
                raise RepeatedModule(f"{where} stands for a module that has another line")
    if len(counted) > 1:
        raise Misshapen(f"{place} > modules has some backward figures and lacks others")
    return Entry(
        inputs=tuple(map(tuple, fields["inputs"])),
        training=fields["training"],
        rules=fields["rules"],
        libraries=fields["libraries"],
        reads_values=fields["reads_values"],
        depth=fields["depth"],
        modules=modules,
        known=known,
        unknown=frozenset(name for name, figure in whole.items() if figure is None),
        input_dtypes=tuple(fields["input_dtypes"]) if "input_dtypes" in fields else None,
        routing=Routing(**fields["routing"]) if "routing" in fields else None,
        device=fields.get("device"),
        estimate=fields.get("estimate"),
    )


def _paths(label: str, place: str) -> list[str]:
    try:
        return unfolded(label)
    except ValueError as error:
        raise Misshapen(f"{place} {error}") from None


def _line(data: Mapping[str, Any], known: Collection[str]) -> Line:
    figures = {name: figure or 0 for name, figure in _flattened(data)}
    given = Line(data["class"], figures)
    defaults = {name: _default(given, name, known) for name in PROGRAM_OF}
    nonzero = {name: figure for name, figure in (defaults | figures).items() if figure}
    return Line(data["class"], nonzero, data.get("sum_of", 0))


def _flattened(data: Mapping[str, Any]) -> Iterator[tuple[str, int | None]]:
    """Yield the figures among an object's members, which have been checked."""
    for key, value in data.items():
        if key in _FIGURES and isinstance(value, dict):
            yield from ((f"{key}.{part}", figure) for part, figure in value.items())
            if key in QUANTITIES:
                yield key, sum(value.values())
        elif key in _FIGURES:
            yield key, value


def checked(
    data: object,
    required: Mapping[str, Check],
    place: str,
    allowed: Mapping[str, Check] | None = None,
) -> dict[str, Any]:
    """Return the object's members if it has the required keys, and otherwise only allowed ones."""
    members = as_object(data, place)
    for key in required:
        if key not in members:
            raise Misshapen(f"{place} lacks {key!r}")
    for key, value in members.items():
        check = required.get(key) or (allowed or {}).get(key)
        if check is None:
            raise Misshapen(f"{place} has the unknown key {key!r:.200}")
        if not check.is_valid(value):
            raise Misshapen(f"{place} > {key} is not {check.expected}")
    return members


def as_object(data: object, place: str) -> dict[str, object]:
    if not isinstance(data, dict):
        raise Misshapen(f"{place} is not an object")
    return data


def _is_whole(value: object) -> bool:
    return is_count(value) and int(value) < _LARGEST


def _list_of(check: Check, expected: str) -> Check:
    return Check(
        lambda value: isinstance(value, list) and all(map(check.is_valid, value)), expected
    )


def _object_of(check: Check, expected: str, keys: Collection[str] | None = None) -> Check:
    def is_valid(value: object) -> bool:
        has_keys = isinstance(value, dict) and (keys is None or value.keys() <= set(keys))
        return has_keys and is_mapping_of(value, str, check.is_valid)

    return Check(is_valid, expected)


def _figure_check(family: str) -> Check:
    if family not in QUANTITIES:
        parts = [name.partition(".")[2] for name in RECORDED if quantity_of(name).family == family]
        return _object_of(_WHOLE_OR_NULL, f"an object with {', '.join(parts)}", parts)
    if QUANTITIES[family].is_split:
        return optional(_object_of(_WHOLE, "an object of whole numbers, or null"))
    is_certain = family in ALWAYS_RECORDED and not QUANTITIES[family].needs_backward
    return _WHOLE if is_certain else _WHOLE_OR_NULL


OBJECT = Check(lambda value: isinstance(value, dict), "an object")
_TEXT = Check(lambda value: isinstance(value, str), "a string")
_WHOLE = Check(_is_whole, "a whole number of 0 or more")
_WHOLE_OR_NULL = Check(optional(_WHOLE).is_valid, "a whole number or null")
_FIGURES = {family: _figure_check(family) for family in (QUANTITIES[n].family for n in RECORDED)}
_FIGURES_SINCE_3 = {
    name: _FIGURES[name] for name in RECORDED if name in UNCOUNTED or QUANTITIES[name].needs_device
}
_FIGURES_SINCE_2 = {
    key: check
    for key, check in _FIGURES.items()
    if key not in (*ALWAYS_RECORDED, *_FIGURES_SINCE_3)
}
_LINE = {"class": _TEXT, **{name: _FIGURES[name] for name in PASS_FIGURES}}
_LINE_SINCE_2 = {"sum_of": _WHOLE, **_FIGURES_SINCE_2}
_ENTRY = {
    "inputs": _list_of(_list_of(_WHOLE, "a shape"), "a list of shapes"),
    "training": Check(optional(FLAG).is_valid, "true, false or null"),
    "params": _WHOLE,
    "rules": _WHOLE,
    "libraries": _object_of(_TEXT, "an object of version strings"),
    "reads_values": Check(FLAG.is_valid, "true or false"),
    "depth": _WHOLE_OR_NULL,
    "modules": OBJECT,
}
_ENTRY_SINCE_2 = {
    "input_dtypes": _list_of(_TEXT, "a list of dtypes"),
    "routing": Check(
        lambda value: (
            isinstance(value, dict)
            and value.keys() == set(Routing._fields)
            and all(map(_TEXT.is_valid, value.values()))
        ),
        f"an object with the checksums {' and '.join(Routing._fields)}",
    ),
    **_FIGURES_SINCE_2,
}
# These are the keys that may stand beside the required ones, by the file's format.
_OPTIONAL_IN_LINE = {1: {}, 2: _LINE_SINCE_2, 3: _LINE_SINCE_2 | _FIGURES_SINCE_3}
_OPTIONAL_IN_ENTRY = {
    1: {},
    2: _ENTRY_SINCE_2,
    3: {**_ENTRY_SINCE_2, **_FIGURES_SINCE_3, "device": _TEXT, "estimate": _TEXT},
}

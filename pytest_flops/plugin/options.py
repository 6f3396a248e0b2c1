"""Command-line flags and ini keys."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import pytest

from pytest_flops.baseline.paths import FOLDER

if TYPE_CHECKING:
    from pytest_flops.devices import Device

DeviceOption: TypeAlias = "Device | Literal['cpu', 'cuda'] | None"
_SUFFIXES = {"term": None, "json": "json", "markdown": "md", "html": "html"}
_WRONG_TYPE = (TypeError, ValueError, AttributeError, pytest.UsageError)
_IniType = Literal["string", "args", "bool", "int", "float"]
# Each key has its help and the types that it may have, since pytest's native TOML table does not
# convert between types.
_INI_KEYS: dict[str, tuple[str, tuple[_IniType, ...]]] = {
    "device": (
        "The accelerator to count for, such as h100 or h100, memory=94 GiB (default: none)",
        ("string",),
    ),
    "tolerance": (
        "Growth allowed over a baseline, as 2% or by quantity as peak_bytes=2% (default: 1%, "
        "5% for seconds and 10% for moved_bytes)",
        ("string", "float"),
    ),
    "metric": ("Which FLOPs budgets look at: all (default) or matmul", ("string",)),
    "track": (
        "Quantities to record and check besides FLOPs, such as peak_bytes, or none (default: all)",
        ("args", "string"),
    ),
    "depth": ("Record modules down to this depth (default: all)", ("string", "int")),
    "allow_uncounted": ("Operations that may stay uncounted", ("args", "string")),
    "strict": ("Fail on notes too", ("bool", "string")),
    "junit_properties": (
        "Give each test its figures as JUnit properties (default: true)",
        ("bool", "string"),
    ),
}


class ReportRequest(NamedTuple):
    """One report that the run was asked for."""

    kind: str
    path: Path | None  # The terminal has no path.


class RunSettings(NamedTuple):
    """The run's flags and ini keys, checked."""

    update: bool
    prune: bool
    prune_params: bool
    strict: bool
    junit_properties: bool
    outputs: list[ReportRequest]
    device: DeviceOption
    defaults: dict[str, object]  # These are fields of Budget, which markers override.


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("flops", "compute budgets")
    for flag, text in {
        "--flops-update-baseline": "Record the counts of passing tests as their baselines",
        "--flops-prune": "Delete baseline entries whose test or measurement is gone",
        "--flops-prune-params": "With --flops-prune, also delete parameter ids that are gone",
        "--flops-strict": "Fail on notes too, such as a drop in cost or a stale entry",
    }.items():
        group.addoption(flag, action="store_true", help=text)
    group.addoption(
        "--flops-report",
        action="append",
        metavar="KIND[:PATH]",
        help="Report every measurement as term, json, markdown or html. Repeatable.",
    )
    for key, (text, types) in _INI_KEYS.items():
        parser.addini(f"flops_{key}", text, types[0], default=None)


class _ParserKeeper:
    """A plugin that gets hold of the parser, since registering it replays `pytest_addoption`."""

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        self.parser = parser


def read(config: pytest.Config) -> RunSettings:
    option = config.option
    if option.flops_prune_params and not option.flops_prune:
        raise pytest.UsageError("--flops-prune-params widens --flops-prune. Give both.")
    given = {key: value for key in _INI_KEYS if (value := _ini(config, key)) not in (None, "")}
    strict = _switch("strict", given.pop("strict", False))
    junit_properties = _switch("junit_properties", given.pop("junit_properties", True))
    device = _device(str(given.pop("device"))) if "device" in given else None
    outputs = [_output(text, config.invocation_params.dir) for text in option.flops_report or ()]
    return RunSettings(
        update=option.flops_update_baseline,
        prune=option.flops_prune,
        prune_params=option.flops_prune_params,
        strict=option.flops_strict or strict,
        junit_properties=junit_properties,
        outputs=list(dict.fromkeys(outputs)),
        device=device,
        defaults=_budget_fields(given) if given else {},
    )


def _switch(key: str, value: object) -> bool:
    if value not in (True, False, "true", "false"):
        raise pytest.UsageError(f"flops_{key}={value!r} cannot be used: give true or false.")
    return value in (True, "true")


def _device(text: str) -> DeviceOption:
    """Read a device's name, followed by any changed figures, as in `h100, memory=94 GiB`."""
    from pytest_flops.common.errors import ArgumentError
    from pytest_flops.devices import Device

    name, *changes = (part.strip() for part in text.split(","))
    if name in ("cpu", "cuda") and not changes:
        return "cpu" if name == "cpu" else "cuda"
    pairs = ([side.strip() for side in change.partition("=")] for change in changes)
    figures = {figure: int(value) if value.isdecimal() else value for figure, _, value in pairs}
    try:
        return Device(name, **figures)
    except (ArgumentError, TypeError) as error:
        raise pytest.UsageError(f"flops_device: {error}") from None


def _ini(config: pytest.Config, key: str) -> object:
    text, types = _INI_KEYS[key]
    for other_type in types[1:]:
        with contextlib.suppress(*_WRONG_TYPE):
            return config.getini(f"flops_{key}")
        keeper = _ParserKeeper()
        config.pluginmanager.register(keeper)
        config.pluginmanager.unregister(keeper)
        keeper.parser.addini(f"flops_{key}", text, other_type, default=None)
    try:
        return config.getini(f"flops_{key}")
    except _WRONG_TYPE as error:
        raise pytest.UsageError(f"flops_{key} cannot be used: {error}. {text}.") from None


def _budget_fields(given: dict[str, object]) -> dict[str, object]:
    from pytest_flops.common.errors import ArgumentError
    from pytest_flops.gate.budget import parse_field

    if str(given.get("depth")).isdecimal():
        given["depth"] = int(str(given["depth"]))
    for key in ("allow_uncounted", "track"):
        if isinstance(names := given.get(key), list) and names:
            # The parser then splits the text at commas too, which pytest does not.
            given[key] = " ".join(map(str, names))
    try:
        return {key: parse_field(key, value, f"flops_{key}") for key, value in given.items()}
    except ArgumentError as error:
        raise pytest.UsageError(str(error)) from None


def _output(text: str, folder: Path) -> ReportRequest:
    kind, _, given = text.partition(":")
    if kind not in _SUFFIXES:
        from pytest_flops.common.errors import did_you_mean

        raise pytest.UsageError(
            f"--flops-report={text}: {kind!r} is no kind of report.{did_you_mean(kind, _SUFFIXES)} "
            f"The choices are: {', '.join(_SUFFIXES)}."
        )
    if kind == "term" and not given:
        return ReportRequest(kind, None)
    path = folder / os.path.expanduser(given or f"flops-report.{_SUFFIXES[kind]}")
    if path.resolve().parent.name == FOLDER:
        raise pytest.UsageError(
            f"--flops-report={text}: {FOLDER} is for baselines. Pick another folder."
        )
    if path.is_dir():
        raise pytest.UsageError(f"--flops-report={text}: that is a folder. Give a file's path.")
    return ReportRequest(kind, path)

"""What a `flops_budget` marker asks of a measurement."""

from __future__ import annotations

import functools
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_flops.baseline.figures import MATMUL_OF, PUBLIC_NAMES
from pytest_flops.common.checks import COUNT, FLAG, Check, is_mapping_of, one_of, unusable
from pytest_flops.common.errors import ArgumentError, reject_unknown
from pytest_flops.gate.amounts import Amount, parse_amount
from pytest_flops.gate.tolerances import Tolerances, parse_tolerances
from pytest_flops.model.quantities import (
    ATTENTION_KERNELS,
    BOUNDS,
    COLLECTIVE_KINDS,
    FLOP_FIGURES,
    QUANTITIES,
    Combination,
    quantity_of,
)
from pytest_flops.model.spec import dtype_name

Ceilings = Mapping[str, Amount]  # The keys are the names of figures.

_DTYPE = re.compile(
    r"bool|tf32|bfloat16|(?:float|u?int|complex)(?:1|2|4|6|8|16|32|64|128)(?:_\w+)?"
)
_PARTS = {
    "collectives": COLLECTIVE_KINDS,
    "attention_kernels": ATTENTION_KERNELS,
    "seconds": BOUNDS,
}
# Time and the allocator's rounding follow no polynomial, and products have their own switch.
_UNSCALABLE = ("matmul_by_dtype", "seconds", "reserved_bytes")
_SCALABLE = [name for name in PUBLIC_NAMES if name in QUANTITIES and name not in _UNSCALABLE]


@dataclass(frozen=True)
class Budget:
    """The limits and settings that hold for one measurement, once all its markers are merged."""

    ceilings: Ceilings = field(default_factory=dict)
    modules: Mapping[str, Ceilings] = field(default_factory=dict)  # The keys are patterns of paths.
    fits: bool = False  # The step must fit the memory of its named device.
    tolerance: Tolerances = field(default_factory=dict)
    metric: str = "all"
    baseline: bool = True
    depth: int | None = None
    track: frozenset[str] | None = None  # None tracks every quantity.
    allow_uncounted: frozenset[str] = frozenset()
    # The outer keys are dims, and the inner ones are quantities.
    max_order: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> Budget:
        """Merge parsed ini keys and markers, the closest last. A None in them lifts a limit."""
        fields: dict[str, Any] = {}
        for layer in layers:  # A tolerance for one quantity leaves those of the others in place.
            tolerance = {**fields.get("tolerance", {}), **layer.get("tolerance", {})}
            fields |= {**layer, "tolerance": tolerance}
        given = {key: value for key, value in fields.items() if value is not None}
        ceilings = {}
        for name in PUBLIC_NAMES:
            ceilings.update(given.pop(name, {}))
        return cls(ceilings, **given)

    def held(self, name: str, in_macs: bool = False) -> str:
        """Return the figure that a limit on `name` looks at, which may be its products alone."""
        return MATMUL_OF.get(name, name) if in_macs or self.metric == "matmul" else name

    def allows(self, op: str) -> bool:
        """`mylib::foo` may also be allowed as `mylib.foo`, `mylib.foo.default` or `foo`."""
        dotted = op.replace("::", ".")
        names = {op, dotted, f"{dotted}.default", f"torch.ops.{dotted}", op.rpartition("::")[2]}
        if op == "while_loop":
            names.add("while")  # JAX calls the primitive by this name.
        return not names.isdisjoint(self.allow_uncounted)


def parse_marker(
    args: tuple[object, ...], kwargs: Mapping[str, object]
) -> tuple[str | None, dict[str, object]]:
    """Return the measurement that a marker is for, if it names one, and the fields that it sets."""
    if len(args) > 1 or (args and "forward" in kwargs):
        raise ArgumentError(
            "Only the forward ceiling may be given without its name, and only once: "
            "flops_budget('9G', backward='18G')."
        )
    given = {**dict(zip(["forward"], args, strict=False)), **kwargs}
    reject_unknown(given, [*_PARSERS, "name"], "an argument of flops_budget")
    name = given.pop("name", None)
    if not isinstance(name, str | None) or name == "":
        raise unusable("name", name, "the name that .using(name=...) gives a measurement")
    # None lifts a limit that a wider marker set, and leaves a setting as it was.
    return name, {
        key: None if value is None else parse_field(key, value, key)
        for key, value in given.items()
        if value is not None or key not in _SETTINGS
    }


def parse_field(key: str, value: object, label: str) -> object:
    return _PARSERS[key](value, label)


def _ceilings(name: str, value: object, label: str) -> Ceilings:
    """Parse one quantity's ceilings, which limit the whole of it or some of its parts."""
    if name not in QUANTITIES:
        # The name is a family of FLOP figures, for which a single amount limits the forward pass.
        if not isinstance(value, Mapping):
            return {f"{name}.forward": parse_amount(value, label)}
        reject_unknown(value, FLOP_FIGURES, f"a figure of {label}")
    elif not (QUANTITIES[name].is_split and isinstance(value, Mapping)):
        return {name: parse_amount(value, label, QUANTITIES[name].unit)}
    if not value:
        raise unusable(label, value, "an amount, or at least one part with its amount")
    figures = {f"{name}.{_part(name, part, label)}": part for part in value}
    return {
        figure: parse_amount(value[part], f"{label}[{part!r}]", quantity_of(figure).unit)
        for figure, part in figures.items()
    }


def _part(name: str, part: object, label: str) -> str:
    """Check a part's name. A misspelt part would always be 0, so its ceiling could never fail."""
    if name not in QUANTITIES:
        return str(part)
    if name in _PARTS:
        reject_unknown([str(part)], _PARTS[name], f"a kind of {label}")
        return str(part)
    if name != "matmul_by_dtype":
        raise ArgumentError(f"{label} takes one amount, for all uncounted operations together.")
    if not _DTYPE.fullmatch(dtype := dtype_name(part)):
        raise ArgumentError(
            f"{part!r} in {label} is not a dtype. Give its full name, such as 'float32', "
            "'bfloat16' or 'float8_e4m3fn'."
        )
    return dtype


def _modules(value: object, label: str) -> dict[str, Ceilings]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise unusable(label, value, "ceilings by path, such as {'layers.*.attn': '300M'}")
    return {
        pattern: _module_ceilings(given, f"{label}[{pattern!r}]")
        for pattern, given in value.items()
    }


def _module_ceilings(given: object, label: str) -> Ceilings:
    if not isinstance(given, Mapping):
        return _ceilings("forward", given, label)
    if not given:
        raise unusable(label, given, "an amount, or ceilings such as {'backward': '1G'}")
    reject_unknown(given, PUBLIC_NAMES, f"a ceiling of {label}")
    ceilings: dict[str, Amount] = {}
    for name, value in given.items():
        if name in QUANTITIES and QUANTITIES[name].combination is Combination.PEAK:
            raise ArgumentError(
                f"{label} cannot limit {name}, since only the whole model has it. Give "
                f"{name}= to the marker itself, or limit this module's activation_bytes."
            )
        ceilings.update(_ceilings(name, value, f"{label}[{name!r}]"))
    return ceilings


def _names(value: object, label: str, expected: str) -> frozenset[str]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if isinstance(names, list | tuple | set | frozenset) and all(isinstance(n, str) for n in names):
        return frozenset(names)
    raise unusable(label, value, expected)


def _tracked(value: object, label: str) -> frozenset[str]:
    if value == "none":  # An ini key cannot hold an empty list.
        return frozenset()
    names = _names(value, label, "the names of quantities, such as ['peak_bytes']")
    reject_unknown(sorted(names), PUBLIC_NAMES, f"a quantity that {label} can name")
    return names


def _is_power(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 0


def _are_powers(value: object) -> bool:
    return _is_power(value) or (is_mapping_of(value, str, _is_power) and bool(value))


def _orders(value: object, label: str) -> dict[str, Mapping[str, float]]:
    if not (isinstance(value, Mapping) and is_mapping_of(value, str, _are_powers)):
        examples = "{'seq': 1} or {'seq': {'activation_bytes': 1}}"
        raise unusable(label, value, f"powers of 0 or more by dim, such as {examples}")
    orders = {}
    for dim, powers in value.items():
        orders[dim] = powers if isinstance(powers, Mapping) else {"forward": powers}
        reject_unknown(orders[dim], _SCALABLE, f"a quantity that {label}[{dim!r}] can limit")
    return orders


def _as_given(check: Check) -> Callable[[object, str], object]:
    def parse(value: object, label: str) -> object:
        check.require(label, value)
        return value

    return parse


_SETTINGS: dict[str, Callable[[object, str], object]] = {
    "tolerance": parse_tolerances,
    "metric": _as_given(one_of("all", "matmul")),
    "baseline": _as_given(FLAG),
}
_PARSERS: dict[str, Callable[[object, str], object]] = {
    **{name: functools.partial(_ceilings, name) for name in PUBLIC_NAMES},
    "modules": _modules,
    "fits": _as_given(FLAG),
    **_SETTINGS,
    "depth": _as_given(COUNT),
    "track": _tracked,
    "allow_uncounted": functools.partial(
        _names, expected="the names of operations, such as ['mylib::flash']"
    ),
    "max_order": _orders,
}

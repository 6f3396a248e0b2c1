"""The options of a count, checked once for both engines."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from pytest_flops.core.errors import ArgumentError, reject_unknown
from pytest_flops.core.spec import is_count


@dataclass(frozen=True)
class Options:
    backward: bool = True
    loss: Callable[[Any], Any] | None = None
    input_grads: bool = False
    argnums: int | tuple[int, ...] = 0
    setup: Callable[..., Any] | None = None
    attention: str = "dense"
    costs: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    method: str | None = None
    variables: Any = None
    execute: str = "auto"
    while_trips: int | Mapping[str, int] | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    framework: str | None = None
    name: str = "model"

    def updated(self, changes: Mapping[str, Any]) -> Options:
        reject_unknown(changes, (option.name for option in fields(self)), "an option of .using()")
        accepted = {}
        for option, value in changes.items():
            is_valid, expected = _CHECKS[option]
            if not is_valid(value):
                raise ArgumentError(f"{option}={value!r} cannot be used: give {expected}.")
            if option == "dims":
                value = {dim: int(size) for dim, size in (value or {}).items()}
            elif option == "costs":
                value = dict(value or {})
            elif option == "argnums" and isinstance(value, list):
                value = tuple(value)
            accepted[option] = value
        return replace(self, **accepted)


_Check = tuple[Callable[[Any], bool], str]


def _one_of(*choices: str | None) -> _Check:
    return (lambda value: value in choices), " or ".join(repr(c) for c in choices if c)


def _is_mapping_of(value: Any, key_type: type, is_valid: Callable[[Any], bool]) -> bool:
    return value is None or (
        isinstance(value, Mapping)
        and all(isinstance(key, key_type) and is_valid(item) for key, item in value.items())
    )


_FLAG: _Check = (lambda value: isinstance(value, bool), "True or False")
_FUNCTION: _Check = (lambda value: value is None or callable(value), "a function")
_CHECKS: dict[str, _Check] = {
    "backward": _FLAG,
    "input_grads": _FLAG,
    "loss": _FUNCTION,
    "setup": _FUNCTION,
    "argnums": (
        lambda value: all(map(is_count, value if isinstance(value, tuple | list) else [value])),
        "an argument's position, or a tuple of positions",
    ),
    "attention": _one_of("dense", "masked"),
    "execute": _one_of("auto", "never", "always"),
    "framework": _one_of("torch", "jax", None),
    "costs": (lambda value: _is_mapping_of(value, object, callable), "{target: rule function}"),
    "method": (lambda value: isinstance(value, str | None), "the method's name as a string"),
    "variables": (lambda value: isinstance(value, Mapping | None), "what linen's init returns"),
    "while_trips": (
        lambda value: is_count(value) or _is_mapping_of(value, str, is_count),
        "a number of trips, or {module path: trips}",
    ),
    "dims": (
        lambda value: _is_mapping_of(value, str, lambda size: is_count(size) and size > 0),
        "sizes of 1 or more by name, such as {'seq': 128}",
    ),
    "name": (lambda value: isinstance(value, str) and bool(value), "a non-empty string"),
}


def setup_result(result: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that a `setup` function returned."""
    match result:
        case (tuple() | list() as args, Mapping() as kwargs):
            return tuple(args), dict(kwargs)
    raise ArgumentError(
        f"setup returned a {type(result).__name__}. It must return the (args, kwargs) to count, "
        "such as: return (token,), {'past_key_values': cache}"
    )


def bad_loss(found: object) -> ArgumentError:
    return ArgumentError(
        f"loss returned {found}. It must return one floating-point number as an array, such as "
        "output.sum()."
    )


def bound_method(model: Any, name: str | None) -> Any:
    """What a count calls."""
    if name is None:
        return model
    method = getattr(model, name, None)
    if not callable(method):
        raise ArgumentError(f"method={name!r} cannot be used: {type(model).__name__} has none.")
    return method

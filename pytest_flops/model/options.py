"""The options of a count, checked once for both engines."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pytest_flops.common.checks import FLAG, Check, is_count, is_mapping_of, one_of, optional
from pytest_flops.common.errors import ArgumentError, reject_unknown
from pytest_flops.devices import Device

Attention = Literal["dense", "masked"]
Execute = Literal["auto", "never", "always", "sample"]
Framework = Literal["torch", "jax"]
Function = Callable[..., object]
# A sequence gives nested loops their trips, the outermost first.
Trips = int | Sequence[int] | Mapping[str, int | Sequence[int]]


@dataclass(frozen=True)
class Options:
    """The options that `.using(...)` sets. The docstring of `Counter.using` explains each."""

    backward: bool = True
    loss: Function | None = None
    input_grads: bool = False
    setup: Function | None = None
    attention: Attention = "dense"
    costs: Mapping[object, Function] = field(default_factory=dict)
    method: str | Function | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    framework: Framework | None = None
    name: str = "model"
    step: bool = False
    device: Device | Literal["cpu", "cuda"] | None = None
    # This option is for PyTorch alone.
    execute: Execute = "auto"
    # The options from here on are for JAX alone.
    argnums: int | tuple[int, ...] = 0
    variables: Mapping[str, object] | None = None
    mutable: bool | str | Collection[str] | object = None
    while_trips: Trips | None = None
    trainable: object = None
    axes: Mapping[str, int] = field(default_factory=dict)
    partition: bool = False

    @property
    def named_device(self) -> Device | None:
        """This is the device whose program the count follows, with its time and its compiler."""
        return self.device if isinstance(self.device, Device) else None

    @property
    def accelerator(self) -> Device | None:
        """The model sees this device. Under `device="cuda"` it is an A100 that runs eagerly."""
        return Device("a100") if self.device == "cuda" else self.named_device

    def updated(self, changes: Mapping[str, Any]) -> Options:
        reject_unknown(changes, _CHECKS, "an option of .using()")
        accepted = {}
        for option, value in changes.items():
            _CHECKS[option].require(option, value)
            if option in ("dims", "axes"):
                value = {name: int(size) for name, size in (value or {}).items()}
            elif option == "costs":
                value = dict(value or {})
            elif option == "argnums" and isinstance(value, list):
                value = tuple(value)
            elif option == "device" and isinstance(value, str) and value not in ("cpu", "cuda"):
                value = Device(value)
            accepted[option] = value
        return replace(self, **accepted)

    def given(self, names: Collection[str]) -> list[str]:
        """Return those of the named options that are not at their default."""
        defaults = Options()
        return [name for name in names if getattr(self, name) != getattr(defaults, name)]


def _are_counts(value: object) -> bool:
    return all(map(is_count, value if isinstance(value, tuple | list) else [value]))


def _sizes(example: str) -> Check:
    def is_valid(value: object) -> bool:
        return is_mapping_of(value, str, lambda size: is_count(size) and int(size) > 0)

    return optional(Check(is_valid, f"sizes of 1 or more by name, such as {example}"))


def _is_no_number(value: object) -> bool:
    """Check a filter only loosely, since filters have many types and their library checks them."""
    return isinstance(value, bool) or not isinstance(value, int | float)


_FUNCTION = optional(Check(callable, "a function"))
_CHECKS = {
    "backward": FLAG,
    "loss": _FUNCTION,
    "input_grads": FLAG,
    "setup": _FUNCTION,
    "attention": one_of("dense", "masked"),
    "costs": optional(
        Check(lambda value: is_mapping_of(value, object, callable), "{target: rule function}")
    ),
    "method": optional(
        Check(lambda value: isinstance(value, str) or callable(value), "a method, or its name")
    ),
    "dims": _sizes("{'seq': 128}"),
    "framework": optional(one_of("torch", "jax")),
    "name": Check(lambda value: isinstance(value, str) and bool(value), "a non-empty string"),
    "execute": one_of("auto", "never", "always", "sample"),
    "device": optional(
        Check(lambda value: isinstance(value, str | Device), "a name such as 'h100', or a Device")
    ),
    "argnums": Check(_are_counts, "an argument's position, or a tuple of positions"),
    "variables": Check(lambda value: isinstance(value, Mapping | None), "what init returns"),
    "mutable": Check(_is_no_number, "what linen's apply takes, such as ['batch_stats']"),
    "while_trips": optional(
        Check(
            lambda value: _are_counts(value) or is_mapping_of(value, str, _are_counts),
            "a number of trips, one for each level of nested loops, or {module path: trips}",
        )
    ),
    "step": FLAG,
    "trainable": Check(_is_no_number, "an NNX filter or path patterns, such as ['**.lora_*']"),
    "axes": _sizes("{'batch': 8}"),
    "partition": FLAG,
}


def setup_result(result: object) -> tuple[tuple[object, ...], dict[str, object]]:
    """Return the arguments that a `setup` function gave back, once they are checked."""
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


def bound_method(model: object, method: str | Function | None) -> Function:
    """Return what a count calls. A function gets the model as its first argument, as in Flax."""
    if callable(method):
        return functools.partial(getattr(method, "__func__", method), model)
    bound: object = model if method is None else getattr(model, method, None)
    if callable(bound):
        return bound
    if method is None:
        raise ArgumentError(
            f"An object of type {type(model).__name__} cannot be called. Say which of its methods "
            "to count: .using(method='generate')."
        )
    raise ArgumentError(f"method={method!r} cannot be used: {type(model).__name__} has none.")

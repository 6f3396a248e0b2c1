"""What a cost can be declared for, and how each kind of target is recognized."""

from __future__ import annotations

import functools
import importlib.util
import pkgutil
import sys
import types

from pytest_flops.common.errors import ArgumentError
from pytest_flops.common.loaded import loaded_types

_OPERATORS = ("torch._ops:OpOverload", "torch._ops:OpOverloadPacket")
_CUSTOM_OPERATOR = "torch._library.custom_ops:CustomOpDef"
_PRIMITIVE = "jax._src.core:Primitive"
_KERNEL = "triton.runtime.jit:KernelInterface"
_MODULES = ("torch.nn:Module", "flax.linen:Module", "flax.nnx:Module", "equinox:Module")


def normalized(target: object) -> object:
    """Return the target's name if that finds it again, and otherwise the target itself.

    A tuned Triton kernel is replaced by the kernel inside its wrappers.
    """
    if isinstance(target, type) or (isinstance(target, str) and target):
        return target
    if isinstance(target, loaded_types(*_OPERATORS)):
        return "::".join(str(target).split(".")[:2])
    if isinstance(target, loaded_types(_CUSTOM_OPERATOR)):
        return repr(target).removeprefix("<CustomOpDef(").removesuffix(")>")
    if isinstance(target, loaded_types(_PRIMITIVE)):
        return vars(target)["name"]
    if is_kernel(target):
        return innermost_kernel(target)
    module, name = getattr(target, "__module__", ""), getattr(target, "__name__", "")
    if target is not None and getattr(sys.modules.get(module), name, None) is target:
        return f"{module}.{name}"
    if isinstance(target, loaded_types(*_MODULES)):
        raise ArgumentError(
            f"A cost cannot be declared for one instance of {type(target).__name__}. Declare it "
            "for the class: the rule gets the instance as its first argument."
        )
    if callable(target):
        return target
    raise ArgumentError(
        f"A cost cannot be declared for {target!r}. The target is a module class, a function or "
        "its dotted path, a torch op, an autograd.Function, a Triton kernel, a JAX primitive or "
        "a Pallas kernel's name."
    )


def key(target: object) -> object:
    """Return a key for a normalized target. Its own hash may be missing, or may do work."""
    if isinstance(target, types.MethodType):  # A bound method is a new object at each look-up.
        return id(target.__self__), id(target.__func__)
    return target if isinstance(target, type | str) else id(target)


def name_of(target: object) -> str:
    """Return a name that is the same in every run, and so holds no memory address."""
    if isinstance(target, str):
        return target
    if isinstance(target, functools.partial):
        return name_of(target.func)
    return str(getattr(target, "__name__", type(target).__name__))


def is_dotted_path(target: object) -> bool:
    return isinstance(target, str) and "." in target and "::" not in target


def is_installed(path: str) -> bool:
    """Returns whether the package at the start of a dotted path can be imported."""
    package = path.replace(":", ".").partition(".")[0]
    if package in sys.modules:
        return sys.modules[package] is not None
    return not package or importlib.util.find_spec(package) is not None


def resolve(path: str) -> object:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ArgumentError(
            f"A cost is declared for {path!r}, but that cannot be found: {error}. "
            "Give the dotted path of a function."
        ) from error


def is_kernel(target: object) -> bool:
    """Return whether this is a Triton kernel, which is launched as `kernel[grid](...)`."""
    return isinstance(target, loaded_types(_KERNEL))


def innermost_kernel(kernel: object) -> object:
    """Return the kernel inside any `triton.autotune` and `triton.heuristics`."""
    while is_kernel(inner := getattr(kernel, "fn", None)):
        kernel = inner
    return kernel

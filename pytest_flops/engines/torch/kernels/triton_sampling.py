"""Estimating the FLOPs of a Triton launch from a sample of the programs in its grid."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.kernels import compat
from pytest_flops.engines.torch.kernels.triton_programs import OTHER, Programs, TooLong
from pytest_flops.engines.torch.kernels.triton_source import reachable
from pytest_flops.model.operation import Work

# Sampling stops after the fewest pairs of programs if they all did the same work.
_FEWEST_PAIRS, _MOST_PAIRS = 4, 64
# These are Triton's names for the dtypes of factors, where they differ from PyTorch's.
_DTYPES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e2m1": "float4_e2m1fn_x2",
}
Flops = collections.Counter[str]


class Estimate(NamedTuple):
    """What a sample shows of a whole launch."""

    work: Work
    product_dtype: str  # Most of the products have this dtype.
    stored: frozenset[int] | None  # The launch writes these Pointers. None if that is uncertain.


class CannotSample(Exception):
    """The launch's work stays unknown, for the reason that the message gives."""


def estimate(
    kernel: Any, arguments: Mapping[str, object], grid: Sequence[int], known: Mapping[int, Any]
) -> Estimate:
    """Tensors in `arguments` are Pointers, and `known` has the values of some, by position."""
    grid = (*grid, 1, 1)[:3]
    for skips_loops in (True, False):
        try:
            with Patches() as patches:
                programs = Programs(patches, known, skips_loops)
                converted = programs.interpreter.arguments(kernel, arguments)
                run = functools.partial(programs.run, kernel, converted, grid)
                flops = _whole_grid(run, math.prod(grid))
        except TooLong:
            raise CannotSample("its programs run too long") from None
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise CannotSample(f"Triton's interpreter cannot run it ({cause})") from error
        # Without a product, a wrong guess only misjudges a few FLOPs for each element.
        if not (programs.has_guessed and _has_products(kernel, arguments)):
            other = flops.pop(OTHER, 0)
            dtype = max(flops, key=flops.__getitem__, default="fp32").lower()
            stored = None if programs.has_guessed else frozenset(programs.stored)
            return Estimate(Work(flops.total(), other), _DTYPES.get(dtype, dtype), stored)
        if not programs.has_skipped:  # Otherwise a skipped loop may have hidden the value.
            break
    raise CannotSample("its work depends on values that were not computed")


def _whole_grid(run: Callable[[int], Flops], size: int) -> Flops:
    """Samples programs in pairs that mirror each other in the grid.

    A pair has exactly the mean work wherever the work is linear in the program's coordinates, as in
    causal attention. The first and the last program often have duties of their own, so they are
    always run, and stand only for themselves.
    """

    def pair(index: int) -> Flops:
        return run(index) + run(size - 1 - index)

    ends = pair(0) if size > 1 else Flops()
    total = ends + (run(size // 2) if size % 2 else Flops())
    inner = range(1, size // 2)
    samples: list[Flops] = []
    with contextlib.suppress(TooLong):  # The programs that have finished are sample enough.
        for index in random.Random(0).sample(inner, min(len(inner), _MOST_PAIRS)):
            samples.append(pair(index))
            if len(samples) == _FEWEST_PAIRS and all(one == samples[0] for one in samples):
                break
    samples = samples or [ends]
    for key, flops in sum(samples, Flops()).items():
        total[key] += flops * len(inner) // len(samples)
    return total


def _has_products(kernel: Any, arguments: Mapping[str, object]) -> bool:
    """Looks for `dot` in the source of the kernel and of every function that it can call."""
    functions = loaded_types(compat.COMPILED, compat.INTERPRETED)
    given = [value for value in arguments.values() if isinstance(value, functions)]
    found = reachable([kernel, *given], lambda item: isinstance(item, functions))
    return any(name in ("dot", "dot_scaled") for name, _ in found)

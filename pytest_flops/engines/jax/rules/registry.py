"""The table from primitives to rules, and what rules read off an equation."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from pytest_flops.engines.jax.arrays import is_inexact
from pytest_flops.engines.jax.rules import labels
from pytest_flops.engines.jax.rules.compat import is_library_primitive
from pytest_flops.engines.shared.rule_table import registrar
from pytest_flops.model.operation import FREE, Work
from pytest_flops.model.spec import dtype_name, widest

# A rule returns None for an equation that it does not cover, such as a user's own kernel.
RULES: dict[str, Callable[[JaxprEqn], Work | None]] = {}
rule = registrar(RULES)

# These functions find the factors of a product where they are not its first two operands. The other
# operands are indices and scales.
FACTORS: dict[str, Callable[[JaxprEqn], list[ShapedArray]]] = {}
factors = registrar(FACTORS)


def work_of(eqn: JaxprEqn) -> Work | None:
    """Return the FLOPs of an equation, or None if no rule covers it."""
    found = RULES.get(eqn.primitive.name)
    if found is None or not is_library_primitive(eqn.primitive):
        return None
    work = found(eqn)
    return work if work is None or work == FREE else _under_mask(eqn, work)


def _under_mask(eqn: JaxprEqn, work: Work) -> Work:
    """Attention pays for the pairs that its mask leaves. Work on each token stays whole."""
    live, out_of = labels.label_of(eqn, labels.LIVE), labels.label_of(eqn, labels.OUT_OF)
    if live is None or not out_of or labels.label_of(eqn, labels.CHARGED_DENSE):
        return work
    sides = Counter(labels.label_of(eqn, key) for key in (labels.QUERIES, labels.KEYS))
    arrays = map(array_of, (*eqn.invars, *eqn.outvars))
    if work.matmul or any(sides <= Counter(array.shape) for array in arrays):
        return Work(*(part * live // out_of for part in work))
    return work


def product_dtype(eqn: JaxprEqn) -> str:
    """Return the widest dtype among the factors of an equation's products."""
    found = FACTORS.get(eqn.primitive.name)
    arrays = found(eqn) if found else map(array_of, eqn.invars[:2])
    return widest(dtype_name(array.dtype) for array in arrays)


def array_of(atom: Var | Literal) -> ShapedArray:
    """Return the shape and dtype of a value, or of the array that a reference points to."""
    return cast("ShapedArray", getattr(atom.aval, "inner_aval", atom.aval))


def operand(eqn: JaxprEqn, position: int = 0) -> ShapedArray:
    return array_of(eqn.invars[position])


def result(eqn: JaxprEqn, position: int = 0) -> ShapedArray:
    return array_of(eqn.outvars[position])


def inexact_positions(eqn: JaxprEqn) -> list[int]:
    return [at for at, atom in enumerate(eqn.invars) if is_inexact(array_of(atom))]


def size(array: ShapedArray) -> int:
    return int(math.prod(array.shape))


def is_complex(array: ShapedArray) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.complexfloating))

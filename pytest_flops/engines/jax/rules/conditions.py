"""Telling whether two of a kernel's conditions exclude each other, whatever its data may be.

`pl.when` has no `else`, so a kernel spells a choice as several branches, such as `pl.when(flag)`
and `pl.when(~flag)`, or `pl.when(kind == 1)` and `pl.when(kind == 2)`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


class _Fact(NamedTuple):
    """A comparison of an unknown number with a constant, and the outcome that a branch needs."""

    subject: Hashable
    compare: Callable[[float, float], bool]
    constant: float
    outcome: bool

    def contradicts(self, other: _Fact) -> bool:
        low, high = sorted((self.constant, other.constant))
        # Neither comparison changes its outcome between these numbers.
        numbers = low - 1, low, (low + high) / 2, high, high + 1
        return self.subject == other.subject and not any(
            all(fact.compare(number, fact.constant) == fact.outcome for fact in (self, other))
            for number in numbers
        )


class Conditions:
    """The conditions of the branches in one jaxpr."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._makers = {id(var): eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        # Two reads of a reference may differ if any other equation is given that reference.
        others = (eqn for eqn in jaxpr.eqns if eqn.primitive.name != "get")
        self._changing = {id(atom) for eqn in others for atom in eqn.invars}
        self._key = functools.cache(self._key_of)

    def exclude(self, one: JaxprEqn, other: JaxprEqn) -> bool:
        """Return whether two `pl.when` equations can never both run their bodies."""
        facts = (list(self._facts(eqn.invars[0], True)) for eqn in (one, other))
        return any(itertools.starmap(_Fact.contradicts, itertools.product(*facts)))

    def _facts(self, atom: Var | Literal, outcome: bool) -> Iterator[_Fact]:
        """Yield what must hold for a boolean to have this outcome."""
        yield _Fact(self._key_for(atom), operator.ne, 0, outcome)
        if (maker := self._makers.get(id(atom))) is None:
            return
        name, operands = maker.primitive.name, maker.invars
        if name in _COMPARISONS and isinstance(operands[1], Literal):
            constant = float(operands[1].val)
            yield _Fact(self._key_for(operands[0]), getattr(operator, name), constant, outcome)
        elif name in _COMPARISONS:  # The subject is then the difference of the two sides.
            yield _Fact(tuple(map(self._key_for, operands)), getattr(operator, name), 0, outcome)
        elif name in ("convert_element_type", "not", "and" if outcome else "or"):
            for operand in operands:
                if getattr(operand.aval, "dtype", None) == "bool":
                    yield from self._facts(operand, outcome != (name == "not"))

    def _key_for(self, atom: Var | Literal) -> Hashable:
        return str(atom.val) if isinstance(atom, Literal) else self._key(atom)

    def _key_of(self, var: Var) -> Hashable:
        """Return a key that is equal for scalars which are computed in the same way."""
        maker = self._makers.get(id(var))
        if maker is None or len(maker.outvars) > 1 or getattr(var.aval, "ndim", 0) > 0:
            return var
        is_read = maker.primitive.name == "get" and id(maker.invars[0]) not in self._changing
        if maker.effects and not is_read:
            return var
        return maker.primitive, str(maker.params), *map(self._key_for, maker.invars)

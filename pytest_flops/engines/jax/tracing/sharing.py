"""Putting equal layers behind one `jit`, so that JAX differentiates them once.

Differentiation takes most of a count's time, and JAX caches it for each jitted jaxpr. Layers are
equal if their equations are, so modules that differ only in Python are shared too.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.analysis.scopes import Renaming, Scopes
from pytest_flops.engines.jax.arrays import is_inexact

# JAX differentiates fewer equations than this faster than it differentiates a `jit`.
FEWEST_EQUATIONS = 8
# The derivatives of these primitives are Python functions, which cannot be compared.
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


class _Stretch(NamedTuple):
    """Consecutive equations that have their first `depth` scopes in common."""

    span: range
    depth: int


class _Form(NamedTuple):
    """A run of equations seen as a function. Equal runs share the number, and differ in
    the rest.
    """

    number: int
    inputs: list[Var]
    outputs: list[Var]
    scope_names: list[str]


def with_shared_layers(jaxpr: Jaxpr, needs_gradient: Sequence[bool], scopes: Scopes) -> Jaxpr:
    """Return a jaxpr in which equal layers call one `jit`. No module's figures change by that."""
    return _Sharing(jaxpr, needs_gradient, scopes).result()


class _Sharing:
    """Finds the outermost scopes of one jaxpr that repeat, and replaces them."""

    def __init__(self, jaxpr: Jaxpr, needs_gradient: Sequence[bool], scopes: Scopes) -> None:
        self._jaxpr = jaxpr
        self._eqns = jaxpr.eqns
        self._scopes = scopes
        self._forms = _Forms(scopes)
        self._last_read: dict[Var, int] = {}
        self._made_at: dict[Var, int] = {}
        self._has_gradient = set(itertools.compress(jaxpr.invars, needs_gradient))
        for index, eqn in enumerate(self._eqns):
            operands = [var for var in eqn.invars if isinstance(var, Var)]
            self._last_read.update(dict.fromkeys(operands, index))
            self._made_at.update(dict.fromkeys(eqn.outvars, index))
            if not self._has_gradient.isdisjoint(operands):
                self._has_gradient.update(var for var in eqn.outvars if is_inexact(var.aval))
        results = (var for var in jaxpr.outvars if isinstance(var, Var))
        self._last_read.update(dict.fromkeys(results, len(self._eqns)))
        self._first_calls: dict[int, tuple[JaxprEqn, list[str]]] = {}

    def result(self) -> Jaxpr:
        # The start of each replaced run has its call and its end.
        calls: dict[int, tuple[JaxprEqn, int]] = {}
        pending = [_Stretch(range(len(self._eqns)), 0)]
        while pending:
            parts = [part for run in pending for part in self._scopes_in(run)]
            runs = [run for part in parts for run in self._pieces(part)]
            forms = list(map(self._form, runs))
            repeats = Counter(form.number for form in forms)
            pending = []
            for run, form in zip(runs, forms, strict=True):
                if repeats[form.number] > 1 and (call := self._call(run, form)):
                    calls[run.span.start] = call, run.span.stop
                else:
                    pending.append(run)
        eqns, index = [], 0
        while index < len(self._eqns):
            eqn, index = calls.get(index, (self._eqns[index], index + 1))
            eqns.append(eqn)
        return self._jaxpr.replace(eqns=eqns) if calls else self._jaxpr

    def _scopes_in(self, run: _Stretch) -> Iterator[_Stretch]:
        def scope_of(index: int) -> int | None:
            stack = compat.stack_of(self._eqns[index])
            return id(stack[run.depth]) if len(stack) > run.depth else None

        for scope, group in itertools.groupby(run.span, scope_of):
            indices = list(group)
            if scope is not None:
                yield _Stretch(range(indices[0], indices[-1] + 1), run.depth + 1)

    def _pieces(self, run: _Stretch) -> Iterator[_Stretch]:
        """Yield the parts of a run between the equations that must stay where they are."""
        pending = [run.span]
        while pending:
            if len(span := pending.pop()) < FEWEST_EQUATIONS:
                continue
            cuts = [index for index in span if self._must_stay(self._eqns[index], span)]
            if not cuts:
                yield _Stretch(span, run.depth)
                continue
            edges = itertools.pairwise([span.start - 1, *cuts, span.stop])
            pending += [range(start + 1, stop) for start, stop in edges]

    def _must_stay(self, eqn: JaxprEqn, span: range) -> bool:
        if eqn.effects or eqn.primitive.name in _CUSTOM_DERIVATIVES:
            return True
        # Gradients of an array that is read again later would be added up outside the jit,
        # where the sum has another owner.
        return any(
            isinstance(var, Var)
            and self._last_read[var] >= span.stop
            and self._made_at.get(var, -1) < span.start
            and var in self._has_gradient
            for var in eqn.invars
        )

    def _form(self, run: _Stretch) -> _Form:
        eqns = self._eqns[run.span.start : run.span.stop]
        made = (var for eqn in eqns for var in eqn.outvars)
        outputs = [var for var in made if self._last_read.get(var, -1) >= run.span.stop]
        return self._forms.of(eqns, [], outputs, run.depth)

    def _call(self, run: _Stretch, form: _Form) -> JaxprEqn | None:
        first = self._eqns[run.span.start]
        if form.number not in self._first_calls:
            self._first_calls[form.number] = self._jitted(run, form), form.scope_names
        call, names = self._first_calls[form.number]
        if (len(call.invars), len(call.outvars)) != (len(form.inputs), len(form.outputs)):
            return None  # JAX has simplified the call, so it no longer fits the run.
        renaming = self._scopes.name_for(Renaming(dict(zip(names, form.scope_names, strict=True))))
        stack = (*compat.stack_of(first)[: run.depth], compat.scope_entry(renaming))
        source = compat.with_stack(first, stack).source_info
        eqn: JaxprEqn = call.replace(
            invars=[*form.inputs], outvars=form.outputs, source_info=source
        )
        return eqn

    def _jitted(self, run: _Stretch, form: _Form) -> JaxprEqn:
        eqns = self._eqns[run.span.start : run.span.stop]
        inner = [compat.with_stack(eqn, compat.stack_of(eqn)[run.depth :]) for eqn in eqns]
        body = compat.new_jaxpr(self._jaxpr, form.inputs, form.outputs, inner)
        layer = jax.jit(lambda *operands: compat.evaluate(body, [], operands))
        with eqns[0].ctx.manager:
            traced = jax.make_jaxpr(layer)(*(var.aval for var in form.inputs))
        return compat.opened(traced).eqns[-1]


class _Forms:
    """Numbers lists of equations, so that those that compute the same get the same number."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._numbers: dict[Hashable, int] = {}
        self._of_jaxpr = functools.cache(self._whole)

    def of(
        self,
        eqns: Sequence[JaxprEqn],
        inputs: Sequence[Var],
        outputs: Sequence[Var | Literal],
        depth: int,
    ) -> _Form:
        inputs = list(inputs)
        positions = {var: index for index, var in enumerate(inputs)}
        names: dict[str, int] = {}

        def operand(var: Var | Literal) -> Hashable:
            if isinstance(var, Literal):
                return var.aval, np.asarray(var.val).tobytes()
            if var not in positions:
                positions[var] = len(positions)
                inputs.append(var)
            return positions[var]

        def scope(name: str) -> Hashable:
            return names.setdefault(name, len(names)) if self._scopes.is_ours(name) else name

        def parameter(value: object) -> Hashable:
            if isinstance(value, ClosedJaxpr | Jaxpr):
                form = self._of_jaxpr(value)
                return form.number, *map(scope, form.scope_names)
            if isinstance(value, tuple | list):
                return type(value), *map(parameter, value)
            try:
                hash(value)
            except TypeError:
                return id(value)
            return type(value), value

        key: list[Hashable] = []
        for eqn in eqns:
            stack = compat.stack_of(eqn)[depth:]
            key += eqn.primitive, eqn.ctx, tuple(map(operand, eqn.invars)), tuple(eqn.params)
            key.append(tuple(map(parameter, eqn.params.values())))
            key.append(tuple((type(entry), scope(entry.name)) for entry in stack))
            for var in eqn.outvars:
                positions[var] = len(positions)
        key += tuple(map(operand, outputs)), tuple(var.aval for var in inputs)
        number = self._numbers.setdefault(tuple(key), len(self._numbers))
        return _Form(number, inputs, [var for var in outputs if isinstance(var, Var)], list(names))

    def _whole(self, closed: ClosedJaxpr | Jaxpr) -> _Form:
        jaxpr = compat.opened(closed)
        form = self.of(jaxpr.eqns, [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, 0)
        # Rules know kernels and samplers by their source, so that must be equal too.
        origin = compat.function_name(jaxpr), compat.source_file(jaxpr)
        key = form.number, origin, *map(id, compat.consts_of(closed))
        return form._replace(number=self._numbers.setdefault(key, len(self._numbers)))

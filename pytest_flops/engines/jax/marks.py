"""Named scopes that carry our own knowledge through a trace and all its transforms."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from pytest_flops.costs.cost import Cost
from pytest_flops.costs.registry import Rule
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.rules.labels import label_of, labelled  # noqa: F401
from pytest_flops.model.operation import Phase
from pytest_flops.model.spec import Spec
from pytest_flops.model.tree import join_path

_PREFIX = "flops#"
BACKWARD, SETUP, LOSS = (f"{_PREFIX}{name}" for name in ("backward", "setup", "loss"))
_RECOMPUTE = "rematted_computation"
# Scopes that libraries open for the profiler: ours, remat's, einsum's and Equinox's.
_NOT_A_PATH = re.compile(rf"^{_PREFIX}|^checkpoint$|^{_RECOMPUTE}$|->|[,=]|^eqx\.|^equinox\.|^$")


@dataclass(eq=False)
class Site:
    """One call of a module, as Python made it."""

    paths: tuple[str, ...]  # several if siblings were stacked, and share the work evenly
    kind: str
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...] = ()
    is_call: bool = True  # not for a getter, or a lifted transform around the real call
    is_relative: bool = False  # to the named scopes around it


class Declaration(NamedTuple):
    rule: Rule
    cost: Cost


class Context(NamedTuple):
    """Where an equation stands."""

    paths: tuple[str, ...] = ("",)
    scopes: str = ""  # the path that a plain function's named scopes spell
    is_in_module: bool = False
    phase: Phase = Phase.FORWARD
    is_muted: bool = False
    is_transposed: bool = False
    declaration: str | None = None
    entered: tuple[int, ...] = ()  # a gradient's name stack can repeat a scope


class Opening(NamedTuple):
    """A module call or named scope that an equation's own name stack opens."""

    identity: int
    paths: tuple[str, ...]
    site: Site | None


class Marks:
    def __init__(self, scopes_are_paths: bool) -> None:
        self._scopes_are_paths = scopes_are_paths
        self._marks: dict[str, Site | Declaration] = {}
        self._known: dict[Any, tuple[Context, tuple[Opening, ...], Any]] = {}

    def scope(self, mark: Site | Declaration) -> contextlib.AbstractContextManager[Any]:
        name = f"{_PREFIX}{len(self._marks)}"
        self._marks[name] = mark
        return jax.named_scope(name)

    def declaration(self, name: str | None) -> Declaration | None:
        mark = self._marks.get(name or "")
        return mark if isinstance(mark, Declaration) else None

    def is_in_declaration(self) -> bool:
        return any(self.declaration(entry.name) for entry in compat.current_stack())

    def follow(self, outer: Context, eqn: Any) -> tuple[Context, tuple[Opening, ...]]:
        stack = compat.stack_of(eqn)
        if not stack:
            return outer, ()
        key = outer, *map(id, stack)
        if key not in self._known:
            self._known[key] = *self._follow(outer, stack), stack  # kept, so that its ids hold
        return self._known[key][:2]

    def _follow(self, here: Context, stack: Any) -> tuple[Context, tuple[Opening, ...]]:
        openings = []
        for entry in stack:
            name, mark = entry.name, self._marks.get(entry.name)
            if not compat.is_scope(entry):
                here = here._replace(is_transposed=here.is_transposed or name == "transpose")
            elif name == BACKWARD or (name == _RECOMPUTE and here.phase is Phase.BACKWARD):
                here = here._replace(phase=Phase.BACKWARD if name == BACKWARD else Phase.RECOMPUTE)
            elif name in (SETUP, LOSS):
                here = here._replace(is_muted=True)
            elif id(entry) in here.entered:
                continue
            elif isinstance(mark, Declaration):
                # Of nested declarations, the outermost covers the others.
                here = here._replace(declaration=here.declaration or name)
            elif mark is not None:
                prefix = here.scopes if mark.is_relative else ""
                paths = tuple(join_path(prefix, path) if path else prefix for path in mark.paths)
                here = here._replace(paths=paths, is_in_module=True)
                openings.append(Opening(id(entry), paths, mark))
            elif self._scopes_are_paths and not here.is_in_module and not _NOT_A_PATH.search(name):
                path = join_path(here.scopes, name.replace("/", ".").strip("."))
                here = here._replace(paths=(path,), scopes=path, entered=(*here.entered, id(entry)))
                openings.append(Opening(id(entry), here.paths, None))
        return here, tuple(openings)

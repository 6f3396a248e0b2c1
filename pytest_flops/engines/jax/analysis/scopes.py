"""The named scopes with which a count marks equations, such as those of one module's call.

JAX keeps an equation's scopes through `grad`, `vmap` and all other transforms, so the marks can be
read off the final jaxpr.
"""

from __future__ import annotations

import contextlib
import enum
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.core import Tracer
from jax.extend.core import JaxprEqn

from pytest_flops.costs.cost import Cost
from pytest_flops.costs.registry import Rule
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.analysis.layouts import layout_of
from pytest_flops.engines.jax.arrays import Array
from pytest_flops.engines.jax.rules.labels import PREFIX
from pytest_flops.model.operation import Phase
from pytest_flops.model.spec import Spec, describe
from pytest_flops.model.tree import join_path

BACKWARD = f"{PREFIX}backward"
SETUP = f"{PREFIX}setup"
LOSS = f"{PREFIX}loss"
SEED = f"{PREFIX}seed"  # Its equations make the gradients of the outputs.
MARKER = f"{PREFIX}marker"  # Its equation only shows that a module was called.
# Its equations read the arrays that the model's own code differentiates.
DIFFERENTIATED = f"{PREFIX}differentiated"
# These label the equations inside a declared call's stand-in. `tracing.stand_ins` explains them.
CARRIER, SAVED, ALIAS = "carrier", "saved", "alias"

_RECOMPUTE = "rematted_computation"
# These scopes name no module. They are ours, or `remat`, `einsum` or Equinox opened them.
_NOT_A_PATH = re.compile(rf"^{PREFIX}|^checkpoint$|^{_RECOMPUTE}$|->|[,=]|^eqx\.|^equinox\.|^$")


class Purpose(enum.Enum):
    """The reason that an equation is in the jaxpr. Only the model's own equations are charged."""

    MODEL = enum.auto()
    LOSS = enum.auto()  # The equations of the loss and of the seeds take memory.
    SEED = enum.auto()
    DIFFERENTIATED = enum.auto()
    MARKER = enum.auto()
    SETUP = enum.auto()


_PURPOSES = {
    LOSS: Purpose.LOSS,
    SEED: Purpose.SEED,
    DIFFERENTIATED: Purpose.DIFFERENTIATED,
    SETUP: Purpose.SETUP,
    MARKER: Purpose.MARKER,
}


@dataclass(eq=False)
class ModuleCall:
    """One call of a module, as Python made it."""

    # There are several paths if sibling modules were stacked, and share the work evenly.
    paths: tuple[str, ...]
    kind: str
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...] = ()
    # This is false for a getter, and for a lifted transform around the real call.
    is_counted: bool = True
    is_relative: bool = False  # The paths continue those of the named scopes around the call.


@dataclass(eq=False)
class Declaration:
    """One call whose cost a rule has declared."""

    rule: Rule
    cost: Cost
    operands: tuple[Spec, ...] = ()
    results: tuple[Spec, ...] = ()
    devices: int = 1  # Sharding spreads the call over this many devices.

    def describe(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        self.operands, self.results = tuple(map(describe, operands)), tuple(map(describe, results))
        layouts = (layout_of(jax.typeof(one)) for one in results if isinstance(one, Tracer))
        self.devices = max((layout.devices(layout.dims) for layout in layouts), default=1)


class Renaming(NamedTuple):
    """A call of a shared layer, whose jaxpr has the scopes of the first equal layer.

    `names` maps the names of those scopes to this layer's own.
    """

    names: Mapping[str, str]


class Position(NamedTuple):
    """What an equation's scopes, and the equations around it, say about it."""

    paths: tuple[str, ...] = ("",)
    scopes: str = ""  # This is the path that a plain function's named scopes spell.
    is_in_module: bool = False
    phase: Phase = Phase.FORWARD
    purpose: Purpose = Purpose.MODEL
    is_differentiated: bool = False
    is_transposed: bool = False
    declaration: Declaration | None = None
    # These are the ids of the scopes in that path, which a gradient's name stack can repeat.
    entered: tuple[int, ...] = ()
    renaming: Mapping[str, str] = {}
    # Each `while` around the equation has the path that gave its trips.
    loops: tuple[str, ...] = ()
    axes: tuple[tuple[Hashable, int], ...] = ()  # These are the sizes of the named axes.
    shards: int = 1  # `shard_map` or `pmap` runs the equation on this many devices.
    is_in_kernel: bool = False


class Opening(NamedTuple):
    """A module call or named scope that an equation's own name stack opens."""

    identity: int
    paths: tuple[str, ...]
    call: ModuleCall | None


class Scopes:
    """Gives each call a scope of its own while tracing, and reads name stacks afterwards."""

    def __init__(self, are_paths: bool, is_step: bool) -> None:
        """`are_paths` says that the user's named scopes become rows of the report.

        `is_step` says that the gradient which the function itself takes is the backward pass.
        """
        self._are_paths = are_paths
        self._is_step = is_step
        self.path = ""  # This is the path of the module that is being traced.
        self._meanings: dict[str, ModuleCall | Declaration | Renaming] = {}
        self._known: dict[tuple[int, ...], tuple[Position, tuple[Opening, ...]]] = {}
        # `_known` is keyed by ids, which stay unique only while their objects are alive.
        self._kept: list[object] = []

    def name_for(self, meaning: ModuleCall | Declaration | Renaming) -> str:
        name = f"{PREFIX}{len(self._meanings)}"
        self._meanings[name] = meaning
        return name

    @contextlib.contextmanager
    def open(self, meaning: ModuleCall | Declaration) -> Iterator[None]:
        outer = self.path
        self.path = meaning.paths[0] if isinstance(meaning, ModuleCall) else outer
        try:
            with jax.named_scope(self.name_for(meaning)):
                yield
        finally:
            self.path = outer

    def is_ours(self, name: str) -> bool:
        """Return whether a scope stands for one call, and so has another name in an equal layer."""
        return name in self._meanings

    def is_in_declaration(self) -> bool:
        meanings = (self._meanings.get(entry.name) for entry in compat.current_stack())
        return any(isinstance(meaning, Declaration) for meaning in meanings)

    def follow(self, outer: Position, eqn: JaxprEqn) -> tuple[Position, tuple[Opening, ...]]:
        stack = compat.stack_of(eqn)
        if not stack:
            return outer, ()
        key = id(outer), *map(id, stack)
        if key not in self._known:
            self._known[key] = self._follow(outer, stack)
            self._kept += outer, stack
        return self._known[key]

    def _follow(
        self, here: Position, stack: Sequence[compat.StackEntry]
    ) -> tuple[Position, tuple[Opening, ...]]:
        openings = []
        for entry in stack:
            name = here.renaming.get(entry.name, entry.name)
            meaning = self._meanings.get(name)
            if not compat.is_scope(entry):
                here = self._transformed(here, name)
            elif isinstance(meaning, ModuleCall):
                prefix = here.scopes if meaning.is_relative else ""
                paths = tuple(join_path(prefix, path) if path else prefix for path in meaning.paths)
                here = here._replace(paths=paths, is_in_module=True)
                openings.append(Opening(id(entry), paths, meaning))
            elif isinstance(meaning, Declaration):
                # Of nested declarations, the outermost covers the others.
                here = here._replace(declaration=here.declaration or meaning)
            elif isinstance(meaning, Renaming):
                here = here._replace(renaming=meaning.names)
            elif name == BACKWARD:
                here = here._replace(phase=Phase.BACKWARD)
            elif name == _RECOMPUTE and here.phase is Phase.BACKWARD:
                here = here._replace(phase=Phase.RECOMPUTE)
            elif name in _PURPOSES:
                if here.purpose is Purpose.MODEL:
                    here = here._replace(purpose=_PURPOSES[name])
            elif self._spells_path(here, entry):
                path = join_path(here.scopes, name.replace("/", ".").strip("."))
                here = here._replace(paths=(path,), scopes=path, entered=(*here.entered, id(entry)))
                openings.append(Opening(id(entry), here.paths, None))
        return here, tuple(openings)

    def _transformed(self, here: Position, transform: str) -> Position:
        if transform == "transpose":
            return here._replace(is_transposed=True)
        if transform != "jvp":
            return here
        # Only the transpose of a derivative is a backward pass. Any other is the model's own linear
        # algebra.
        turns = self._is_step and here.is_transposed and here.phase is Phase.FORWARD
        return here._replace(is_differentiated=True, phase=Phase.BACKWARD if turns else here.phase)

    def _spells_path(self, here: Position, entry: compat.StackEntry) -> bool:
        if not self._are_paths or here.is_in_module or id(entry) in here.entered:
            return False
        return not _NOT_A_PATH.search(entry.name)

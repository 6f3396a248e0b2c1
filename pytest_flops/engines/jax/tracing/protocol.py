"""What the engine asks of the adapter of a model library, and what it gives the adapter."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

from pytest_flops.costs.registry import Rules
from pytest_flops.engines.jax.arrays import Array
from pytest_flops.engines.jax.tracing.arguments import Arguments, Containers
from pytest_flops.engines.jax.tracing.modules import ModuleCalls
from pytest_flops.engines.shared.activity import Activity
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.model.options import Options
from pytest_flops.model.tree import Tree, join_path


class Role(enum.Enum):
    """What an array that is no input is for."""

    TRAINABLE = enum.auto()  # a parameter, which gets a gradient if it is of floating point
    FROZEN = enum.auto()  # a parameter that gets none
    BUFFER = enum.auto()  # other state: in `weight_bytes`, but not in `params`
    OPTIMIZER_STATE = enum.auto()  # only in `peak_bytes`


class Weight(NamedTuple):
    """An array that a model or its optimizer holds."""

    # The tracer that the adapter was given, from before the call. One that the model closes over
    # is given as it is, and gets no gradient.
    array: Array
    role: Role
    keys: Sequence[str]  # it belongs to the deepest module whose path these begin with
    identity: Hashable = None  # the same for tied weights; by default, the array's
    variable: object = None  # the NNX variable around it, for filters
    # This many of the first keys lead to a training state, and may be no part of a module's path.
    outer_keys: int = 0

    def owner_among(self, paths: Container[str]) -> str:
        """Return the path of the deepest module that the keys lead to, or else the model's."""
        for keys in (self.keys, self.keys[self.outer_keys :]):
            if found := [path for path in itertools.accumulate(keys, join_path) if path in paths]:
                return found[-1]
        return ""

    @property
    def key(self) -> Hashable:
        return id(self.array) if self.identity is None else self.identity


class Holdings(NamedTuple):
    """What a model held during one trace. Every other traced array is an input."""

    weights: Sequence[Weight]
    state: Sequence[Array] = ()  # after the call: the work of updating it is counted


class TraceContext(NamedTuple):
    """The parts of one trace that an adapter works with."""

    options: Options
    tree: Tree
    rules: Rules
    patches: Patches  # undone when the trace ends
    activity: Activity  # patches are process-wide, and must do nothing unless this is on
    containers: Containers
    modules: ModuleCalls  # where the adapter sends each call of a module


# Gives the weights that a function was passed the roles and paths that a library knows for them.
Placement = Callable[[Sequence[Weight]], Sequence[Weight]]
# Starts to follow the modules of a library, other than those that the adapter runs itself.
Follower = Callable[[TraceContext], Placement | None]


class Adapter(Protocol):
    """Runs one model of one library. It serves each trace of that model in turn."""

    @property
    def is_function(self) -> bool:
        """Whether named scopes outside modules spell paths."""

    def begin(self, context: TraceContext, arguments: Arguments) -> object:
        """Start to follow modules. Returns the arrays and objects to trace with the arguments."""

    def run(self, held: object, arguments: Arguments, call: Callable[[object], None]) -> Holdings:
        """Give `call` the model, made of `begin`'s result with tracers in place of its arrays."""

    def inputs(self, arguments: Arguments) -> object:
        """The arguments without the model's parameters. The engine takes optimizer state out."""

    def recovery(self, error: Exception) -> str | None:
        """Prepare another trace that can get past this error, and say why; or return None."""

    def refinements(self) -> Iterator[str]:
        """After a trace that had to guess: prepare each better way in turn, and say why.

        The first that succeeds gives the count. If none does, the guess stands.
        """

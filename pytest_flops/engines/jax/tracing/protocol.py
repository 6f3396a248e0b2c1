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
    """The purpose of an array that is not an input."""

    TRAINABLE = enum.auto()  # This parameter gets a gradient, if it is of floating point.
    FROZEN = enum.auto()  # This parameter gets no gradient.
    BUFFER = enum.auto()  # Other state is in `weight_bytes`, but not in `params`.
    OPTIMIZER_STATE = enum.auto()  # This state shows only in `peak_bytes`.


class Weight(NamedTuple):
    """An array that a model or its optimizer holds."""

    # This is the tracer that the adapter was given before the call. An array that the model closes
    # over is given as it is, and gets no gradient.
    array: Array
    role: Role
    keys: Sequence[str]  # The weight belongs to the deepest module whose path these begin with.
    identity: Hashable = None  # Tied weights share this. By default it is the array's id.
    variable: object = None  # This is the NNX variable around the array, which filters test.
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
    # This is the state after the call, so that the work of updating it is counted.
    state: Sequence[Array] = ()


class TraceContext(NamedTuple):
    """The parts of one trace that an adapter works with."""

    options: Options
    tree: Tree
    rules: Rules
    patches: Patches  # The patches are undone when the trace ends.
    activity: Activity  # Patches hold for the whole process, and must do nothing unless this is on.
    containers: Containers
    modules: ModuleCalls  # The adapter sends each call of a module here.


# A placement gives a function's weights the roles and paths that a library knows for them.
Placement = Callable[[Sequence[Weight]], Sequence[Weight]]
# A follower starts to follow a library's modules, other than those that the adapter runs itself.
Follower = Callable[[TraceContext], Placement | None]


class Adapter(Protocol):
    """Runs one model of one library. It serves each trace of that model in turn."""

    @property
    def is_function(self) -> bool:
        """This is true if the named scopes outside modules make rows, as in a plain function."""

    def begin(self, context: TraceContext, arguments: Arguments) -> object:
        """Start to follow modules, and return the arrays and objects to trace with the
        arguments.
        """

    def run(self, held: object, arguments: Arguments, call: Callable[[object], None]) -> Holdings:
        """Build the model from `held`, and give it to `call`.

        `held` is what `begin` returned, with tracers in place of its arrays.
        """

    def inputs(self, arguments: Arguments) -> object:
        """Return the arguments without the parameters. The engine takes optimizer state out."""

    def recovery(self, error: Exception) -> str | None:
        """Prepare another trace that can get past this error and return why, or else
        return None.
        """

    def refinements(self) -> Iterator[str]:
        """Prepare each way to improve a trace that had to guess, and yield the reason for it.

        The first way that succeeds gives the count. The last one is to keep the guess.
        """

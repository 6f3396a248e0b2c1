"""What the engine asks of an adapter."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from pytest_flops.engines.jax.arguments import arrays_in, is_inexact, is_nnx
from pytest_flops.model.tree import Tree, join_path

if TYPE_CHECKING:
    from pytest_flops.engines.jax.session import Session

Arguments = tuple[Sequence[Any], dict[str, Any]]


class Guessing(NamedTuple):
    """How a trace recognises the copies that transforms make of modules."""

    attaches_paths: bool = False
    ruled_out: frozenset[str] = frozenset()  # modules that the model calls as themselves


class Adapter:
    """Serves each trace of one model in turn, from `begin` on."""

    is_function = False

    def __init__(self, model: Any) -> None:
        self.model = model
        self.guessing = Guessing()
        self.parameters: list[Any] = []  # the tracers to differentiate, once `run` has returned
        self.state: list[Any] = []  # what the model holds after the call
        self.sizes: list[tuple[Sequence[str], Hashable, int]] = []  # of weights without a node yet

    def begin(self, session: Session, arguments: Arguments) -> Any:
        """Start following modules. Returns the arrays and objects to trace with the arguments."""
        raise NotImplementedError

    def run(self, held: Any, arguments: Arguments, call: Callable[[Any], None]) -> None:
        """Give `call` the model, made of `begin`'s result with tracers in place of its arrays."""
        raise NotImplementedError

    def inputs(self, arguments: Arguments) -> Any:
        """The arguments whose shapes a baseline records."""
        return arguments

    def recovers_from(self, error: Exception) -> bool:
        """Whether another trace can get past this error."""
        return False

    def better_guesses(self) -> Iterator[Guessing]:
        """Ways in which another trace could tell apart modules that this one could not."""
        return iter(())

    def take_parameters(self, tree: Any) -> None:
        """From a pytree whose keys spell the modules' paths."""
        for keys, array in _parameters_in(tree):
            self.parameters.append(array)
            self.sizes.append((keys, len(self.sizes), int(array.size)))


def _parameters_in(tree: Any) -> Iterator[tuple[list[str], Any]]:
    for keys, leaf in jax.tree.leaves_with_path(tree, lambda item: is_nnx(item, "Variable")):
        if is_nnx(leaf, "Param") or not is_nnx(leaf, "Variable"):
            yield from ((key_names(keys), array) for array in arrays_in(leaf) if is_inexact(array))


def key_names(keys: Sequence[Any]) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in keys]


def record_sizes(tree: Tree, sizes: Sequence[tuple[Sequence[str], Hashable, int]]) -> None:
    """Each weight goes to the deepest module that its keys lead to."""
    for keys, identity, size in sizes:
        path = owner = ""
        for key in keys:
            path = join_path(path, key)
            owner = path if path in tree.nodes else owner
        tree.nodes[owner].hold(identity, size, 0)

"""What `count` asks of an engine. Each engine is a module with these functions."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from pytest_flops.model.options import Options
from pytest_flops.model.tree import Tree


class Engine(Protocol):
    """Turns a model of one framework into a tree with all of its figures."""

    def count(
        self, model: object, args: tuple[object, ...], kwargs: dict[str, object], options: Options
    ) -> Tree:
        """Count one call, and leave the model and the arguments as they were."""

    def ambient_state(self) -> Callable[[], AbstractContextManager[object]]:
        """Return a context manager that restores the framework's present settings for a recount."""


class WatchingEngine(Engine, Protocol):
    """An engine that can also follow code as it really runs."""

    def watch(self, model: object, options: Options) -> AbstractContextManager[Tree]:
        """Count the code in a block. The tree is complete once the block has ended."""

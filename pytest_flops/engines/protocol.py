"""What `count` asks of an engine. Each engine is a module with these functions."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from pytest_flops.model.options import Options
from pytest_flops.model.tree import Tree


class Engine(Protocol):
    """Turns a model of one framework into a closed tree."""

    def count(
        self, model: object, args: tuple[object, ...], kwargs: dict[str, object], options: Options
    ) -> Tree:
        """Count one call, and leave the model and the arguments as they were."""

    def ambient_state(self) -> Callable[[], AbstractContextManager[object]]:
        """A way to count again later, under the framework's settings as they are now."""


class WatchingEngine(Engine, Protocol):
    """An engine that can also follow code as it really runs."""

    def watch(self, model: object, options: Options) -> AbstractContextManager[Tree]:
        """The tree is complete once the block has ended."""

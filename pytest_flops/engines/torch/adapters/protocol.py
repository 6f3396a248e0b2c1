"""What the engine needs to know of a module."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch


class Weight(NamedTuple):
    """A tensor that a module holds."""

    tensor: torch.Tensor
    is_parameter: bool  # This is False for a buffer, which adds bytes and no `params`.
    # This identifies a tensor that is made anew each time that it is asked for.
    identity: object = None


class Child(NamedTuple):
    """A module inside another."""

    name: str  # The name is empty for the module inside a wrapper, which adds nothing to the path.
    module: torch.nn.Module
    old_name: str | None = None  # Paths may also use this spelling.


class Adapter(Protocol):
    """Reads the modules of one library."""

    def accepts(self, module: torch.nn.Module) -> bool: ...

    def kind(self, module: torch.nn.Module) -> str:
        """Return the name of the module's class, as the user wrote it."""

    def is_built(self, module: torch.nn.Module) -> bool:
        """Return False if the first call will do work of its own to make weights and children."""

    def children(self, module: torch.nn.Module) -> Iterable[Child]: ...

    def weights(self, module: torch.nn.Module) -> Iterable[Weight]:
        """Return the module's own weights, without its children's."""

"""What the engine needs to know of a module."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch


class Weight(NamedTuple):
    """A tensor that a module holds."""

    tensor: torch.Tensor
    is_parameter: bool  # False for a buffer, which adds bytes and no `params`
    identity: object = None  # for a tensor that is made anew each time that it is asked for


class Child(NamedTuple):
    """A module inside another."""

    name: str  # "" for the module that a wrapper stands for, which adds nothing to the path
    module: torch.nn.Module
    old_name: str | None = None  # another spelling that paths may use


class Adapter(Protocol):
    """Reads the modules of one library."""

    def accepts(self, module: torch.nn.Module) -> bool: ...

    def kind(self, module: torch.nn.Module) -> str:
        """The name of its class, as the user wrote it."""

    def is_built(self, module: torch.nn.Module) -> bool:
        """False if its first call will do work of its own to make its weights and children."""

    def children(self, module: torch.nn.Module) -> Iterable[Child]: ...

    def weights(self, module: torch.nn.Module) -> Iterable[Weight]:
        """Its own, without its children's."""

"""Finding the module that each node of a compiled graph belongs to.

Equal blocks share one graph, which names the modules of the block that was traced. So a module is
remembered by the way to it from a variable of the frame, and is looked up again for each run.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import fx

from pytest_flops.engines.torch.compiled.graphs import compat
from pytest_flops.model.tree import Node


class Place(NamedTuple):
    """Where a module is found. The variable is empty for one that no variable leads to."""

    variable: str
    path: str
    traced: Node  # This is the node of the module that Dynamo saw.


Scope = Mapping[str, torch.nn.Module]


class Owners:
    """Knows the modules in the variables of the frame that is about to run."""

    def __init__(self, nodes: Mapping[int, Node]) -> None:
        self._nodes = nodes
        self.scope: Scope = {}

    def enter_frame(self, variables: Mapping[str, object]) -> None:
        self.scope = {
            name: value for name, value in variables.items() if isinstance(value, torch.nn.Module)
        }

    def finder(self) -> dict[int, Place]:
        """Return the place of each module that has a row, by its identity."""
        places = {identity: Place("", "", node) for identity, node in self._nodes.items()}
        for variable, root in self.scope.items():
            for path, module in root.named_modules():
                if id(module) in self._nodes:
                    places[id(module)] = Place(variable, path, self._nodes[id(module)])
        return places

    def node_at(self, place: Place, scope: Scope) -> Node:
        try:
            return self._nodes[id(scope[place.variable].get_submodule(place.path))]
        except (KeyError, AttributeError):
            return place.traced


def places_in(graph: fx.Graph, known: Mapping[int, Place]) -> dict[fx.Node, Place | None]:
    """Return the place of each node's module, which is None for the frame's own code."""
    places: dict[fx.Node, Place | None] = {}
    place = None
    for node in graph.nodes:
        identities = compat.module_ids(node)
        if identities is not None:  # A node that the compiler has added follows the one before it.
            place = next((known[one] for one in reversed(identities) if one in known), None)
        places[node] = place
    return places

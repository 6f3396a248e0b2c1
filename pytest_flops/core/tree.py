"""The module tree that an engine fills and everything else reads."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from pytest_flops.core.formulas import Work
from pytest_flops.core.spec import Spec

# Libraries that decide how a model's work is spelt. A baseline records those that it came from.
_LIBRARIES = (
    "torch",
    "jax",
    "flax",
    "equinox",
    "transformers",
    "diffusers",
    "peft",
    "timm",
    "torchvision",
)


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    RECOMPUTE = 2  # forward work redone during the backward pass


class Tally(NamedTuple):
    """A module's FLOPs. `backward` includes `recompute`."""

    forward: int = 0
    backward: int = 0
    recompute: int = 0
    matmul_forward: int = 0
    matmul_backward: int = 0
    matmul_recompute: int = 0

    def figure(self, which: str, matmul: bool = False) -> int:
        if which == "total":
            return self.figure("forward", matmul) + self.figure("backward", matmul)
        return int(getattr(self, f"matmul_{which}" if matmul else which))


class Uncounted(NamedTuple):
    """An operation whose cost is unknown."""

    op: str
    module: str
    reason: str
    hidden: bool = True  # False for a framework's own operation that merely lacks a rule
    target: str | None = None  # source text of what `register_cost` would take

    def __str__(self) -> str:
        return f"{self.op} in {module_label(self.module)}: {self.reason}"


class Node:
    """One module. Engines charge it; `Tree.close` works out the sums."""

    def __init__(self, path: str, kind: str = "") -> None:
        self.path = path
        self.kind = kind
        self.children: list[Node] = []
        self.calls = 0
        self.inputs: tuple[Spec, ...] = ()
        self.outputs: tuple[Spec, ...] = ()
        # Keyed by the weight's identity, so that a shared one counts once: (size, trainable).
        self.weights: dict[Hashable, tuple[int, bool]] = {}
        self.charges: dict[tuple[str, Phase], list[int]] = {}
        self.own = self.whole = Tally()
        self.params = self.trainable_params = 0

    def charge(self, op: str, phase: Phase, work: Work) -> None:
        amounts = self.charges.setdefault((op, phase), [0, 0])
        amounts[0] += work.matmul
        amounts[1] += work.other

    def ops(self) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for (op, _), amounts in self.charges.items():
            totals[op] += sum(amounts)
        return dict(totals.most_common())

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()

    def sum_up(self) -> dict[Hashable, tuple[int, bool]]:
        own = [0] * 6
        for (_, phase), (matmul, other) in self.charges.items():
            for slot in (Phase.BACKWARD, phase) if phase is Phase.RECOMPUTE else (phase,):
                own[slot] += matmul + other
                own[slot + 3] += matmul
        weights = dict(self.weights)
        for child in self.children:
            weights.update(child.sum_up())
        self.own = self.whole = Tally(*own)
        if self.children:
            tallies = [self.own, *(child.whole for child in self.children)]
            self.whole = Tally(*map(sum, zip(*tallies, strict=True)))
        self.params = sum(size for size, _ in weights.values())
        self.trainable_params = sum(size for size, trainable in weights.values() if trainable)
        return weights


@dataclass
class Tree:
    """The result of one count."""

    framework: str
    nodes: dict[str, Node] = field(default_factory=lambda: {"": Node("")})
    has_backward: bool = False
    executed: bool = False
    reads_values: bool = False
    training: bool | None = None
    steps: int = 0  # operations seen, a measure of how long counting takes
    arguments: tuple[Spec, ...] = ()  # every array that the user passed
    result: Any = None  # the outputs as specs, nested as the model returned them
    uncounted: list[Uncounted] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    libraries: dict[str, str] = field(default_factory=dict)  # minor versions by name

    @property
    def root(self) -> Node:
        return self.nodes[""]

    def node(self, path: str, kind: str = "") -> Node:
        """The node at a path, made on first use together with its ancestors."""
        node = self.nodes.get(path)
        if node is None:
            parent = self.node(parent_path(path))
            node = self.nodes[path] = Node(path)
            parent.children.append(node)
        node.kind = node.kind or kind
        return node

    def uses(self, cls: type) -> None:
        """Record the libraries that a module's class comes from."""
        for base in cls.__mro__:
            self._record_version(str(base.__module__).partition(".")[0])

    def _record_version(self, library: str) -> None:
        if library in _LIBRARIES and library not in self.libraries:
            version = str(getattr(sys.modules.get(library), "__version__", ""))
            self.libraries[library] = ".".join(version.split(".")[:2])

    def cannot_count(self, item: Uncounted) -> None:
        if item not in self.uncounted:
            self.uncounted.append(item)

    def note_undone_change(self, argument: str) -> None:
        self.notes.append(
            f"The model changed its argument {argument}, and the change was undone. To count a "
            "later step against it, run the earlier steps in .using(setup=...)."
        )

    def close(self) -> Tree:
        self._record_version(self.framework)
        self.root.sum_up()
        self.nodes = {node.path: node for node in self.root.walk()}
        return self


def parent_path(path: str) -> str:
    return path.rpartition(".")[0]


def join_path(parent: str, name: object) -> str:
    return f"{parent}.{name}" if parent else str(name)


def path_depth(path: str) -> int:
    return path.count(".") + 1 if path else 0


def unnumbered(path: str) -> str:
    """What the paths of repeated layers have in common."""
    return re.sub(r"[0-9]+", "*", path)


def module_label(path: str) -> str:
    return path or "(model)"

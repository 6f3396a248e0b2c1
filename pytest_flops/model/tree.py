"""The module tree that an engine fills and everything else reads."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_flops.devices import Device
from pytest_flops.model.operation import Operation, Phase
from pytest_flops.model.peak import Peak
from pytest_flops.model.quantities import Combination, quantity_of
from pytest_flops.model.spec import Spec

# A new version of one of these libraries may run a model with other operations, so a baseline
# records the versions that it was counted with.
_LIBRARIES = frozenset(
    {"torch", "transformers", "diffusers", "peft", "timm", "torchvision"}
    | {"jax", "flax", "equinox", "haiku", "keras"}
)


class Uncounted(NamedTuple):
    """An operation whose cost is unknown."""

    op: str
    module: str
    reason: str
    hidden: bool = True  # This is False for a framework's own operation that merely lacks a rule.
    # This is the source text of the target that `register_cost` would take.
    target: str | None = None

    def __str__(self) -> str:
        return f"{self.op} in {module_label(self.module)}: {self.reason}"


class Node:
    """One module, with the operations that it ran and the weights that it holds."""

    def __init__(self, path: str, kind: str = "") -> None:
        self.path = path
        self.kind = kind  # The kind is the name of the module's class.
        self.children: list[Node] = []
        self.shared: list[Node] = []  # These children are listed under another path of the tree.
        self.calls = 0
        self.inputs: tuple[Spec, ...] = ()
        self.outputs: tuple[Spec, ...] = ()
        # This says how often the module itself ran each operation, in each pass.
        self.records: dict[tuple[Operation, Phase], int] = {}
        # The key is a weight's identity, so that a weight which two modules share counts once.
        self.weights: dict[Hashable, Mapping[str, int]] = {}
        # `own` has the figures without the children, and `whole` with them. A missing figure is 0.
        self.own: dict[str, int] = {}
        self.whole: dict[str, int] = {}

    def hold(self, identity: Hashable, params: int, nbytes: int, is_trainable: bool = True) -> None:
        """Record a weight. A buffer has no `params`, and a shard has those of the whole weight."""
        self.weights[identity] = {
            "params": params,
            "trainable_params": params * is_trainable,
            "weight_bytes": nbytes,
        }

    def ops(self) -> dict[str, int]:
        """Return the module's own FLOPs of both passes by operation, the largest first."""
        totals: Counter[str] = Counter()
        for (operation, _), repeats in self.records.items():
            totals[operation.name] += sum(operation.work) * repeats
        return dict((+totals).most_common())

    def walk(self) -> Iterator[Node]:
        """Yield this node and those below it, parents first."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending.extend(reversed(node.children))


@dataclass
class Tree:
    """The result of one count. Its figures are complete once its trace has been measured."""

    framework: str
    device: Device | None = None  # The count was made for this named device.
    nodes: dict[str, Node] = field(default_factory=lambda: {"": Node("")})
    # A wrapper such as DDP adds a segment to paths. This maps each such spelling to the real path.
    aliases: dict[str, str] = field(default_factory=dict)
    has_backward: bool = False
    executed: bool = False
    reads_values: bool = False
    training: bool | None = None
    steps: int = 0  # The count saw this many operations, which tells how long counting takes.
    arguments: tuple[Spec, ...] = ()  # The user passed these arrays as data.
    # Baselines of format 1 list an optimizer's state among the arguments, and are compared with
    # this.
    arguments_with_state: tuple[Spec, ...] | None = None
    result: object = None  # These are the outputs as specs, nested as the model returned them.
    peak: Peak | None = None
    unmeasured_share: float = 0.0  # This share of `seconds` rests on no measurement.
    fits: bool | None = None  # This is None without a named device, or if the peak is unknown.
    # This says why a quantity could not be counted, by the name of its family.
    unknown: dict[str, str] = field(default_factory=dict)
    # These quantities are the whole mesh's and not one device's. Each has the reason and the fix.
    undivided: dict[str, str] = field(default_factory=dict)
    donated_bytes: int = 0  # The caller gave up arguments of this size to the step.
    uncounted: list[Uncounted] = field(default_factory=list)
    # `count` warns of each note, and a strict gate fails on it.
    notes: list[str] = field(default_factory=list)
    # Remarks state assumptions and give hints. They never fail a test.
    remarks: list[str] = field(default_factory=list)
    # This has the minor version of each library that the model uses.
    libraries: dict[str, str] = field(default_factory=dict)
    _listed: set[Uncounted] = field(default_factory=set, repr=False)

    @property
    def root(self) -> Node:
        return self.nodes[""]

    def node(self, path: str, kind: str = "") -> Node:
        """Return the node at a path. A missing one is made, together with its ancestors."""
        missing, above = [], path
        while above not in self.nodes:
            missing.append(above)
            above = parent_path(above)
        node = self.nodes[above]
        for step in reversed(missing):
            node.children.append(Node(step))
            node = self.nodes[step] = node.children[-1]
        node.kind = node.kind or kind
        return node

    def is_known(self, figure: str) -> bool:
        quantity = quantity_of(figure)
        if quantity.family in self.unknown or (quantity.needs_device and self.device is None):
            return False
        return self.has_backward or not quantity.needs_backward

    def figure(self, node: Node, name: str, own: bool = False) -> int | None:
        """Return a module's figure, or None if it cannot be known."""
        if not self.is_known(name):
            return None
        if quantity_of(name).combination is Combination.PEAK:
            return None if own else node.whole.get(name)
        return (node.own if own else node.whole).get(name, 0)

    def parts(self, node: Node, name: str, own: bool = False) -> dict[str, int] | None:
        """Return a split quantity's figures by part, without those that are 0."""
        if not self.is_known(name):
            return None
        figures = sorted((node.own if own else node.whole).items())
        prefix = f"{name}."
        return {key.removeprefix(prefix): n for key, n in figures if n and key.startswith(prefix)}

    def uses(self, cls: type) -> None:
        """Record the libraries that a module's class comes from."""
        for base in cls.__mro__:
            self.record_version(str(base.__module__).partition(".")[0])

    def record_version(self, library: str) -> None:
        if library in _LIBRARIES and library not in self.libraries:
            version = str(getattr(sys.modules.get(library), "__version__", ""))
            self.libraries[library] = ".".join(version.split(".")[:2])

    def cannot_count(self, item: Uncounted) -> None:
        if item not in self._listed:
            self._listed.add(item)
            self.uncounted.append(item)

    def remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)

    def note_undone_change(self, argument: str) -> None:
        self.notes.append(
            f"The model changed its argument {argument}, and the change was undone. To count a "
            "later step against it, run the earlier steps in .using(setup=...)."
        )


def parent_path(path: str) -> str:
    return path.rpartition(".")[0]


def join_path(parent: str, name: object) -> str:
    return f"{parent}.{name}" if parent else str(name)


def path_depth(path: str) -> int:
    return path.count(".") + 1 if path else 0


def unnumbered(path: str) -> str:
    """Return a path with `*` for each number, which makes it the same for repeated layers."""
    return re.sub(r"[0-9]+", "*", path)


def module_label(path: str) -> str:
    return path or "(model)"

"""What a baseline records of one measurement."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_flops.costs.formulas import RULES_VERSION
from pytest_flops.model.tree import Node, Tree, parent_path, path_depth

PASSES = ("forward", "backward")


class Line(NamedTuple):
    """One module's FLOPs, its children's included. Backward is None if it was not counted."""

    kind: str
    forward: int
    backward: int | None
    matmul_forward: int
    matmul_backward: int | None

    def figure(self, which: str, matmul: bool = False) -> int:
        if which == "total":
            return sum(self.figure(one, matmul) for one in PASSES)
        return getattr(self, f"matmul_{which}" if matmul else which) or 0


@dataclass(frozen=True)
class Entry:
    inputs: tuple[tuple[int, ...], ...]
    training: bool | None
    params: int
    rules: int
    libraries: Mapping[str, str]
    reads_values: bool
    depth: int | None
    modules: Mapping[str, Line]

    @classmethod
    def of(cls, tree: Tree) -> Entry:
        def line(node: Node) -> Line:
            whole, known = node.whole, tree.has_backward
            return Line(
                node.kind,
                whole.get("forward", 0),
                whole.get("backward", 0) if known else None,
                whole.get("matmul_forward", 0),
                whole.get("matmul_backward", 0) if known else None,
            )

        lines = {path: line(node) for path, node in tree.nodes.items()}
        return cls(
            inputs=tuple(tuple(map(int, spec.shape)) for spec in tree.arguments),
            training=tree.training,
            params=tree.root.whole.get("params", 0),
            rules=RULES_VERSION,
            libraries=dict(tree.libraries),
            reads_values=tree.reads_values,
            depth=None,
            modules={
                path: item for path, item in lines.items() if not path or item.figure("total")
            },
        )

    @property
    def root(self) -> Line:
        return self.modules[""]

    @property
    def passes(self) -> tuple[str, ...]:
        return PASSES[:1] if self.root.backward is None else PASSES

    def down_to(self, depth: int | None) -> Entry:
        if depth is None or (self.depth is not None and self.depth <= depth):
            return self
        kept = {path: line for path, line in self.modules.items() if path_depth(path) <= depth}
        return replace(self, depth=int(depth), modules=kept)

    def own(self, which: str, matmul: bool) -> dict[str, int]:
        """Each module's figure without those of its recorded children."""
        own = {path: line.figure(which, matmul) for path, line in self.modules.items()}
        for path, line in self.modules.items():
            if path and parent_path(path) in own:
                own[parent_path(path)] -= line.figure(which, matmul)
        return own


def at_one_depth(before: Entry, after: Entry) -> tuple[Entry, Entry]:
    return before.down_to(after.depth), after.down_to(before.depth)


class Key(NamedTuple):
    test: str  # its name within its file
    name: str  # of the measurement


Entries = dict[Key, Entry]

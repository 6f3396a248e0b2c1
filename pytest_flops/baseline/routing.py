"""Telling another routing of tokens from a change to the model."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from pytest_flops.model.operation import Phase
from pytest_flops.model.tree import Tree, unnumbered


class Routing(NamedTuple):
    """Two checksums of a count that depended on computed values.

    When tokens go to other experts, the same kinds of operations run at other sizes, and bytes
    and host syncs change with them. A change to the model's code usually runs other operations.
    """

    operations: str
    sizes: str

    @classmethod
    def of(cls, tree: Tree) -> Routing | None:
        if not tree.reads_values:
            return None
        operations = set()
        sizes: Counter[tuple[str, int]] = Counter()
        for path, node in tree.nodes.items():
            pattern = unnumbered(path)
            for (operation, phase), repeats in node.records.items():
                # Whether a reshape copies can depend on a size, so copies and views are left out.
                if phase is not Phase.BACKWARD and (any(operation.work) or operation.is_host_sync):
                    dtypes = [result.dtype for result in operation.results]
                    operations.add(f"{pattern} {phase.name} {operation.name} {dtypes}")
                if phase is Phase.FORWARD and operation.work.matmul:
                    sizes[path, int(operation.work.matmul)] += repeats
        return cls(checksum(operations), checksum(map(str, sizes.items())))


def checksum(lines: Iterable[str]) -> str:
    text = "\n".join(sorted(lines))
    return f"{zlib.crc32(text.encode('utf-8', 'backslashreplace')):08x}"

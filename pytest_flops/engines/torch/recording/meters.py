"""The parts that follow a running model, as the interceptors are given them."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_flops.engines.torch.activity import Activity
from pytest_flops.engines.torch.memory.storages import Storages
from pytest_flops.engines.torch.ownership import Ownership
from pytest_flops.engines.torch.recording.fused import FusedCalls
from pytest_flops.engines.torch.recording.recorder import Recorder
from pytest_flops.model.tree import Tree, Uncounted


@dataclass(frozen=True)
class Meters:
    """Everything that an interceptor reports to."""

    tree: Tree
    activity: Activity
    ownership: Ownership
    recorder: Recorder
    storages: Storages
    fused: FusedCalls

    def hidden_work(self, op: str, reason: str, target: str | None = None) -> None:
        """List work of the running module that cannot be seen, unless its cost is declared."""
        frame = self.ownership.here()
        if not frame.muted:
            self.tree.cannot_count(Uncounted(op, frame.node.path, reason, target=target))

"""What each of PyTorch's collective operators sends and receives, and how that is recorded.

A collective in the running lane blocks it. An asynchronous one goes to a lane of its own, and
holds up only the calls that use its blocks. A wait is such a call.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from pytest_flops.engines.torch import callers
from pytest_flops.engines.torch.distributed import compat
from pytest_flops.engines.torch.forms import tensors_in
from pytest_flops.engines.torch.memory.allocations import Storage
from pytest_flops.engines.torch.ownership import Frame
from pytest_flops.engines.torch.recording.meters import Meters
from pytest_flops.model.operation import Collective, Kernel, Operation
from pytest_flops.model.spec import Spec

NETWORK_LANE = 1
_WAIT = Operation("wait", kernel=Kernel.COLLECTIVE, launches=0)


def operation_of(
    kind: str, operands: Sequence[Spec], results: Sequence[Spec], group: dist.ProcessGroup
) -> Operation:
    sent, received = (sum(spec.nbytes for spec in specs) for specs in (operands, results))
    return Operation(
        kind,
        tuple(operands),
        tuple(results),
        moved_bytes=sent + received,
        collective=Collective(kind, sent, received, group.size(), compat.rank_stride(group)),
        kernel=Kernel.COLLECTIVE,
        source=callers.model_line(),
    )


def record(
    meters: Meters,
    operation: Operation,
    frame: Frame,
    reads: Iterable[Storage] = (),
    writes: Iterable[Storage] = (),
    is_async: bool = False,
) -> None:
    """A collective counts in a muted frame too, since no declared cost includes communication."""
    recorder, lane = meters.recorder, meters.recorder.lane
    if not frame.aside:
        recorder.lane = lane or NETWORK_LANE * is_async
        recorder.write(operation, frame.node, frame.phase, reads, writes)
        recorder.lane = lane


def record_wait(meters: Meters, storages: Iterable[Storage]) -> None:
    """The wait has the blocks as its writes, since a read could make activations of them."""
    frame = meters.ownership.here()
    if not frame.aside:
        meters.recorder.write(_WAIT, frame.node, frame.phase, (), storages)


class Signature(NamedTuple):
    """A collective's kind, and the positions of the arguments that it reads and writes."""

    kind: str
    reads: int | None
    writes: int | None


def _each(names: str, signature: Signature) -> dict[str, Signature]:
    return {f"c10d::{name}": signature for name in names.split()}


# A collective with a root, such as `gather`, counts as the kind that moves as many bytes as its
# root does.
SIGNATURES = {
    **_each("allreduce_ allreduce_coalesced_", Signature("all_reduce", 0, 0)),
    **_each(
        "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ "
        "gather_ gather_into_tensor_",
        Signature("all_gather", 1, 0),
    ),
    **_each(
        "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_",
        Signature("reduce_scatter", 1, 0),
    ),
    **_each("reduce_", Signature("reduce_scatter", 0, 0)),
    **_each("alltoall_ alltoall_base_", Signature("all_to_all", 1, 0)),
    **_each("broadcast_", Signature("broadcast", 0, 0)),
    **_each("scatter_", Signature("broadcast", 1, 0)),
    **_each("send", Signature("permute", 0, None)),
    **_each("recv_ recv_any_source_", Signature("permute", None, 0)),
}


@dataclass(frozen=True)
class Exchange:
    """One call of a collective, as one rank sees it."""

    kind: str
    operands: list[torch.Tensor]
    results: list[torch.Tensor]

    @classmethod
    def of(cls, signature: Signature, args: Sequence[object]) -> Exchange:
        operands, results = ([] if at is None else tensors_in(args[at]) for at in signature[1:])
        return cls(signature.kind, operands, results)

    def echo(self) -> None:
        """Fills the results from the operands, since fake ranks would leave them uninitialised.

        A rank thus gets as many tokens from an all-to-all as it sends, which is an even load.
        """
        for index, result in enumerate(self.results):
            source = self.operands[index % len(self.operands)] if self.operands else None
            if source is None or not source.numel():
                result.zero_()
            elif not any(result is operand for operand in self.operands):
                repeats = -(-result.numel() // source.numel())
                values = source.flatten()[: result.numel()].repeat(repeats)
                result.copy_(values[: result.numel()].view(result.shape))

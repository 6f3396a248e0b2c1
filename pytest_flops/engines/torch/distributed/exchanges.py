"""What each of PyTorch's collective operators sends and receives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pytest_flops.engines.torch.forms import bytes_of, spec_of, tensors_in
from pytest_flops.model.operation import Collective, Operation


class Signature(NamedTuple):
    """A collective's kind, and the positions of the arguments that it reads and writes."""

    kind: str
    reads: int | None
    writes: int | None


def _each(names: str, signature: Signature) -> dict[str, Signature]:
    return {f"c10d::{name}": signature for name in names.split()}


# A collective with a root counts as the kind that moves as many bytes for that root.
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
    group_size: int

    @classmethod
    def of(cls, signature: Signature, args: Sequence[object], group_size: int) -> Exchange:
        operands, results = ([] if at is None else tensors_in(args[at]) for at in signature[1:])
        return cls(signature.kind, operands, results, group_size)

    def operation(self) -> Operation:
        sent, received = sum(map(bytes_of, self.operands)), sum(map(bytes_of, self.results))
        return Operation(
            self.kind,
            tuple(map(spec_of, self.operands)),
            tuple(map(spec_of, self.results)),
            moved_bytes=sent + received,
            collective=Collective(self.kind, sent, received, self.group_size),
        )

    def echo(self) -> None:
        """Fill the results from the operands, where fake ranks would leave them uninitialised.

        So a rank gets as many tokens from an all-to-all as it sends, which is an even load.
        """
        for index, result in enumerate(self.results):
            source = self.operands[index % len(self.operands)] if self.operands else None
            if source is None or not source.numel():
                result.zero_()
            elif not any(result is operand for operand in self.operands):
                repeats = -(-result.numel() // source.numel())
                values = source.flatten()[: result.numel()].repeat(repeats)
                result.copy_(values[: result.numel()].view(result.shape))

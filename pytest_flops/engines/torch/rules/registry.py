"""The table from operator names to rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from pytest_flops.engines.shared.rule_table import registrar
from pytest_flops.model.operation import Work


class Knowledge(Protocol):
    """A count knows these things beyond shapes. A rule that asks for one is run at every call."""

    @property
    def padded_length(self) -> int:
        """This is the length of the batch that the transformer fast path last unpadded."""

    @property
    def counts_masks(self) -> bool:
        """This says whether attention is charged only for the pairs that its mask leaves."""

    def live_pairs(
        self, heads: int, queries: int, keys: int, mask: torch.Tensor | None, is_causal: bool
    ) -> int:
        """Return the query-key pairs to charge. `heads` counts the heads of all batches."""

    def integers(self, tensor: torch.Tensor) -> list[int] | None:
        """Return a small tensor's values as a flat list, or None if they are unknown."""


@dataclass(frozen=True)
class Call:
    """One call of an operator. Rules read shapes and dtypes off it, and never values."""

    parameters: Sequence[tuple[str, Any]]  # These are the schema's names and defaults.
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    known: Knowledge

    def __getitem__(self, which: int | str) -> Any:
        """Return an argument by position or name, or None if the operator has no such argument."""
        for position, (name, default) in enumerate(self.parameters):
            if which in (position, name):
                is_positional = position < len(self.args)
                return self.args[position] if is_positional else self.kwargs.get(name, default)
        return None

    @property
    def out(self) -> Any:
        return self.result[0] if isinstance(self.result, tuple | list) else self.result


@dataclass(frozen=True)
class Saved:
    """What an accelerator's kernel keeps for its backward pass."""

    operands: Sequence[torch.Tensor] = ()
    results: Sequence[int] = ()  # These are positions among the tensors that the call returns.
    extra_bytes: int = 0


@dataclass(frozen=True)
class Fused:
    """This is the cost of a call whose backward pass is charged as a whole, whatever its kernels.

    `backward` is told which of `operands` need a gradient, and returns None if the cost is unknown.
    With `saved`, what it declares replaces the memory of the kernels underneath.
    """

    forward: Work
    operands: Sequence[Any]
    backward: Callable[..., Work | None]
    saved: Saved | None = None


def each_operand(forward: Work, *operands: Any, extra: int = 0) -> Fused:
    """Return a product's cost, which is repeated for each operand that needs a gradient."""
    return Fused(
        forward.plus(Work(other=extra)), operands, lambda *needs: forward.times(sum(needs))
    )


# A rule may return a dict, which splits the work over the running module ("") and its children.
Rule = Callable[[Call], Work | Fused | dict[str, Work]]
RULES: dict[str, Rule] = {}
rule = registrar(RULES)  # The names lack `aten::` and an in-place underscore.


def is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def is_sparse(tensor: torch.Tensor) -> bool:
    return "sparse" in str(tensor.layout)


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)

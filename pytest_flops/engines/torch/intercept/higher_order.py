"""Following the operators that take functions, which are `cond`, the loops and flex attention."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from pytest_flops.common import nest
from pytest_flops.engines.shared.patch_table import Patch, PatchTable
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.context import Context
from pytest_flops.engines.torch.intercept.flex_attention import FlexAttention

_Tensors = Sequence[torch.Tensor]
_Body = Callable[..., _Tensors]


class HigherOrder:
    """Runs an operator's functions as plain Python, so that each operator inside them is seen."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._meters = context.meters

    def install(self, patches: PatchTable) -> None:
        allow = functools.partial(compat.allow_flex_attention_anywhere, patches)
        patches.when_imported("torch.nn.attention.flex_attention", allow)
        # Each of these operators compiles its functions first, and so imports Dynamo.
        patches.when_imported(compat.DYNAMO, functools.partial(self._follow, patches))

    def _follow(self, patches: PatchTable) -> None:
        compat.allow_eager_associative_scan(patches)
        flex = FlexAttention(self._context)
        for module, cls, handler in (
            ("cond", "CondOp", self._cond),
            ("while_loop", "WhileLoopOp", _while_loop),
            ("map", "MapImpl", _map),
            ("scan", "ScanOp", _scan),
            ("associative_scan", "AssociativeScanOp", _associative_scan),
            ("flex_attention", "FlexAttentionHOP", flex.forward),
            ("flex_attention", "FlexAttentionBackwardHOP", flex.backward),
        ):
            target = f"torch._higher_order_ops.{module}:{cls}.__call__"
            patches.apply(Patch(target, functools.partial(_in_place_of, handler)))

    def _cond(
        self, predicate: object, if_true: _Body, if_false: _Body, operands: _Tensors
    ) -> object:
        """Run both branches. The dearer one is charged, and it gets the gradient."""
        if self._context.settings.is_watching or not isinstance(predicate, torch.Tensor):
            return (if_true if predicate else if_false)(*operands)
        spans, results = [], []
        for branch in (if_true, if_false):
            with self._meters.recorder.tentatively() as span:
                results.append(branch(*operands))
            spans.append(span)
        dearer = int(spans[1].flops() > spans[0].flops())
        spans[1 - dearer].discard()
        cheaper = nest.leaves(results[1 - dearer], torch.Tensor)
        takes_dearer = predicate.reshape(()).bool() ^ bool(dearer)

        def choose(result: torch.Tensor) -> torch.Tensor:
            other = next(cheaper).detach()
            return (
                torch.where(takes_dearer, result, other) if other.shape == result.shape else result
            )

        return nest.mapped(choose, results[dearer], torch.Tensor)


def _in_place_of(
    handler: Callable[..., object], original: object, op: object, /, *args: object, **kwargs: object
) -> object:
    return handler(*args, **kwargs)


def _while_loop(
    keep_going: Callable[..., object],
    body: _Body,
    carried: _Tensors,
    constants: _Tensors,
    **options: object,
) -> _Tensors:
    while keep_going(*carried, *constants):
        carried = body(*carried, *constants)
    return tuple(carried)


def _steps(sequences: _Tensors) -> Iterator[_Tensors]:
    return zip(*(sequence.unbind() for sequence in sequences), strict=True)


def _stacked(rows: list[_Tensors]) -> list[torch.Tensor | None]:
    columns = zip(*rows, strict=True)
    return [None if column[0] is None else torch.stack(column) for column in columns]


def _map(body: _Body, sequences: _Tensors, constants: _Tensors) -> object:
    return _stacked([body(*step, *constants) for step in _steps(sequences)])


def _scan(
    body: _Body,
    carried: _Tensors,
    sequences: _Tensors,
    additional_inputs: _Tensors,
    **options: object,
) -> object:
    rows = []
    for step in _steps(sequences):
        results = body(*carried, *step, *additional_inputs)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *_stacked(rows)]


def _associative_scan(combine: _Body, xs: _Tensors, additional_inputs: _Tensors) -> object:
    scan = compat.higher_order("associative_scan", "generic_associative_scan")
    return scan(combine, xs, additional_inputs=additional_inputs)

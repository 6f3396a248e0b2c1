"""Operators that take functions: `cond`, the loops and `flex_attention`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_flops.common import nest
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch import active, compat, live_pairs
from pytest_flops.engines.torch.ledger import Charge
from pytest_flops.engines.torch.rules.attention import attention
from pytest_flops.engines.torch.rules.registry import Fused
from pytest_flops.engines.torch.stand_in import stand_in
from pytest_flops.engines.torch.weightless import Form
from pytest_flops.model.operation import Work


def install(patches: Patches) -> None:
    compat.allow_flex_attention_anywhere(patches)
    for module, cls, handler in (
        ("cond", "CondOp", _cond),
        ("while_loop", "WhileLoopOp", _while_loop),
        ("map", "MapImpl", _map),
        ("scan", "ScanOp", _scan),
        ("flex_attention", "FlexAttentionHOP", _flex_attention),
    ):
        owner = getattr(compat.higher_order(module), cls)
        patches.wrap(owner, "__call__", functools.partial(_if_counting, handler))


def _if_counting(handler: Any, original: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if active.local.session is None:
        return original(op, *args, **kwargs)
    return handler(*args, **kwargs)


def _total(charges: list[Charge]) -> int:
    return sum(sum(work) for *_, work in charges)


def _cond(predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    """Both branches run, and the dearer one is charged and gets the gradient."""
    session = active.session()
    if session.is_watching or not isinstance(predicate, torch.Tensor):
        return (if_true if predicate else if_false)(*operands)
    charges, results = [], []
    for branch in (if_true, if_false):
        with session.ledger.holding() as held:
            results.append(branch(*operands))
        charges.append(held)
    dearer = int(_total(charges[1]) > _total(charges[0]))
    session.ledger.release(charges[dearer])
    cheaper = nest.leaves(results[1 - dearer], torch.Tensor)
    takes_dearer = predicate.reshape(()).bool() ^ bool(dearer)

    def choose(result: torch.Tensor) -> torch.Tensor:
        other = next(cheaper).detach()
        return torch.where(takes_dearer, result, other) if other.shape == result.shape else result

    return nest.mapped(choose, results[dearer], torch.Tensor)


def _while_loop(keep_going: Any, body: Any, carried: Any, constants: Any, **_: Any) -> Any:
    while keep_going(*carried, *constants):
        carried = body(*carried, *constants)
    return tuple(carried)


def _steps(sequences: Any) -> Any:
    return zip(*(sequence.unbind() for sequence in sequences), strict=True)


def _stacked(rows: list[Any]) -> list[Any]:
    columns = zip(*rows, strict=True)
    return [None if column[0] is None else torch.stack(column) for column in columns]


def _map(body: Any, sequences: Any, constants: Any) -> Any:
    return _stacked([body(*step, *constants) for step in _steps(sequences)])


def _scan(body: Any, carried: Any, sequences: Any, additional_inputs: Any, **_: Any) -> Any:
    rows = []
    for step in _steps(sequences):
        results = body(*carried, *step, *additional_inputs)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *_stacked(rows)]


def _flex_attention(
    query: Any, key: Any, value: Any, score_mod: Any, block_mask: Any, *rest: Any
) -> Any:
    session = active.session()
    batch, heads, queries, _ = query.shape
    pairs = live_pairs.under_function(
        batch, heads, queries, key.shape[-2], block_mask[-1], query.device
    )
    with session.ledger.holding() as charges:
        bias = _one_score(score_mod, query)
    cost = attention(pairs, query, key, value, bias)
    modification = Work(other=pairs * _total(charges))
    cost = Fused(cost.forward.plus(modification), cost.operands, cost.backward)
    run: Callable[[], Any]
    if session.executes:
        run = functools.partial(
            compat.flex_attention_math, query, key, value, score_mod, block_mask, *rest
        )
    else:
        output = Form.dense((batch, heads, queries, value.shape[-1]), query.dtype, query.device)
        statistic = Form.dense((batch, heads, queries), torch.float32, query.device)
        run = functools.partial(stand_in, (output, statistic, statistic), cost.operands)
    return session.ledger.run_fused("flex_attention", cost, run)


def _one_score(score_mod: Any, query: torch.Tensor) -> Any:
    """Shows what `score_mod` costs for each pair, and links the weights that it uses."""
    index = torch.zeros(1, dtype=torch.int32, device=query.device)
    return score_mod(torch.zeros(1, device=query.device), index, index, index, index)

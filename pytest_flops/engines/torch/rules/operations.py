"""The record of a call, which the meters read."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from pytest_flops.engines.torch.forms import spec_of, tensors_in
from pytest_flops.engines.torch.rules import statistics, traffic
from pytest_flops.engines.torch.rules.operators import Operator
from pytest_flops.engines.torch.rules.registry import Call, is_inexact
from pytest_flops.model.operation import Operation, Work
from pytest_flops.model.spec import dtype_name, widest


def operation_of(operator: Operator, call: Call, work: Work) -> Operation:
    operands, results = tensors_in((call.args, call.kwargs)), tensors_in(call.result)
    moved = traffic.moved_bytes(operator, operands, results)
    moved += sum(nbytes for _, nbytes in statistics.missing_bytes(operator.name, call))
    return record(operator.name, operands, results, work, moved)


def fused_operation(
    name: str,
    operands: list[torch.Tensor],
    results: list[torch.Tensor],
    work: Work,
) -> Operation:
    """A call that is charged whole reads its operands and writes its results, once each."""
    return record(name, operands, results, work, traffic.touched(operands + results))


def record(
    name: str, operands: list[torch.Tensor], results: list[torch.Tensor], work: Work, moved: int
) -> Operation:
    return Operation(
        name,
        tuple(map(spec_of, operands)),
        tuple(map(spec_of, results)),
        work,
        product_dtype=_product_dtype(operands),
        moved_bytes=moved,
    )


def _product_dtype(operands: Iterable[torch.Tensor]) -> str:
    factors = [tensor for tensor in operands if is_inexact(tensor)] or operands
    return widest(_name(tensor.dtype) for tensor in factors)


_name = functools.cache(dtype_name)

"""The record of an operator's call, which the passes over a trace read."""

from __future__ import annotations

import torch

from pytest_flops.engines.torch.forms import spec_of, tensors_in
from pytest_flops.engines.torch.rules import factors, traffic
from pytest_flops.engines.torch.rules.kernels import Launch, launch_of, launch_of_product
from pytest_flops.engines.torch.rules.operators import Operator
from pytest_flops.engines.torch.rules.registry import Call, is_plain
from pytest_flops.model.operation import Operation, Work


def operation_of(operator: Operator, call: Call, work: Work) -> Operation:
    operands, results = tensors_in((call.args, call.kwargs)), tensors_in(call.result)
    moved = traffic.moved_bytes(operator, operands, results)
    launch = launch_of(operator, call, operands, work, moved)
    return _record(operator.name, operands, results, work, moved, launch)


def fused_operation(
    name: str,
    operands: list[torch.Tensor],
    results: list[torch.Tensor],
    work: Work,
) -> Operation:
    """A call that is charged whole reads its operands and writes its results, once each."""
    moved = traffic.touched(operands + results)
    return _record(name, operands, results, work, moved, launch_of_product(name, operands))


def _record(
    name: str,
    operands: list[torch.Tensor],
    results: list[torch.Tensor],
    work: Work,
    moved: int,
    launch: Launch,
) -> Operation:
    return Operation(
        name,
        tuple(map(spec_of, operands)),
        tuple(map(spec_of, results)),
        work,
        product_dtype=factors.product_dtype(name, operands),
        moved_bytes=moved,
        kernel=launch.kernel,
        launches=launch.launches,
        strides=tuple(each.stride() if is_plain(each) else () for each in operands + results),
        details=launch.details,
    )

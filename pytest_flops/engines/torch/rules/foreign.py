"""Operators for which we have no rule: a library's own formula, or a guess at what they hide."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from pytest_flops.common import nest
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.rules.registry import Call, Rule, is_inexact
from pytest_flops.model.operation import Work


def registered_formula(func: compat.OpOverload) -> Rule | None:
    """What a library gave to PyTorch's `register_flop_formula`, which counts products."""
    table = compat.loaded("torch.utils.flop_counter", "flop_registry") or {}
    formula = table.get(func.overloadpacket)
    return formula and functools.partial(_by_formula, formula)


def _by_formula(formula: Callable[..., int], call: Call) -> Work:
    return Work(matmul=int(formula(*call.args, **call.kwargs, out_val=call.result)))


def may_be_a_product(call: Call) -> bool:
    """Whether a matrix meets another matrix, a vector of numbers or packed weights."""
    operands = [*call.args, *call.kwargs.values()]
    tensors = [tensor for tensor in nest.leaves(operands, torch.Tensor) if tensor.ndim]
    matrices = sum(tensor.ndim > 1 for tensor in tensors)
    vectors = sum(tensor.ndim == 1 and is_inexact(tensor) for tensor in tensors)
    is_packed = any(isinstance(operand, torch.ScriptObject) for operand in operands)
    return matrices > 0 and matrices + vectors + is_packed > 1

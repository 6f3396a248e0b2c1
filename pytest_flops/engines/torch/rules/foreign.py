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
    """Return a rule for the formula that a library gave to `register_flop_formula`, if it did.

    PyTorch's formulas count only products, so the result goes into the `matmul` class.
    """
    table = compat.loaded("torch.utils.flop_counter", "flop_registry") or {}
    formula = table.get(func.overloadpacket)
    return formula and functools.partial(_by_formula, formula)


def _by_formula(formula: Callable[..., int], call: Call) -> Work:
    return Work(matmul=int(formula(*call.args, **call.kwargs, out_val=call.result)))


def may_be_a_product(call: Call) -> bool:
    """Return whether the call has a matrix beside another matrix, a vector or packed weights."""
    operands = [*call.args, *call.kwargs.values()]
    tensors = [tensor for tensor in nest.leaves(operands, torch.Tensor) if tensor.ndim]
    matrices = sum(tensor.ndim > 1 for tensor in tensors)
    vectors = sum(tensor.ndim == 1 and is_inexact(tensor) for tensor in tensors)
    is_packed = any(isinstance(operand, torch.ScriptObject) for operand in operands)
    return matrices > 0 and matrices + vectors + is_packed > 1

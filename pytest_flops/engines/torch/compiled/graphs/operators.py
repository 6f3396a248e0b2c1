"""The operators that only a compiled graph has, spelt with those that the count knows."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from pytest_flops.common import nest
from pytest_flops.engines.shared.patching import Function
from pytest_flops.engines.torch.compiled.graphs import compat
from pytest_flops.engines.torch.cuda import gpu
from pytest_flops.engines.torch.forms import CPU, Form
from pytest_flops.engines.torch.rules import shapes
from pytest_flops.engines.torch.rules.operators import Operator

_aten = torch.ops.aten
# The count follows these itself, in `intercept.higher_order`.
_FOLLOWED = ("cond", "while_loop", "map_impl", "scan", "flex_attention", "flex_attention_backward")


def _iota(length: int, *, start: int, step: int, requires_grad: bool, **where: Any) -> object:
    return torch.arange(start, start + length * step, step, **where)


def _scatter_number(tensor: torch.Tensor, dim: int, index: torch.Tensor, number: float) -> object:
    """Inductor writes one number into each row by comparing indices, which fuses.

    The gradient of a cross entropy starts so, and would else be stored for the whole vocabulary.
    """
    shape = list(tensor.shape)
    if shape:
        length, shape[dim] = shape[dim], 1
    if not shape or list(index.shape) != shape:
        return _aten.scatter.value(tensor, dim, index, number)
    positions = torch.arange(length, device=tensor.device)
    positions = positions.view(length, *[1] * (tensor.ndim - 1 - dim % tensor.ndim))
    return _aten.where.self(positions == index, tensor.new_full((), number), tensor)


def _with_saved_seed(operator: Function, /, *args: object, **kwargs: object) -> object:
    """A GPU's random state is a seed and an offset, where a CPU's has five kilobytes."""
    return torch.empty(2, dtype=torch.int64), operator(*args, **kwargs)


def _returning_first(operator: Function, /, *args: object, **kwargs: object) -> object:
    """Inductor's graphs use the result of a `_foreach_` update, which has none in eager code."""
    operator(*args, **kwargs)
    return args[0]


def _synchronize(*device: object) -> None:
    if (emulated := gpu.current()) is not None:
        emulated.synchronize()


class _Subgraph(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> object:
        return implementation(target)(*args, **kwargs)


_SPELLINGS: dict[str, Function] = {
    "prims.convert_element_type.default": lambda x, dtype: _aten._to_copy.default(x, dtype=dtype),
    "prims.device_put.default": lambda x, *device: _aten.clone.default(x),
    "prims.iota.default": _iota,
    "prims.fma.default": lambda a, b, c: _aten.add.Tensor(a * b, c),
    "aten.scatter.value": _scatter_number,
    "prims.rev.default": _aten.flip.default,
    "streams.synchronize_device": _synchronize,
    "streams.synchronize_device.default": _synchronize,
    # From PyTorch 2.14 on, a wait is in a subgraph, which holds it in its place.
    "control_deps": lambda earlier, subgraph, *args: _Subgraph(subgraph).run(*args),
    "run_and_save_rng_state": _with_saved_seed,
    "run_with_rng_state": lambda state, operator, *args, **kwargs: operator(*args, **kwargs),
}


@functools.cache
def implementation(target: Function) -> Function:
    """Return what to call for a node with this target."""
    name = str(target)
    if name in _FOLLOWED:
        return target
    if name.startswith("aten._foreach_") and "_." in name:
        return functools.partial(_returning_first, target)
    return _SPELLINGS.get(name) or compat.plain_kernel(target) or target


def run_or_fill(run: Function, operator: Operator, args: Any, kwargs: Any) -> object:
    """Run an operator for a count that executes. One that only a GPU can run gives zeros."""
    __tracebackhide__ = True
    if not operator.needs_accelerator or args[0].is_cuda:
        return run(operator, args, kwargs)
    _, result = shapes.infer(operator, args, kwargs)
    return nest.mapped(lambda meta: Form.of(meta).on(CPU).zero_(), result, torch.Tensor)


def updates_inputs(graph: fx.Graph) -> bool:
    return bool(graph.find_nodes(op="call_function", target=_aten.copy_.default))

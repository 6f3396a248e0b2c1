"""Every use of PyTorch's private API. tests/engines/torch/test_compat.py pins each one."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch

from pytest_flops.engines.shared.patching import Patches

_C: Any = torch._C

# Tensors

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
TENSOR_DATA: Any = _C.TensorBase.data


def mark_as_parameter(tensor: Any) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true for a tensor subclass."""
    tensor._is_param = True


def storage_id(tensor: torch.Tensor) -> int | None:
    return int(tensor.untyped_storage()._cdata) if _C._has_storage(tensor) else None


def reserve_storage_id(tensor: torch.Tensor) -> object:
    """While the result lives no other storage gets this id, though the memory is freed."""
    return StorageWeakRef(tensor.untyped_storage())


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def stored_values(sparse: torch.Tensor) -> int:
    with modes_paused():
        values = sparse._values() if sparse.layout == torch.sparse_coo else sparse.values()
    return math.prod(values.shape)


# Dispatch


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper costs more than our handler, and compilation is off anyway


modes_paused: Callable[[], contextlib.AbstractContextManager[Any]]
modes_paused = _python_dispatch._disable_current_modes


def schema_of(op: Any) -> Any:
    return op._schema


def is_dispatched(op: Any) -> bool:
    """False for TorchScript's own overloads, such as the sum of two ints."""
    return bool(_C._dispatch_has_kernel(op.name()))


def has_kernel(op: Any, key: str) -> bool:
    return is_dispatched(op) and bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a composite operator's C++ body; `op.decompose` would prefer a Python rewrite of it."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextlib.contextmanager
def kernel_wrapped(op: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Send calls of `op` to `around(original, *args, **kwargs)`, above autograd."""
    library = torch.library.Library(op.namespace, "IMPL")
    try:
        for key in _autograd_keys():
            original = torch.library.get_kernel(op, key).call_boxed
            kernel = functools.partial(_with_keys, around, original)
            library.impl(op, kernel, key, with_keyset=True)
        yield
    finally:
        library._destroy()


@functools.cache
def _autograd_keys() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return [f"Autograd{_C._dispatch_key_for_device(device)}" for device in devices]


def _with_keys(around: Any, original: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return around(functools.partial(original, keys), *args, **kwargs)


def linear_cross_entropy_operators() -> list[Any]:
    importlib.import_module("torch.nn.modules.linear_cross_entropy")
    names = (f"_linear_cross_entropy_batch_chunked{end}" for end in ("", "_no_reduction"))
    return [getattr(torch.ops.torch_nn, name).default for name in names]


# Autograd

next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
graph_task: Callable[[], int] = _C._current_graph_task_id  # -1 outside a backward pass
running_node: Callable[[], Any] = _C._current_autograd_node
ACCUMULATE_GRAD: Any = _C._functions.AccumulateGrad
PYTHON_NODE: Any = _C._FunctionBase


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_function() -> type | None:
    """The autograd Function whose backward is running."""
    return getattr(running_node(), "_forward_cls", None)


def gradient_node(tensor: torch.Tensor) -> Any:
    """The node that receives a tensor's gradient. Works below autograd too."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn
    with (
        _C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        _C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
    ):
        made: Any = _Probe.apply(tensor)  # type: ignore[no-untyped-call]
    return made.grad_fn.next_functions[0][0]


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass


def is_wanted(node: Any) -> bool:
    """Whether the running backward pass computes a gradient for this node."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # raised for exactly the leaves that autograd.grad was asked for
        return True


def wrap_recomputation(patches: Patches, bind: Callable[[Any], Any]) -> None:
    """Non-reentrant checkpoints will redo their work through `bind(function)`."""

    def around(original: Any, frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        original(frame, bind(recompute), *args, **kwargs)

    checkpoint = importlib.import_module("torch.utils.checkpoint")
    patches.wrap(checkpoint._CheckpointFrame, "__init__", around)


# Modules


def children_of(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """Unlike `named_children`, with repeats, and without the level that `torch.compile` adds."""
    return [
        ("" if name == "_orig_mod" else name, child)
        for name, child in module._modules.items()
        if child is not None
    ]


def own_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    return [weight for weight in module._parameters.values() if weight is not None]


def scripted_state(module: torch.nn.Module) -> list[tuple[Any, str, torch.Tensor]]:
    """Where a scripted module keeps tensors outside of Python: (table, name, tensor)."""
    tables = module._parameters, module._buffers
    return [
        (table, name, item) for table in tables for name, item in table.items() if item is not None
    ]


# Higher-order operators


def higher_order(name: str) -> Any:
    return importlib.import_module(f"torch._higher_order_ops.{name}")


def allow_flex_attention_anywhere(patches: Patches) -> None:
    """PyTorch refuses its gradients on a CPU, and warns when it is not compiled."""
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    patches.set(flex, "_validate_device", lambda *tensors: None)
    patches.set(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def flex_attention_math(*args: Any) -> Any:
    return higher_order("flex_attention").math_attention(*args)

"""PyTorch's private APIs, and the probes for what differs between its versions.

tests/engines/torch/test_compat.py pins each one.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import math
import operator
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.autograd.graph import Node as AutogradNode
from torch.utils import _python_dispatch, checkpoint

from pytest_flops.common import nest
from pytest_flops.common.loaded import loaded_types
from pytest_flops.engines.shared.patching import Patches

_C: Any = torch._C  # The stubs of `torch._C` lack most of the names that are used here.
_Function = Callable[..., object]

DYNAMO = "torch._dynamo"

# Tensors

make_wrapper = torch.Tensor._make_wrapper_subclass
refuse_data_pointer: Callable[[torch.Tensor], None] = _C._set_throw_on_mutable_data_ptr
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
TENSOR_DATA = _C.TensorBase.data
TENSOR_IS_CUDA = _C.TensorBase.is_cuda
# This gives a storage's true address, even while a count has patched `data_ptr`.
address_of: Callable[[torch.UntypedStorage], int] = _C.StorageBase.data_ptr
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
has_cuda = functools.cache(torch.cuda.is_available)
SHALLOW_COPY_PROBE = torch.ops.aten._has_compatible_shallow_copy_type.default
# `isinstance(tensor, nn.Parameter)` is true for a tensor subclass with this attribute.
PARAMETER_FLAG = "_is_param"


def back_with_blank_memory(wrapper: torch.Tensor, nbytes: int) -> None:
    """Give a weightless tensor untouched memory, which costs nothing until it is read.

    `refuse_data_pointer` does not stop C++ from calling `const_data_ptr`, which would give null.
    """
    with _C._DisableTorchDispatch(), torch.no_grad():
        memory = torch.UntypedStorage(nbytes, device=wrapper.device)
        wrapper.set_(memory, 0, wrapper.shape, wrapper.stride())
    refuse_data_pointer(wrapper)


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def is_view_of_trained(tensor: torch.Tensor) -> bool:
    return tensor._base is not None and tensor._base.requires_grad


def is_on_gpu(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is on a real GPU. An emulated one changes `is_cuda`, but not this."""
    return bool(_C._dispatch_keys(tensor).has(DispatchKey.CUDA))


def stored_values(sparse: torch.Tensor) -> int:
    return math.prod(_sparse_parts(sparse)[0].shape)


def _sparse_parts(sparse: torch.Tensor) -> list[torch.Tensor]:
    with modes_paused(), torch.no_grad():
        if sparse.layout == torch.sparse_coo:
            return [sparse._values(), sparse._indices()]
        if sparse.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [sparse.values(), sparse.crow_indices(), sparse.col_indices()]
        return [sparse.values(), sparse.ccol_indices(), sparse.row_indices()]


_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_WRAP_NOTHING = (torch.Tensor, torch.nn.Parameter)


def _flattened(tensor: Any) -> tuple[dict[str, object], object] | None:
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return None
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """Return the parts of a sparse tensor or of a wrapper subclass, and None for a plain tensor."""
    if type(tensor) not in _WRAP_NOTHING and (flat := _flattened(tensor)):
        return [part for part in flat[0].values() if isinstance(part, torch.Tensor)]
    return _sparse_parts(tensor) if tensor.layout in _SPARSE else None


def with_inner_tensors(
    tensor: Any, convert: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor | None:
    """Return a copy of a wrapper subclass whose inner tensors have been converted."""
    flat = _flattened(tensor)
    if flat is None:
        return None
    parts = {
        name: convert(part) if isinstance(part, torch.Tensor) else part
        for name, part in flat[0].items()
    }
    copy: torch.Tensor = tensor.__tensor_unflatten__(parts, flat[1], tensor.size(), tensor.stride())
    return copy


# Sharding

_FSDP = "torch.distributed.fsdp._fully_shard"


def has_dtensors(value: object) -> bool:
    classes = loaded_types("torch.distributed.tensor:DTensor")
    return bool(classes) and next(iter(nest.leaves(value, classes)), None) is not None


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, outside autograd. Any other tensor is returned as it
    is.
    """
    return getattr(tensor, "_local_tensor", tensor)


def fsdp_state_classes() -> tuple[type, ...]:
    """Return FSDP's classes that hold a model's weights, although they are no modules."""
    return loaded_types(
        f"{_FSDP}._fsdp_state:FSDPState",
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup",
        f"{_FSDP}._fsdp_param:FSDPParam",
    )


# Dispatch


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode without PyTorch's guard against Dynamo, which would import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init_subclass__(cls) -> None:
        """Keep older versions from adding that guard, which costs more than our own handler."""


def modes_paused() -> contextlib.AbstractContextManager[object]:
    """Take the dispatch modes off for a block. PyTorch's way is slow even if there are none."""
    pause: Callable[[], contextlib.AbstractContextManager[object]]
    pause = _python_dispatch._disable_current_modes
    return pause() if _C._len_torch_dispatch_stack() else contextlib.nullcontext()


def wraps_tensors(types: Sequence[Any], ours: type) -> bool:
    """Return whether any of a call's tensor types runs other operators in place of this one."""
    return any(
        cls not in (ours, FakeTensor)
        and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        for cls in types
    )


def is_dispatch_off() -> bool:
    """Return whether operators now bypass every `__torch_dispatch__`, of modes and of tensors."""
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python))


_SELECTIVE_MODES = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode


def is_selective_checkpoint() -> bool:
    """Return whether a selective checkpoint now decides which operators' results are kept."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(isinstance(mode, _SELECTIVE_MODES) for mode in modes)


def wrap_checkpoint_policies(patches: Patches, bind: Callable[[_Function], _Function]) -> None:
    """Make selective checkpoints ask `bind(policy)` what to save."""

    def around(original: _Function, mode: Any, /, *args: object, **kwargs: object) -> None:
        original(mode, *args, **kwargs)
        if hasattr(mode, "policy_fn"):  # Newer versions have a policy only in the forward pass.
            mode.policy_fn = bind(mode.policy_fn)

    for cls in _SELECTIVE_MODES:
        patches.wrap(cls, "__init__", around)


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_dispatched(op: OpOverload) -> bool:
    """Return False for TorchScript's own overloads, such as the sum of two ints."""
    return bool(_C._dispatch_has_kernel(op.name()))


def has_kernel(op: OpOverload, key: str) -> bool:
    return is_dispatched(op) and bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def decompose(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Run a composite operator's C++ body; `op.decompose` would prefer a Python rewrite of it."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def kernel_library(namespace: str) -> Any:
    """Return a holder of kernels, which are taken off again by its `reset()`."""
    # `torch.library.Library` would cost more than the rest of a small model's count.
    return _C._dispatch_library("IMPL", namespace, "")


def wrap_kernel(library: Any, op: OpOverload, around: _Function) -> None:
    """Send calls of `op` to `around(original, *args, **kwargs)`, above autograd."""
    name, is_composite = op.name(), _is_only_composite(op)
    for key in _autograd_keys():
        original = functools.partial(_decompose, op) if is_composite else _kernel_of(op, key)
        library.impl(name, key, functools.partial(_with_keys, around, original), True)


def _decompose(op: OpOverload, keys: object, /, *args: object, **kwargs: object) -> object:
    return decompose(op, *args, **kwargs)


def _kernel_of(op: OpOverload, key: str) -> _Function:
    if hasattr(torch.library, "get_kernel"):
        return torch.library.get_kernel(op, key).call_boxed

    def call(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
        for alias in ("Autograd", "CompositeImplicitAutograd"):
            if has_kernel(op, alias):
                return op._op_dk(getattr(DispatchKey, alias), *args, **kwargs)
        return op.redispatch(keys & _C._after_autograd_keyset, *args, **kwargs)

    return call


@functools.cache
def _is_only_composite(op: OpOverload) -> bool:
    """Ask this before wrapping the operator, since our own kernels would change the answer."""
    others = ("Autograd", "CPU", "CUDA", *_autograd_keys())
    is_special = any(has_kernel(op, key) for key in others)
    return has_kernel(op, "CompositeImplicitAutograd") and not is_special


@functools.cache
def _autograd_keys() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu", "meta", *([] if accelerator is None else [accelerator.type])]
    return [f"Autograd{_C._dispatch_key_for_device(device)}" for device in devices]


def _with_keys(
    around: _Function,
    original: _Function,
    keys: object,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    return around(functools.partial(original, keys), *args, **kwargs)


def linear_cross_entropy_operators() -> list[OpOverload]:
    module = "torch.nn.modules.linear_cross_entropy"
    if importlib.util.find_spec(module) is None:
        return []
    importlib.import_module(module)
    names = (f"_linear_cross_entropy_batch_chunked{end}" for end in ("", "_no_reduction"))
    packets = (getattr(torch.ops.torch_nn, name, None) for name in names)
    return [packet.default for packet in packets if packet is not None]


def loaded(module: str, name: str) -> Any:
    """Return an attribute of a module if that has been imported, and None otherwise."""
    return getattr(sys.modules.get(module), name, None)


# Autograd

next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
# This gives the id of the running backward pass, and -1 outside one.
graph_task: Callable[[], int] = _C._current_graph_task_id
running_node: Callable[[], AutogradNode | None] = _C._current_autograd_node
ACCUMULATE_GRAD: type = _C._functions.AccumulateGrad
PYTHON_NODE: type = _C._FunctionBase
SHALLOW_GRAPH = 5000  # PyTorch can free a chain of this many nodes without overflowing the C stack.
sequence_number: Callable[[AutogradNode], int] = operator.methodcaller("_sequence_nr")


def accumulated_leaf(node: Any) -> torch.Tensor:
    leaf: torch.Tensor = node.variable
    return leaf


def graph_nodes(roots: list[torch.Tensor]) -> list[AutogradNode]:
    """Return the nodes of the graph of `roots`, the oldest first, without those of its leaves."""
    pending = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(pending)
    while pending:
        for following, _ in pending.pop().next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
    return sorted((node for node in seen if type(node) is not ACCUMULATE_GRAD), key=sequence_number)


def free_without_recursion(node: AutogradNode) -> None:
    """Keep a long chain of nodes from overflowing the C stack when it is freed.

    PyTorch frees the nodes that Python has seen recursively. Python frees nested containers within
    a bounded depth, so the node's edges are put in one.
    """
    keep_alive_with(node, "pytest_flops", node.next_functions)


def keep_alive_with(node: Any, key: object, value: object) -> None:
    node.metadata[key] = value


def gradient_hooks(weight: torch.Tensor) -> list[Callable[[torch.Tensor], None]]:
    """Return the hooks that run when a weight's gradient has been accumulated."""
    hooks = list((weight._post_accumulate_grad_hooks or {}).values())
    # `_apply_optimizer_in_backward` hooks autograd's own node, whose hooks cannot be read.
    if optimizers := getattr(weight, "_in_backward_optimizers", None):

        def step(weight: torch.Tensor) -> None:
            for optimizer in optimizers:
                optimizer.step()
            weight.grad = None

        hooks.append(step)
    return hooks


def is_accumulating() -> bool:
    return type(running_node()) is ACCUMULATE_GRAD


def running_function() -> type | None:
    """Return the autograd Function whose backward is running."""
    return getattr(running_node(), "_forward_cls", None)


def is_embedding_gradient() -> bool:
    nodes = _C._functions.EmbeddingBackward0, _C._functions.EmbeddingBagBackward0
    return isinstance(running_node(), nodes)


def gradient_node(tensor: torch.Tensor) -> AutogradNode | None:
    """Return the node that receives a tensor's gradient, even from below autograd."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn
    with (
        _C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        _C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
    ):
        made: torch.Tensor = _Edge.apply(tensor)  # type: ignore[no-untyped-call]
    return made.grad_fn and made.grad_fn.next_functions[0][0]


class _Edge(torch.autograd.Function):
    """Makes a node whose only edge leads to its operand."""

    @staticmethod
    def forward(tensor: torch.Tensor) -> torch.Tensor:
        with modes_paused():
            return torch.empty(())

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        pass


def is_wanted(node: AutogradNode) -> bool:
    """Return whether the running backward pass computes a gradient for this node."""
    try:
        return bool(_C._will_engine_execute_node(node))
    # PyTorch raises this for exactly the leaves that `autograd.grad` was asked for.
    except RuntimeError:
        return True


# A non-reentrant checkpoint is made with `(frame, recompute, ...)`, and later calls `recompute`.
CHECKPOINT_FRAME = "torch.utils.checkpoint:_CheckpointFrame.__init__"
# `backward` and `grad` both call this with `(roots, gradients, ...)`.
RUN_BACKWARD = "torch.autograd:_engine_run_backward"


def wrap_backward_passes(patches: Patches, around: _Function) -> None:
    """Send `backward` and `grad` to `around(original, roots, gradients, ...)`."""
    patches.wrap(torch.autograd, "_engine_run_backward", around)


# Modules


def child_names(module: torch.nn.Module) -> Container[str]:
    return module._modules


def children_of(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Return a module's children by name. `named_children` would skip one that is there twice."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def own_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    return [weight for _, weight in module._parameters.items() if weight is not None]


def own_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    return [buffer for _, buffer in module._buffers.items() if buffer is not None]


def state_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Return the tables of a module's tensors. A scripted module's are views of C++ tables."""
    return [module._parameters, module._buffers]


def graph_constants(module: Any) -> list[torch.Tensor]:
    """Return the tensors that freezing has built into a scripted module."""
    graphs = (module._c._get_method(name).graph for name in module._c._method_names())
    nodes = (node for graph in graphs for node in graph.findAllNodes("prim::Constant"))
    values = (node.output().toIValue() for node in nodes)
    return [value for value in values if isinstance(value, torch.Tensor)]


def node_kinds(script: Any) -> Iterator[str]:
    """Yield the kind of every node of a scripted method or function, and of those that it calls."""
    try:
        graph = script.inlined_graph
    except RuntimeError:  # A method of a C++ class has no graph.
        return
    pending = list(graph.nodes())
    while pending:
        node = pending.pop()
        yield node.kind()
        pending += (inner for block in node.blocks() for inner in block.nodes())


def unpacked(packed: Any) -> object:
    """Return the weights and biases inside a quantized module's packed object, as they
    are stored.
    """
    registered_as = packed._type().qualified_name().removeprefix("__torch__.torch.classes.")
    if registered_as == "quantized.EmbeddingPackedParamsBase":
        return torch.ops.quantized.embedding_bag_unpack(packed)
    if registered_as == "quantized.LinearPackedParamsBase":
        weight, bias = packed.unpack()
        return weight if weight.is_quantized else weight.half(), bias
    if packed._has_method("unpack"):
        return packed.unpack()
    state = packed.__getstate__()[0] if packed._has_method("__getstate__") else None
    # The state of a recurrent cell holds packed layers. It also repeats their biases, which are
    # skipped.
    return list(map(unpacked, nest.leaves(state, torch.ScriptObject))) or state


# Higher-order operators


def higher_order(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"torch._higher_order_ops.{module}"), name)


def allow_eager_associative_scan(patches: Patches) -> None:
    """Stop `associative_scan` from calling itself for ever. Older versions do until it
    is compiled.
    """
    module = importlib.import_module("torch._higher_order_ops.associative_scan")

    @contextlib.contextmanager
    def as_if_compiling() -> Iterator[None]:
        with Patches() as flags:
            flags.set(torch.compiler, "_is_compiling_flag", True)
            yield

    if not hasattr(module, "_maybe_compile_and_run_fn"):
        patches.set(module, "_set_compilation_env", as_if_compiling)


def flex_attention_statistics() -> int:
    """Return how many tensors `flex_attention` gives beside its output. Newer versions
    add maxima.
    """
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    return 2 if hasattr(flex, "AuxRequest") else 1


def allow_flex_attention_anywhere(patches: Patches) -> None:
    """Let `flex_attention` run uncompiled and with gradients on a CPU, which PyTorch refuses."""
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    patches.set(flex, "_validate_device", lambda *tensors: None)
    patches.set(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)

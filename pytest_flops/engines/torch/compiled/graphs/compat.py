"""The private APIs of AOTAutograd and Inductor, and what differs between their versions."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pytest_flops.engines.shared.patching import Function

_C: Any = torch._C
# Inductor rewrites some small products of CPU tensors as sums, which it does not do on a GPU.
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default)

functions_paused: Callable[[], contextlib.AbstractContextManager[object]] = _C.DisableTorchFunction


def _module(name: str) -> Any:
    """Inductor takes seconds to import, so it waits until a graph needs it."""
    return importlib.import_module(f"torch.{name}")


def ahead_of_time(
    graph: GraphModule,
    inputs: Sequence[object],
    forward: Callable[[GraphModule], Function],
    backward: Callable[[GraphModule], Function],
    inductor_options: Mapping[str, object] | None,
) -> Function:
    """Differentiate and partition a graph, as Inductor does if its options are given."""
    config = _module("_functorch.config")
    partition = _module("_functorch.partitioners").min_cut_rematerialization_partition

    def compiler(make: Callable[[GraphModule], Function]) -> Function:
        def compile_graph(graph: GraphModule, inputs: object) -> Function:
            run = make(graph)

            def boxed(arguments: list[object]) -> object:
                return run(arguments)

            boxed._boxed_call = True  # type: ignore[attr-defined]
            return boxed

        return compile_graph

    with contextlib.ExitStack() as stack:
        stack.enter_context(config.patch(unlift_effect_tokens=True))
        table = {}
        if inductor_options is not None:
            stack.enter_context(_module("_inductor.config").patch(dict(inductor_options)))
            table = _module("_inductor.decomposition").select_decomp_table()
        compiled: Function = _module("_dynamo.backends.common").aot_autograd(
            fw_compiler=compiler(forward),
            bw_compiler=compiler(backward),
            decompositions={op: rule for op, rule in table.items() if op not in _PRODUCTS},
            partition_fn=lambda *args, **kwargs: partition(*args, **kwargs, compiler="inductor"),
            keep_inference_input_mutations=True,
        )(graph, inputs)
    return compiled


def uses_cuda_graphs(inductor_options: Mapping[str, object]) -> bool:
    """The modes "reduce-overhead" and "max-autotune" set this option."""
    default = _module("_inductor.config").triton.cudagraphs
    return bool(inductor_options.get("triton.cudagraphs", default))


def restore_in_place_updates(graph: GraphModule) -> None:
    """AOTAutograd turns an update of a cache into a copy of all of it, and Inductor undoes that."""
    reinplace = _module("_inductor.fx_passes.reinplace").reinplace_inplaceable_ops
    fake_mode = torch._guards.TracingContext.get().fake_mode
    with _module("_inductor.virtualized").V.set_fake_mode(fake_mode):
        if "fake_tensor_updater" in inspect.signature(reinplace).parameters:
            updater = _module("_inductor.fx_utils").FakeTensorUpdater
            is_given_module = "gm" in inspect.signature(updater).parameters
            reinplace(updater(graph if is_given_module else graph.graph), graph.graph)
        else:
            reinplace(graph.graph)


def disabled(function: Function) -> Function:
    """Return the function, with Dynamo turned off for its calls."""
    wrapper: Function = _module("_dynamo").disable(function)
    return wrapper


def module_ids(node: Node) -> list[int] | None:
    """Return the ids of the modules that made a node, outermost first, if it has a source."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return [] if node.meta.get("stack_trace") else None
    keys = (key.partition("@")[0] for key in stack)
    return [int(key) for key in keys if key.isdigit()]


def is_gradient(node: Node) -> bool:
    return node.op == "placeholder" and node.name.startswith("tangents")


def plain_kernel(target: object) -> Function | None:
    """Return the Python body of a higher-order operator, which no dispatch mode can take whole."""
    if not isinstance(target, torch._ops.HigherOrderOperator):
        return None
    return target.py_kernels.get(_C.DispatchKey.CompositeExplicitAutograd)

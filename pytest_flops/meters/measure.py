"""Running the passes over a trace, in order, to give its tree its figures."""

from __future__ import annotations

from collections.abc import Callable

from pytest_flops.meters.allocator import add_reserved_bytes
from pytest_flops.meters.fusion import fuse
from pytest_flops.meters.liveness import follow_memory
from pytest_flops.meters.saved import find_activations
from pytest_flops.meters.sums import add_figures, add_sums
from pytest_flops.meters.timing import add_seconds
from pytest_flops.meters.weights import add_weights
from pytest_flops.model.trace import Trace
from pytest_flops.model.tree import Tree


def measure(trace: Trace, assign_buffers: Callable[[Trace], Trace] | None = None) -> Tree:
    """Run every pass, and return the finished tree.

    `assign_buffers` is an engine's own pass for a compiler that plans its memory. It sees the
    fused trace, and only the figures of live memory depend on it.
    """
    tree, device = trace.tree, trace.tree.device
    tree.record_version(tree.framework)
    nodes = list(tree.root.walk())
    tree.nodes = {node.path: node for node in nodes}

    activations = find_activations(trace)
    for node, nbytes in activations.by_module.items():
        node.own["activation_bytes"] = nbytes
    if device is not None:
        trace = fuse(trace)
        add_seconds(trace, device)
    add_sums(trace)
    for node in reversed(nodes):
        node.whole = dict(node.own)
        for child in node.children:
            add_figures(node.whole, child.whole.items())
    add_weights(nodes)

    if assign_buffers is not None:
        trace = assign_buffers(trace)
    memory = follow_memory(trace, activations.blocks)
    tree.peak = memory.peak
    tree.root.whole["peak_bytes"] = memory.peak.bytes
    if device is not None:
        tree.root.whole["host_bytes"] = memory.host_bytes
        tree.root.whole["retained_bytes"] = memory.retained.total()
        for node, nbytes in memory.retained.items():  # A failure names the module of a leak.
            node.own["retained_bytes"] = nbytes
        add_reserved_bytes(trace, device)
    return tree

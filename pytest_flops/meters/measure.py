"""Running the passes over a trace, in order, to give its tree its figures."""

from __future__ import annotations

from pytest_flops.meters.allocator import add_reserved_bytes
from pytest_flops.meters.fusion import fuse
from pytest_flops.meters.liveness import follow_memory
from pytest_flops.meters.saved import find_activations
from pytest_flops.meters.sums import add_figures, add_sums
from pytest_flops.meters.timing import add_seconds
from pytest_flops.meters.weights import add_weights
from pytest_flops.model.trace import Trace
from pytest_flops.model.tree import Tree


def measure(trace: Trace) -> Tree:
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

    memory = follow_memory(trace, activations.blocks)
    tree.peak = memory.peak
    tree.root.whole["peak_bytes"] = memory.peak.bytes
    if device is not None:
        tree.root.whole["host_bytes"] = memory.host_bytes
        tree.root.whole["retained_bytes"] = memory.retained_bytes
        add_reserved_bytes(trace, device)
    return tree

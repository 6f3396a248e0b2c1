"""Giving the compiled pass the figures that compiling does not change.

A compiler takes a norm apart, drops dead code and merges equal operations. FLOPs are meant to stay
comparable, so they are those of the eager pass. Only the products that the compiled backward pass
redoes are its own. The eager pass also has the modules' calls, which a graph no longer shows.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from typing import TypeGuard

from pytest_flops.model.operation import FREE, Kernel, Operation, Phase, Work
from pytest_flops.model.trace import Event, OpCall, Trace

_Key = tuple[str, Phase, str, str]  # A key has a module's path, a phase, a name and a dtype.


def take_eager_figures(compiled: Trace, eager: Trace) -> None:
    tree, source = compiled.tree, eager.tree
    for path, node in source.nodes.items():
        own = tree.node(path, node.kind)
        own.calls, own.inputs, own.outputs = node.calls, node.inputs, node.outputs
    # A graph's primitives need no rule, since their FLOPs are not used.
    listed = {item.op for item in source.uncounted}
    listed |= {item.op for item in tree.uncounted if not item.op.startswith(("aten::", "prims::"))}
    tree.uncounted[:] = [item for item in tree.uncounted if item.op in listed]
    for item in source.uncounted:
        if item not in tree.uncounted:
            tree.uncounted.append(item)
    for remark in source.remarks:
        tree.remark(remark)
    tree.reads_values |= source.reads_values

    @functools.cache
    def without_work(operation: Operation) -> Operation:
        is_uncounted = operation.is_uncounted and operation.name in listed
        return dataclasses.replace(operation, work=FREE, is_uncounted=is_uncounted)

    for position, event in enumerate(compiled.events):
        if type(event) is not OpCall or event.graph is None:
            continue
        if not event.repeats:  # An output is no activation of the model because `loss` reads it.
            reads = tuple(block for block in event.reads if block not in compiled.returned)
            compiled.events[position] = event._replace(reads=reads)
        elif not event.operation.work.matmul:
            compiled.events[position] = event._replace(operation=without_work(event.operation))
    _add_missing_work(compiled, eager)
    _explain_attention(compiled, eager)


def _explain_attention(compiled: Trace, eager: Trace) -> None:
    """A graph does not say why attention took its kernel, and has no node for the math kernel."""
    calls = [event for event in eager.events if _is_attention(event)]
    reasons = {(call.owner.path, _kernel(call)): call.operation.reason for call in calls}
    recorded = Counter[tuple[str, Phase]]()
    for position, call in enumerate(compiled.events):
        if _is_attention(call):
            recorded[call.owner.path, call.phase] += 1
            if reason := reasons.get((call.owner.path, _kernel(call))):
                operation = dataclasses.replace(call.operation, reason=reason)
                compiled.events[position] = call._replace(operation=operation)
    for call in sorted(calls, key=lambda call: _kernel(call) == "math"):
        recorded[call.owner.path, call.phase] -= 1
        if _kernel(call) == "math" and recorded[call.owner.path, call.phase] < 0:
            bare = dataclasses.replace(
                call.operation, work=FREE, moved_bytes=0, kernel=Kernel.NONE, launches=0
            )
            compiled.events.append(OpCall(bare, compiled.tree.node(call.owner.path), call.phase))


def _is_attention(event: Event) -> TypeGuard[OpCall]:
    return type(event) is OpCall and event.operation.attention is not None and event.repeats > 0


def _kernel(call: OpCall) -> str | None:
    return call.operation.attention and call.operation.attention.name


def _add_missing_work(compiled: Trace, eager: Trace) -> None:
    """Add a record without a kernel for each difference between the two traces' FLOPs."""
    matmul, other = Counter[_Key](), Counter[_Key]()
    for sign, trace in ((1, eager), (-1, compiled)):
        for event in trace.events:
            if type(event) is not OpCall or not any(work := event.operation.work):
                continue
            if not work.matmul:
                key = event.owner.path, event.phase, event.operation.name, "float32"
            elif event.phase is not Phase.RECOMPUTE:  # The two passes may name a product otherwise.
                key = event.owner.path, event.phase, "mm", event.operation.product_dtype
            else:
                continue
            matmul[key] += sign * work.matmul * event.repeats
            other[key] += sign * work.other * event.repeats

    @functools.cache  # Equal layers share their records, which are then read only once.
    def record(name: str, dtype: str, work: Work) -> Operation:
        return Operation(name, work=work, product_dtype=dtype, kernel=Kernel.NONE, launches=0)

    for key in matmul:
        path, phase, name, dtype = key
        if any(work := Work(matmul[key], other[key])):
            compiled.events.append(
                OpCall(record(name, dtype, work), compiled.tree.node(path), phase)
            )

"""The backend that Dynamo is given, and the interpreter that runs its graphs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from pytest_flops.engines.shared.patching import Function
from pytest_flops.engines.torch import compat as torch_compat
from pytest_flops.engines.torch.compiled.graphs import compat, operators
from pytest_flops.engines.torch.compiled.graphs.owners import Owners, Place, Scope, places_in
from pytest_flops.engines.torch.compiled.tracing import Tracing
from pytest_flops.engines.torch.intercept.wiring import Wiring
from pytest_flops.engines.torch.recording.recorder import DATAFLOW
from pytest_flops.meters.fusion import CompiledGraph
from pytest_flops.model.operation import Kernel, Operation, Phase

_ENTRY = Operation("compiled_graph", kernel=Kernel.NONE, launches=0, is_graph_entry=True)
_UNFUSED_BACKENDS = ("eager", "aot_eager")
# Inductor stores a result with several readers once it takes more reads or operations than these.
_MOST_READS_REDONE, _MOST_CALLS_REDONE = 4, 30


@dataclasses.dataclass(eq=False)
class Backend:
    """Takes the place of the user's backend, and generates no code."""

    wiring: Wiring
    owners: Owners
    tracing: Tracing
    name: str
    options: Mapping[str, object]

    @property
    def fuses(self) -> bool:
        return self.name not in _UNFUSED_BACKENDS

    def new_run(self) -> CompiledGraph | None:
        """Return the `graph` of the calls in one run, or None if they are launched eagerly."""
        if not self.fuses:
            return None
        return CompiledGraph(_is_redone, is_cuda_graph=compat.uses_cuda_graphs(self.options))

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[object]) -> Function:
        if self.fuses and self.name != "inductor":
            self.wiring.context.meters.tree.remark(
                f"Code that is compiled with the backend {self.name!r} was counted as if it were "
                "compiled with Inductor."
            )
        shared = _Shared(self, self.owners.finder(), {})
        if self.name == "eager":
            run = _Runner(shared, False, graph)
            return compat.disabled(lambda *arguments: run(list(arguments)))
        forward, backward = (functools.partial(_Runner, shared, one) for one in (False, True))
        options = self.options if self.fuses else None
        return compat.ahead_of_time(graph, inputs, forward, backward, options)


@dataclasses.dataclass
class _Shared:
    """What the forward and the backward graph of one frame have in common."""

    backend: Backend
    places: Mapping[int, Place]
    # Each forward run leaves its frame's modules here, under the number of its autograd node.
    scopes: dict[int, Scope]


class _Runner(fx.Interpreter):
    """Runs one graph node by node, with each node's module as the owner."""

    def __init__(self, shared: _Shared, is_backward: bool, graph: fx.GraphModule) -> None:
        self._shared, self._is_backward = shared, is_backward
        self._backend, self._meters = shared.backend, shared.backend.wiring.context.meters
        if self._backend.fuses and operators.updates_inputs(graph.graph):
            compat.restore_in_place_updates(graph)
        super().__init__(graph)
        self.extra_traceback = False
        redone = _independent_of_gradients(graph.graph) if is_backward else set()
        places = places_in(graph.graph, shared.places)
        self._owners = {node: (place, node in redone) for node, place in places.items()}
        self._running: tuple[Place | None, bool] = None, False

    def __call__(self, arguments: list[object]) -> object:
        __tracebackhide__ = True
        if self._backend.tracing.is_active:  # DDP tries its parts of a graph on fake tensors.
            return fx.Interpreter(self.module).boxed_run(arguments)
        ownership, recorder = self._meters.ownership, self._meters.recorder
        self._outside, self._scope = ownership.here(), self._take_scope()
        if not self._is_backward:
            recorder.record(_ENTRY, self._outside)
        if self._outside.aside:  # A compiled `loss` is not charged, but its memory is fused too.
            self._outside = dataclasses.replace(self._outside, aside=False)
        before, self._running = recorder.graph, (None, False)
        recorder.graph = self._backend.new_run()
        ownership.push(self._outside)
        try:
            # AOTAutograd's graphs have only operators, which the emulated GPU need not translate.
            is_lowered = self._backend.name != "eager"
            with compat.functions_paused() if is_lowered else contextlib.nullcontext():
                results = self.boxed_run(arguments)
        finally:
            ownership.pop()
            recorder.graph, self.env = before, {}
        # This read tells the fusion pass that the results are stored, even if nothing uses them.
        if self._backend.fuses:
            made = [one for one in self._meters.storages.under(results) if one.is_new]
            recorder.write(DATAFLOW, self._outside.node, self._outside.phase, made, repeats=0)
        return results

    def _take_scope(self) -> Scope:
        scopes, scope = self._shared.scopes, self._backend.owners.scope
        if not self._is_backward:
            scopes[torch_compat.next_sequence_number() - 1] = scope
            return scope
        node = torch_compat.running_node()
        return {} if node is None else scopes.get(torch_compat.sequence_number(node), {})

    def run_node(self, node: fx.Node) -> Any:
        __tracebackhide__ = True
        if self._owners[node] != self._running and node.op != "placeholder":
            place, is_redone = self._running = self._owners[node]
            frame = self._outside
            if place is not None:
                owner = self._backend.owners.node_at(place, self._scope)
                frame = dataclasses.replace(frame, node=owner)
            if is_redone and frame.phase is Phase.BACKWARD:
                frame = dataclasses.replace(frame, phase=Phase.RECOMPUTE)
            self._meters.ownership.pop()
            self._meters.ownership.push(frame)
        if node.op != "call_function":
            return super().run_node(node)
        # The interpreter's own way to a call takes as long as counting the call does.
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.env.__getitem__)
        return operators.implementation(node.target)(*args, **kwargs)


def _is_redone(operation: Operation, blocks: int, calls: int) -> bool:
    return blocks <= _MOST_READS_REDONE and calls <= _MOST_CALLS_REDONE


def _independent_of_gradients(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes of a backward graph that redo work of the forward pass."""
    nodes: set[fx.Node] = set()
    for node in graph.nodes:
        if not compat.is_gradient(node) and nodes.issuperset(node.all_input_nodes):
            nodes.add(node)
    return nodes

"""From a traced call to the trace of its forward and backward passes, and so to its figures."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Hashable, Sequence

from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh, Mesh, Sharding

from pytest_flops.common.errors import ArgumentError, note_backward_failure
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.analysis import (
    automatic_sharding,
    calls,
    charges,
    experts,
    hlo,
    steps,
)
from pytest_flops.engines.jax.analysis.buffers import assign_buffers
from pytest_flops.engines.jax.analysis.charges import Charge, Walker
from pytest_flops.engines.jax.analysis.dataflow import Writer
from pytest_flops.engines.jax.analysis.explicit_sharding import placement_of
from pytest_flops.engines.jax.analysis.nesting import Nesting
from pytest_flops.engines.jax.analysis.operations import Operations
from pytest_flops.engines.jax.analysis.partitioned import Partitioned
from pytest_flops.engines.jax.analysis.program import Inliner, Program, Value
from pytest_flops.engines.jax.analysis.scopes import Scopes
from pytest_flops.engines.jax.analysis.storage import ValueBlocks
from pytest_flops.engines.jax.tracing import compilation, holdings, sharing
from pytest_flops.engines.jax.tracing.backward import differentiate
from pytest_flops.engines.jax.tracing.forward import TracedCall
from pytest_flops.engines.jax.tracing.protocol import Role
from pytest_flops.meters.measure import measure
from pytest_flops.model.operation import Phase
from pytest_flops.model.options import Options
from pytest_flops.model.trace import Block, Trace
from pytest_flops.model.tree import Tree


def count(
    traced: TracedCall, tree: Tree, scopes: Scopes, options: Options, takes_gradient: bool
) -> None:
    """Fill the tree with a traced call's figures.

    `takes_gradient` says whether the model's own code called `grad` or `vjp`.
    """
    __tracebackhide__ = True
    _Passes(traced, tree, scopes, options).count(takes_gradient)


class _Passes:
    """Writes one traced call to a trace, and has that measured."""

    def __init__(self, traced: TracedCall, tree: Tree, scopes: Scopes, options: Options) -> None:
        self._traced, self._tree = traced, tree
        self._scopes = scopes
        self._options = options
        self._nesting = Nesting(options)
        self._inliner = Inliner(scopes, self._nesting)
        self._partitioned = Partitioned()
        self._mesh: Mesh | AbstractMesh | None = None  # XLA partitions the model for this mesh.
        self._shardings: list[Sharding | None] = []  # These are the inputs' shardings.
        self._records = Operations(placement_of, tree.device)
        self._trace = Trace(tree)
        self._storage = ValueBlocks(self._trace)
        self._existing = holdings.ExistingArrays(traced, self._trace, self._storage)
        self._updates: dict[Block, Block] = {}
        self._results: dict[Block, Block | None] = {}

    def count(self, takes_gradient: bool) -> None:
        __tracebackhide__ = True
        traced, tree, options = self._traced, self._tree, self._options
        root = copy.copy(tree.root)
        calls.record(tree, traced.jaxpr, self._scopes, self._nesting)
        tree.root.calls, tree.root.inputs, tree.root.outputs = 1, root.inputs, root.outputs
        self._nesting.check_paths(tree.nodes)
        trained = self._trained() if takes_gradient else set()
        tree.has_backward = options.backward or options.step
        if options.step:
            self._count_step(takes_gradient, trained)
        else:
            self._count_call()
        if trained and not options.step:
            tree.remark(
                "The function takes its own gradient, which is counted as forward work. If it is "
                "a training step, .using(step=True) splits it into its passes and its optimizer."
            )
        # Where the count differentiates the function once more, it does so for every parameter.
        is_own = options.step or (trained and not options.backward)
        self._existing.hold_weights(trained if is_own else None)
        measure(
            self._trace,
            functools.partial(assign_buffers, updates=self._updates, results=self._results),
        )

    def _trained(self) -> set[Hashable]:
        program = self._inliner.program(self._traced.jaxpr, self._traced.consts)
        found = steps.differentiated(program)
        pairs = zip(self._traced.inputs, program.inputs, strict=True)
        return {item.weight.key for item, value in pairs if item.weight and value in found}

    def _count_step(self, takes_gradient: bool, trained: set[Hashable]) -> None:
        __tracebackhide__ = True
        if not takes_gradient:
            raise ArgumentError(
                "step=True is for a function that takes its own gradient, with jax.grad or the "
                "like, and this one takes none. Leave it out, and the count adds the backward pass."
            )
        _, program = self._forward(self._traced.jaxpr)
        if all(one.position.phase is Phase.FORWARD for one in program.walk()):
            raise ArgumentError(
                "The step takes a gradient, but nothing that it returns or updates depends on it, "
                "so JAX drops the backward pass. Return the gradient or the updated parameters."
            )
        if not trained:
            self._tree.notes.append(
                "The step takes a gradient, but for none of its parameters, so trainable_params "
                "is 0. Say which arguments are the parameters with .using(argnums=...)."
            )
        by_role: dict[bool, list[Value]] = {False: [], True: []}
        for item, value in zip(self._traced.inputs, program.inputs, strict=True):
            if item.weight is not None:
                by_role[item.weight.role is Role.OPTIMIZER_STATE].append(value)
        steps.assign_optimizer(program, weights=by_role[False], state=by_role[True])
        self._write(program, self._charges(program))

    def _count_call(self) -> None:
        __tracebackhide__ = True
        traced = self._traced
        needs_gradient = [item.needs_gradient for item in traced.inputs]
        has_gradient = any(traced.is_differentiated) and any(needs_gradient)
        jaxpr, program = self._forward(traced.jaxpr, needs_gradient if has_gradient else None)
        forward = self._charges(program)
        is_reached = False
        if has_gradient:
            with note_backward_failure():
                is_reached = self._count_backward(jaxpr, forward)
        else:
            self._write(program, forward)
        has_work = any(any(charge.operation.work) for charge in forward)
        if self._options.backward and any(needs_gradient) and has_work and not is_reached:
            self._tree.notes.append(
                "No gradient flows from the outputs to the parameters, so the backward pass is 0. "
                "Return floating-point outputs that depend on them, or use .using(backward=False)."
            )

    def _count_backward(self, jaxpr: Jaxpr, forward: list[Charge]) -> bool:
        """Write both passes, and return whether a gradient flows at all."""
        __tracebackhide__ = True
        traced, differentiated = self._traced, forward
        targets = compat.without_dead_code(jaxpr, traced.is_differentiated)
        results = itertools.compress(jaxpr.outvars, traced.is_result)
        if set(map(id, results)) != set(map(id, targets.outvars)):
            differentiated = self._charges(self._program(targets, traced.consts))
        both = differentiate(traced, targets)
        wanted = [item.needs_gradient for item in traced.inputs]
        # A gradient ends up sharded like its parameter, where an optimizer needs it.
        gradients = list(itertools.compress(self._shardings, wanted))
        program = self._program(both.jaxpr, both.consts, gradients)
        residuals = program.outputs[: both.residuals]
        program = program._replace(outputs=program.outputs[both.residuals :])
        found = charges.of_both_passes(self._charges(program), differentiated, forward)
        self._write(program, found, both.gradients, residuals, list(map(Value, both.other_results)))
        return steps.has_gradient_flow(program)

    def _forward(
        self, jaxpr: Jaxpr, needs_gradient: Sequence[bool] | None = None
    ) -> tuple[Jaxpr, Program]:
        """Return the jaxpr to differentiate and the plain call's program, and find the mesh."""
        __tracebackhide__ = True
        traced, inliner = self._traced, self._inliner
        may_partition = self._options.partition or self._tree.device is not None
        shared = jaxpr
        if needs_gradient is not None:
            shared = sharing.with_shared_layers(jaxpr, needs_gradient, self._scopes)
        program = self._program(compat.without_dead_code(shared, traced.is_result), traced.consts)
        pairs = zip(traced.inputs, program.inputs, strict=True)
        given = [
            inliner.placed.get(value) or holdings.sharding_of(one.given) for one, value in pairs
        ]
        meshes = automatic_sharding.automatic_meshes(program, [*given, *inliner.shardings])
        if meshes and may_partition:
            self._mesh, self._shardings = meshes[0], given
            self._records = Operations(self._partitioned.placement_of, self._tree.device)
            # XLA may partition equal layers in different ways, so they are not shared.
            live = compat.without_dead_code(jaxpr, traced.is_result)
            return jaxpr, self._program(live, traced.consts)
        if meshes:
            automatic_sharding.say_what_is_unknown(self._tree, program)
        return shared, program

    def _program(
        self, jaxpr: Jaxpr, consts: Sequence[object], last_outputs: Sequence[Sharding | None] = ()
    ) -> Program:
        """If XLA partitions the program, `last_outputs` are the shardings that those must have."""
        __tracebackhide__ = True
        mesh, partitioned = self._mesh, self._partitioned
        if mesh is None:
            program = self._inliner.program(jaxpr, consts)
            automatic_sharding.settle_look_ups(program)
        else:
            jaxpr = partitioned.numbered(jaxpr)
            text = compilation.partitioned_text(jaxpr, consts, mesh, self._shardings, last_outputs)
            program = self._inliner.program(jaxpr, consts)
            found = hlo.steps_of(text)
            if self._tree.device is not None:
                found = hlo.with_reduce_scatters(list(found), mesh.size)
            partitioned.read(found, program, mesh.size)
            given = dict(zip(program.inputs, self._shardings, strict=True))
            given |= {value: holdings.sharding_of(one) for one, value in self._inliner.constants()}
            partitioned.divide(
                program, {v: holdings.bytes_on_device(v, s) for v, s in given.items()}
            )
        experts.charge_own_rows(program, self._tree)
        return program

    def _charges(self, program: Program) -> list[Charge]:
        return Walker(self._tree, self._records).charges(program)

    def _write(
        self,
        program: Program,
        found: list[Charge],
        gradients: int = 0,
        residuals: Sequence[Value] = (),
        other_results: Sequence[Value] = (),
    ) -> None:
        inliner, storage = self._inliner, self._storage
        if self._mesh is not None:
            found = [*found, *self._partitioned.exchanges(program)]
        self._existing.place(program, inliner)
        outputs = program.outputs[: len(program.outputs) - gradients]
        donors = holdings.donors_of(program._replace(outputs=outputs), inliner.donated)
        for block in storage.find(donors.values()):
            storage.donate(block)
            self._tree.donated_bytes += block.nbytes
        writer = Writer(self._trace, storage, self._records, found)
        writer.write(program, gradients, residuals, other_results)
        self._updates = writer.updates
        # Without a device, only a step under `jit` is known to run as one program.
        for value in program.outputs:
            if value in storage.blocks and (self._tree.device or value in inliner.step_results):
                donor = storage.blocks[donors[value]] if value in donors else None
                self._results.setdefault(storage.blocks[value], donor)

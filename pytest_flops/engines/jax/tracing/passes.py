"""From a model's trace to the operations and the memory of its forward and backward passes."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable, Sequence

from jax.extend.core import Jaxpr
from jax.sharding import Mesh, Sharding

from pytest_flops.common.errors import ArgumentError, note_backward_failure
from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.analysis import calls, charges, hlo, steps
from pytest_flops.engines.jax.analysis.automatic_sharding import (
    automatic_meshes,
    say_what_is_unknown,
)
from pytest_flops.engines.jax.analysis.charges import Charges, Walker
from pytest_flops.engines.jax.analysis.explicit_sharding import placement_of
from pytest_flops.engines.jax.analysis.layouts import layout_of
from pytest_flops.engines.jax.analysis.liveness import Liveness
from pytest_flops.engines.jax.analysis.nesting import Nesting
from pytest_flops.engines.jax.analysis.operations import Operations
from pytest_flops.engines.jax.analysis.partitioned import Partitioned
from pytest_flops.engines.jax.analysis.program import Inliner, Program, Value
from pytest_flops.engines.jax.analysis.scopes import Scopes
from pytest_flops.engines.jax.tracing import compilation, sharing
from pytest_flops.engines.jax.tracing.backward import differentiate
from pytest_flops.engines.jax.tracing.forward import Trace
from pytest_flops.engines.jax.tracing.holdings import (
    ExistingArrays,
    bytes_on_device,
    identity_of,
    sharding_of,
)
from pytest_flops.engines.jax.tracing.protocol import Role
from pytest_flops.meters.stream import Stream
from pytest_flops.model.operation import Phase
from pytest_flops.model.options import Options
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.tree import Tree


def count(
    traced: Trace, tree: Tree, scopes: Scopes, options: Options, takes_gradient: bool
) -> None:
    """Fill the tree with the figures of a traced call."""
    __tracebackhide__ = True
    stream = Stream(tree)
    Passes(traced, stream, scopes, options).count(takes_gradient)
    stream.close()


def _size_of(value: Value) -> int:
    return layout_of(value.aval).nbytes


class Passes:
    """Writes one trace to a stream."""

    def __init__(self, traced: Trace, stream: Stream, scopes: Scopes, options: Options) -> None:
        self._traced = traced
        self._stream, self._tree = stream, stream.tree
        self._scopes = scopes
        self._options = options
        self._nesting = Nesting(options)
        self._inliner = Inliner(scopes, self._nesting)
        self._partitioned = Partitioned()
        self._mesh: Mesh | None = None  # to compile for, where XLA chooses the sharding
        self._shardings: list[Sharding | None] = []  # of the inputs, in that case
        self._walker = Walker(self._tree, Operations(placement_of, _size_of))
        self._existing = ExistingArrays(traced, stream)
        self._liveness = Liveness(stream, _size_of)

    def count(self, takes_gradient: bool) -> None:
        """`takes_gradient` says whether the model's own code called `grad` or `vjp`."""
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

    def _trained(self) -> set[Hashable]:
        program = self._inliner.program(self._traced.jaxpr, self._traced.consts)
        found = steps.differentiated(program)
        pairs = zip(self._traced.inputs, program.inputs, strict=True)
        return {identity_of(item.weight) for item, value in pairs if item.weight and value in found}

    def _count_step(self, takes_gradient: bool, trained: set[Hashable]) -> None:
        program = self._forward(self._traced.jaxpr)
        if not takes_gradient:
            raise ArgumentError(
                "step=True is for a function that takes its own gradient, with jax.grad or the "
                "like, and this one takes none. Leave it out, and the count adds the backward pass."
            )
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
        charges.emit(self._walker.charges(program), self._stream)
        self._play(program)

    def _count_call(self) -> None:
        __tracebackhide__ = True
        traced = self._traced
        needs_gradient = [item.needs_gradient for item in traced.inputs]
        has_gradient = any(traced.is_differentiated) and any(needs_gradient)
        jaxpr = traced.jaxpr
        if has_gradient and not self._options.partition:  # XLA may partition equal layers apart
            jaxpr = sharing.with_shared_layers(jaxpr, needs_gradient, self._scopes)
        program = self._forward(jaxpr)
        forward = self._walker.charges(program)
        charges.emit(forward, self._stream)
        is_reached = False
        if has_gradient:
            with note_backward_failure():
                is_reached = self._count_backward(jaxpr, forward)
        else:
            self._play(program)
        has_work = any(any(charge.operation.work) for charge in forward)
        if self._options.backward and any(needs_gradient) and has_work and not is_reached:
            self._tree.notes.append(
                "No gradient flows from the outputs to the parameters, so the backward pass is 0. "
                "Return floating-point outputs that depend on them, or use .using(backward=False)."
            )

    def _count_backward(self, jaxpr: Jaxpr, forward: Charges) -> bool:
        """Returns whether a gradient flows at all."""
        __tracebackhide__ = True
        traced = self._traced
        targets = compat.without_dead_code(jaxpr, traced.is_differentiated)
        results = itertools.compress(jaxpr.outvars, traced.is_result)
        if set(map(id, results)) != set(map(id, targets.outvars)):
            forward = self._walker.charges(self._program(targets, traced.consts))
        both = differentiate(traced, targets)
        wanted = [item.needs_gradient for item in traced.inputs]
        # A gradient ends up sharded like its parameter, where an optimizer needs it.
        gradients = list(itertools.compress(self._shardings, wanted))
        program = self._program(both.jaxpr, both.consts, gradients)
        residuals = program.outputs[: both.residuals]
        program = program._replace(outputs=program.outputs[both.residuals :])
        self._liveness.expect_saved(residuals)
        charges.emit(charges.backward_of(self._walker.charges(program), forward), self._stream)
        self._play(program, both.gradients, [Value(aval) for aval in both.other_results])
        return steps.has_gradient_flow(program)

    def _forward(self, jaxpr: Jaxpr) -> Program:
        live = compat.without_dead_code(jaxpr, self._traced.is_result)
        program = self._inliner.program(live, self._traced.consts)
        pairs = zip(self._traced.inputs, program.inputs, strict=True)
        given = [self._inliner.placed.get(value) or sharding_of(one.given) for one, value in pairs]
        meshes = automatic_meshes(program, [*given, *self._inliner.shardings])
        if meshes and self._options.partition:
            self._mesh, self._shardings = compilation.host_mesh(meshes), given
            placer, size_of = self._partitioned.placement_of, self._partitioned.nbytes
            self._walker = Walker(self._tree, Operations(placer, size_of))
            self._liveness = Liveness(self._stream, size_of)
            return self._program(live, self._traced.consts)
        if meshes:
            say_what_is_unknown(self._tree, program)
        return program

    def _program(
        self, jaxpr: Jaxpr, consts: Sequence[object], last_outputs: Sequence[Sharding | None] = ()
    ) -> Program:
        """If XLA partitions it, `last_outputs` are the shardings that those must have."""
        __tracebackhide__ = True
        mesh, partitioned = self._mesh, self._partitioned
        if mesh is None:
            return self._inliner.program(jaxpr, consts)
        jaxpr = partitioned.numbered(jaxpr)
        text = compilation.partitioned_text(jaxpr, consts, mesh, self._shardings, last_outputs)
        program = self._inliner.program(jaxpr, consts)
        partitioned.read(hlo.steps_of(text), program, mesh.size)
        for value, sharding in zip(program.inputs, self._shardings, strict=True):
            partitioned.input_bytes[value] = bytes_on_device(value, sharding)
        return program

    def _play(self, program: Program, gradients: int = 0, others: Sequence[Value] = ()) -> None:
        """The last outputs are `gradients`. The call has `others`, which the program leaves out."""
        liveness, outputs = self._liveness, len(program.outputs) - gradients
        if self._mesh is not None:
            charges.emit(self._partitioned.exchanges(program), self._stream)
        self._existing.place(program, self._inliner, liveness)
        liveness.play(program, results_of_forward=others)
        liveness.hold([*program.outputs[:outputs], *others], MemoryKind.OUTPUTS)
        liveness.hold(program.outputs[outputs:], MemoryKind.GRADIENTS)
        liveness.finish()
